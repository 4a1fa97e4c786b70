"""The guard, quarantine and the server's optimizer in the live aggregator."""

import numpy as np
import pytest

from tests.support.scripted import RIGHT, SHIFTED, ok, weights


def play(server, bad=()):
    """Honest devices move the model up by one; bad ones have shifted labels, and move it down."""
    due = [(device, device.assignment()) for device in server.devices]
    # Scoring alone is quicker than training.
    for device, assignment in sorted((p for p in due if p[1]), key=lambda pair: pair[1].kind):
        wrong = device.name in bad
        scored = {"samples": 10, "metrics": {"accuracy": 0.1 if wrong else 0.9}}
        report = {"evaluation": scored, "label_check": SHIFTED if wrong else RIGHT}
        if assignment.kind == "evaluate":
            ok(device.put(assignment, "result", **report))
        else:
            ok(device.deliver({"w": device.base(assignment)["w"] + (-1 if wrong else 1)}, **report))
    server.settle()


@pytest.fixture
def accused(server):
    server.join(*"abf")
    server.start(rounds=8, final_evaluation=True)
    for _ in range(6):
        assert not server.fleet()["f"]["quarantined"], "it may yet be learned"
        play(server, bad="f")
    return server


def test_a_doubt_is_shown_first_and_costs_the_device_nothing(server):
    server.join(*"abf")
    server.start(rounds=8)
    for _ in range(2):
        play(server, bad="f")
    job = server.job()
    assert list(job["doubts"]) == ["f"]
    assert "labels look renumbered" in job["doubts"]["f"]
    assert ok(server.call("GET", "/devices/f")).json()["jobs"][0]["doubt"] == job["doubts"]["f"]
    assert server.model()["w"][0] == pytest.approx(2 * 1 / 3)
    assert (job["left_out"], job["labels_unchecked"]) == ({}, None)


@pytest.mark.slow
def test_a_device_with_shifted_labels_is_named_and_left_out_and_still_scored(accused):
    fleet = accused.fleet()
    assert [name for name, device in fleet.items() if device["quarantined"]] == ["f"]
    assert "1 as 0" in fleet["f"]["quarantine_reason"]
    before = accused.model()["w"][0]
    for number in range(7, 10):
        accused.restart()
        play(accused, bad="f")
        scores = accused.job()["evaluation"]
        assert (scores["round"], scores["missing"]) == (number - 1, [])
        assert scores["metrics"]["accuracy"] == pytest.approx((2 * 0.9 + 0.1) / 3)
    job = accused.job()
    assert accused.model()["w"][0] == pytest.approx(before + 2)
    assert job["rounds"][-1]["delivered"] == ["a", "b"]
    assert job["rounds"][-1]["failed"] == []
    assert job["state"] == "finished"
    assert "lacks the data of f (quarantined: its labels" in job["reason"]


@pytest.mark.long
def test_a_quarantine_ends_when_the_labels_are_mended(accused):
    play(accused)
    play(accused)
    assert not accused.fleet()["f"]["quarantined"]
    assert accused.job()["doubts"] == {}
    assert "f" in accused.job()["rounds"][-1]["delivered"]


@pytest.mark.slow
def test_the_operators_release_stands(accused):
    ok(accused.call("POST", "/devices/f/release"))
    for _ in range(2):
        play(accused, bad="f")
    assert accused.job()["doubts"] == {}
    assert "f" in accused.job()["rounds"][-1]["delivered"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("names", "settings", "report", "why"),
    [
        ("abc", {}, {}, "predictions()"),
        ("ab", {}, {"label_check": RIGHT}, "three devices"),
        ("abc", {"quarantine": False}, {}, "quarantine is off"),
    ],
)
def test_a_job_says_when_its_labels_are_unchecked(server, names, settings, report, why):
    devices = server.join(*names)
    server.start(**settings)
    for device in devices:
        ok(device.deliver(weights(1), **report))
    server.settle()
    assert why in server.job()["labels_unchecked"]


@pytest.mark.slow
@pytest.mark.parametrize("honest", [1, 2])
@pytest.mark.parametrize("samples", [10, 10**9])
def test_an_absurd_change_is_left_out_of_the_model_and_its_figures(server, honest, samples):
    broken, *others = server.join(*"abc"[: honest + 1])
    server.start()
    ok(broken.deliver(weights(1e6), samples=samples, loss=1e6))
    for device in others:
        ok(device.deliver(weights(1), samples=10, loss=0.5))
    server.settle()
    job = server.job()
    assert server.model()["w"][0] == 1
    assert job["rounds"][0]["loss"] == 0.5
    assert list(job["rounds"][0]["notes"]) == list(job["left_out"]) == ["a"]


@pytest.mark.slow
def test_the_servers_momentum_survives_a_restart_and_skips_buffers(server):
    (device,) = server.join("a")
    model = {"w": np.zeros(1, np.float32), "mean": np.zeros(1, np.float32)}
    server.start(model, {"mean": "buffer"}, rounds=3, server_optimizer="fedavgm", keep_models=2)
    for _ in range(3):
        ok(device.deliver({k: v + 1 for k, v in device.base(device.assignment()).items()}))
        server.settle()
        server.restart()
    assert server.model()["w"][0] == pytest.approx(1 + 1.9 + 2.71)
    assert server.model()["mean"][0] == 3


@pytest.mark.slow
def test_a_new_device_does_not_inherit_the_quarantine_of_its_name(accused):
    ok(accused.call("POST", "/devices/f/revoke"))
    (new,) = accused.join("f")
    assert accused.fleet()["f"]["trouble"] is None
    assert accused.job()["doubts"] == {}
    assert (new.assignment().round, new.assignment().kind) == (7, "train")


@pytest.mark.long
def test_no_quarantine_leaves_a_half_dead_fleet_without_its_quorum(server):
    server.join(*"xyz")
    server.devices.clear()
    server.now += 100
    server.join(*"abe")
    server.start(rounds=7, devices_per_round=10)
    for _ in range(7):
        play(server, bad="e")
        server.wait(100 * (server.job()["rounds_done"] == 0), server.devices)
    assert server.job()["state"] == "finished"
    assert list(server.job()["doubts"]) == ["e"]


@pytest.mark.long
@pytest.mark.parametrize("odd_step", [1e-7, 1e7])
def test_neither_of_two_devices_can_freeze_the_other_or_drag_the_model_away(server, odd_step):
    odd, honest = server.join("a", "b")
    server.start(weights(10), rounds=6)
    for _ in range(6):
        for device, step in ((odd, odd_step), (honest, 0.5)):
            ok(device.deliver({"w": device.base(device.assignment())["w"] + np.float32(step)}))
        server.settle()
    assert server.model()["w"][0] == pytest.approx(11.5 if odd_step < 1 else 13, abs=0.01)
