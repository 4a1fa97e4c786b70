"""Promotions go to a stable name, which has a history and outlives its jobs."""

import pytest

from emberfl_aggregator.service.models import promoting, promotions
from emberfl_shared.tensors import from_safetensors
from tests.support.masked_fleet import CAPABLE
from tests.support.scripted import OPERATOR, PLAIN, ok, weights


class Shelves:
    """Each device does at once what its orders say of promoted models."""

    def __init__(self):
        self.held = {}

    def of(self, device):
        held = self.held.setdefault(device.name, {})
        orders = device.check_in(shelf={"held": [told for told, _ in held.values()]})
        for promotion in orders.promotions:
            content = ok(device.call("GET", f"/promotions/{promotion.sha256}")).content
            held[promotion.job] = promotion.model_dump(), from_safetensors(content)["w"][0]
        for name in orders.withdrawn:
            del held[name]
        orders = device.check_in(shelf={"held": [told for told, _ in held.values()]})
        assert not (orders.promotions or orders.withdrawn)
        return {name: value for name, (_, value) in held.items()}


@pytest.fixture
def holds():
    return Shelves().of


def join(server, *names):
    for device in (joined := server.join(*names)):
        device.capabilities = CAPABLE
        device.check_in()
    return joined


def train(server, job, value, **settings):
    server.start(name=job, **PLAIN, **settings)
    for device in server.devices:
        ok(device.deliver(weights(value)))
    server.settle()


def promote(server, job, **query):
    return server.call("POST", f"/jobs/{job}/promote", params={"as": "pumps"} | query)


def steer(server, action, **options):
    return server.http.post(f"/models/pumps/{action}", headers=OPERATOR | options)


def history(server, name="pumps"):
    versions = ok(server.call("GET", f"/models/{name}")).json()["history"]
    return [(version["job"], version["state"]) for version in reversed(versions)]


@pytest.mark.slow
def test_one_name_follows_many_jobs_back_and_off_the_devices(server, holds):
    (new,), (old,) = join(server, "new"), server.join("old")
    for n in range(1, 5):
        train(server, f"night{n}", n)
        assert ok(promote(server, f"night{n}")).json()["job"] == f"night{n}"
        assert holds(new) == holds(old) == {"pumps": n}
    ok(promote(server, "night4"))
    server.settle()
    assert [state for _, state in history(server)] == ["spent", "previous", "previous", "current"]
    assert len([key for key in server.blobs() if key.startswith("promoted/")]) == 3
    assert (server.job("night3")["promoted"], server.job("night4")["promoted_round"]) == (None, 1)
    assert holds(*join(server, "late")) == {"pumps": 4}

    seen = {"if-match": server.call("GET", "/models/pumps").headers["etag"]}
    for _ in range(2):  # The second is a repeat.
        assert ok(steer(server, "rollback", **seen)).json()["current"]["job"] == "night3"
    assert holds(new) == holds(old) == {"pumps": 3}
    ok(steer(server, "rollback"))
    assert "no earlier version" in steer(server, "rollback").json()["detail"]
    ok(steer(server, "withdraw"))
    server.settle()
    assert (holds(new), holds(old)) == ({}, {"pumps": 3})
    assert not [key for key in server.blobs() if key.startswith("promoted/")]
    assert ok(server.call("GET", "/models")).json()["items"] == []
    assert server.call("POST", "/models/pump/withdraw").status_code == 404


def test_labelled_devices_get_a_version_first(server, holds):
    a, b = join(server, "a", "b")
    ok(server.call("PATCH", "/devices/a/labels", json={"add": ["ring=1"]}))
    train(server, "one", 1)
    train(server, "two", 2)
    assert "no device of the job has" in promote(server, "one", first="ring=2").json()["detail"]
    assert ok(promote(server, "one", first="ring = 1")).json()["awaited_by"] == ["a"]
    assert (holds(a), holds(b)) == ({"pumps": 1}, {})
    ok(steer(server, "release"))
    ok(promote(server, "two", first="ring=1"))
    assert (holds(a), holds(b)) == ({"pumps": 2}, {"pumps": 1})
    (model,) = ok(server.call("GET", "/models")).json()["items"]
    for served in (model["current"], model["trial"]):
        assert (served["held_count"], served["awaited_count"], served["by"]) == (1, 0, "operator")
    ok(steer(server, "rollback"))
    assert holds(a) == holds(b) == {"pumps": 1}
    assert history(server) == [("one", "current"), ("two", "withdrawn")]
    assert steer(server, "release").status_code == 409


def test_a_spent_model_that_is_collected_as_it_is_promoted_again_is_kept(
    server, holds, monkeypatch
):
    (device,), stage = join(server, "a"), promoting.stage
    train(server, "job", 1)
    ok(promote(server, "job"))
    ok(steer(server, "withdraw"))
    monkeypatch.setattr(promoting, "stage", lambda *given: (stage(*given), server.settle())[0])
    ok(promote(server, "job"))
    assert holds(device) == {"pumps": 1}


def test_a_promotion_of_an_earlier_release_can_be_made_anew_for_a_gate(server):
    join(server, "a")
    train(server, "job", 1)
    ok(promote(server, "job"))
    with server.aggregator.transaction() as tx:
        promotions.current(tx.session)[0].making = None
    ok(promote(server, "job"))
    with server.aggregator.database.read() as session:
        assert promotions.current(session)[0].making


def test_a_model_that_the_aggregator_never_knew_stays_on_its_device(server):
    (device,) = join(server, "a")
    held = [{"job": "lost", "round": 1, "sha256": "0" * 64, "size": 1}]
    assert device.check_in(shelf={"held": held}).withdrawn == []


def test_a_name_keeps_to_one_task_and_a_bounded_history(server, monkeypatch):
    monkeypatch.setattr(promoting, "HISTORY", 4)
    server.join("a")
    train(server, "job", 1)
    for n in range(7):
        ok(promote(server, "job", round=n % 2))
    assert len(history(server)) == 4
    server.devices[:] = server.join("b", task="other")
    train(server, "elsewhere", 2, task="other")
    assert "is one of the task 'task'" in promote(server, "elsewhere").json()["detail"]


def test_a_job_promotes_itself_as_it_finishes(server, holds):
    (device,) = server.join("a")
    train(server, "job", 7, promote={"name": "pumps"})
    assert holds(device) == {"pumps": 7}
    assert server.job()["promoted"]["name"] == "pumps"
