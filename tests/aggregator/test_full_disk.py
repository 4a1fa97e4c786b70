"""With its own disk full, the aggregator says so, and blames neither jobs nor devices."""

import errno
import os
import subprocess
from contextlib import suppress

import pytest
from sqlalchemy import event
from sqlalchemy.exc import OperationalError

from emberfl_aggregator.service.upkeep import background
from tests.aggregator.test_monitoring import scrape
from tests.support.scripted import Scripted, ok, weights
from tests.support.served import Served
from tests.support.visitor import Visitor

FULL = "the aggregator's disk is full"


@pytest.fixture
def small_disk(tmp_path):
    command = ["mount", "-t", "tmpfs", "-o", "size=8m", "none", tmp_path]
    if subprocess.run(command, capture_output=True, check=False).returncode:
        pytest.skip("mounting is not allowed here")
    yield tmp_path
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


def fill(path):
    with suppress(OSError), path.open("wb", buffering=0) as filler:
        while True:
            filler.write(bytes(4096))


def knock(server, devices, seconds):
    """As agents and the sweep go on trying."""
    statuses = set()
    for _ in range(seconds // 8):
        server.now += 8
        for device in devices:
            body = {"run": "run-0", "tasks": ["task"], "telemetry": {}}
            statuses.add(device.call("POST", "/check-in", json=body).status_code)
        with suppress(OperationalError):
            background.sweep(server.aggregator)
    return statuses


@pytest.mark.slow
def test_a_full_file_system_is_shown_everywhere_and_costs_no_round(small_disk):
    served = Served(small_disk)
    try:
        devices = served.join("a", "b")
        served.start(rounds=3)
        operator = Visitor(served.http.app).log_in()
        fill(small_disk / "filler")
        assert 507 in knock(served, devices, 400)
        assert knock(served, devices, 16) == {507}

        job = served.job()
        assert (job["status"], job["seconds_left"]) == ("stalled", None)
        assert job["reason"] == f"round 1: {FULL}"
        assert [(d["state"], d["trouble"]) for d in served.fleet().values()] == [
            ("training", None)
        ] * 2
        for page in ("", "fleet", "devices/a", "jobs/job/rounds/1"):
            assert "disk is full" in operator.read(page).text
        assert FULL in served.emberfl("fleet").stderr
        assert FULL in served.emberfl("job", "list").stdout
        metrics = scrape(served)
        assert metrics["emberfl_outage",] == metrics["emberfl_job_stalled", "job"] == 1
        assert any("507" in labels for labels in metrics)
        assert [served.http.get(probe).status_code for probe in ("/health", "/ready")] == [204] * 2

        (small_disk / "filler").unlink()
        served.settle()
        assert served.job()["status"] == "running"
        assert {device["state"] for device in served.fleet().values()} == {"training"}
        for device in devices:
            ok(device.deliver(weights(1)))
        served.settle()
        [round_] = served.job()["rounds"]
        assert (round_["delivered"], round_["seconds"] < 30) == (["a", "b"], True)
    finally:
        served.close()


def test_a_database_that_cannot_grow_is_a_full_disk(tmp_path):
    server = Scripted(tmp_path)
    [a] = server.join("a")
    server.start()
    engine = server.aggregator.database.engine
    event.listen(engine, "connect", lambda raw, _: raw.execute("PRAGMA max_page_count=1"))
    engine.dispose()
    assert server.submit("large", params={"text": "x" * 20_000}).status_code == 507
    assert server.job()["reason"].endswith(FULL)
    server.now += 1
    a.check_in()
    assert server.job()["status"] == "running"
    engine.dispose()


@pytest.mark.local_stores
def test_uploads_that_find_no_room_stall_the_job_and_stop_its_clock(server, monkeypatch):
    def full(_descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    a, b = server.join("a", "b")
    server.start()
    ok(b.deliver(weights(1)))
    assignment = a.assignment()
    ok(a.begin_upload(assignment, "0" * 64, 5))
    monkeypatch.setattr(os, "fsync", full)
    for _ in range(4):
        assert a.patch(assignment, "0" * 64, 0, b"12345").status_code == 507
        knock(server, [a], 32)
    assert (server.job()["status"], server.job()["reason"]) == ("stalled", f"round 1: {FULL}")
    monkeypatch.undo()
    ok(a.deliver(weights(1)))
    server.settle()
    assert server.job()["rounds"][0]["delivered"] == ["a", "b"]
