import shutil
from pathlib import Path

import pytest

from tests.support.scripted import Scripted, ok, weights


@pytest.fixture
def stores(tmp_path):
    return [str(tmp_path / name) for name in ("one", "two")]


@pytest.fixture
def server(tmp_path, stores):
    server = Scripted(tmp_path / "state", checkpoint_stores=stores)
    server.join(*(f"d{n}" for n in range(3)))
    server.start()
    return server


def fetch(device):
    assignment = device.assignment()
    return device.call(
        "GET", f"/assignments/{assignment.id}/checkpoints/{assignment.checkpoint.sha256}"
    )


def lose(store):
    shutil.rmtree(store)
    Path(store).touch()  # Nothing can be made below it now.


def test_losing_a_store_costs_only_its_checkpoints(server, stores):
    first, *others = server.devices
    ok(first.checkpoint(first.assignment(), 5, b"sealed"))
    (used,) = [store for store in stores if server.blobs(store)]
    assert not [key for key in server.blobs() if key.startswith("uploads")]
    ok(others[0].deliver(weights(1)))

    lose(used)
    assert fetch(first).status_code == 404
    for device in (first, others[1]):
        ok(device.checkpoint(device.assignment(), 10, device.name.encode()))
        assert fetch(device).content == device.name.encode()
        ok(device.deliver(weights(1)))
    server.settle()
    assert server.job()["rounds"][0]["delivered"] == ["d0", "d1", "d2"]
    assert [server.blobs(store) for store in stores if store != used] == [[]]


def test_a_job_finishes_with_every_checkpoint_store_gone(server, stores):
    for store in stores:
        lose(store)
    server.restart()
    for device in server.devices:
        assignment = device.assignment()
        ok(device.begin_upload(assignment, "0" * 64, 1, ",checkpoint"))
        assert device.patch(assignment, "0" * 64, 0, b"x").status_code == 503
        ok(device.deliver(weights(1)))
    server.settle()
    assert server.job()["state"] == "finished"


def test_a_store_can_be_taken_off_the_list(server, tmp_path):
    device = server.devices[0]
    ok(device.checkpoint(device.assignment(), 5, b"sealed"))
    device.server = Scripted(server.state)
    assert fetch(device).status_code == 404
    ok(device.checkpoint(device.assignment(), 10, b"newer"))
    assert fetch(device).content == b"newer"
