"""The guard, quarantine and the server's optimizer in the live aggregator."""

import numpy as np
import pytest

from tests.support.scripted import ok, weights

SIZE = 200


def play(server, bad=()):
    """Honest devices all move the same way, with a little noise; bad ones move the other."""
    number = server.job()["current"]["number"]
    for n, device in enumerate(server.devices):
        if assignment := device.assignment():
            noise = np.random.default_rng([number, n]).normal(0, 0.1, SIZE)
            moved = device.base(assignment)["w"] + noise + (-1 if device.name in bad else 1)
            ok(device.deliver({"w": moved.astype(np.float32)}, loss=0.5))
    server.settle()


@pytest.fixture
def accused(server):
    server.join(*"abcdef")
    server.start({"w": np.zeros(SIZE, np.float32)}, rounds=30)
    for _ in range(2):
        assert not server.fleet()["f"]["quarantined"], "one round is no proof"
        play(server, bad="f")
    return server


def test_a_device_that_hides_its_loss_is_found_by_its_updates(accused):
    fleet = accused.fleet()
    assert [name for name, device in fleet.items() if device["quarantined"]] == ["f"]
    assert "as far from the median" in fleet["f"]["quarantine_reason"]
    assert accused.devices[-1].assignment() is None
    assert accused.model()["w"].mean() == pytest.approx(2, abs=0.02), "its updates were left out"


def test_a_quarantine_ends_in_probation_where_one_strike_is_enough(accused):
    while accused.fleet()["f"]["quarantined"]:
        play(accused)
    assert accused.devices[-1].assignment().round == 13
    assert ok(accused.call("GET", "/devices/f")).json()["jobs"][0]["standing"] == "probation"
    play(accused, bad="f")
    assert "tried again in round 34" in accused.fleet()["f"]["quarantine_reason"]


def test_the_operators_release_stands(accused):
    ok(accused.call("POST", "/devices/f/release"))
    for _ in range(4):
        play(accused, bad="f")
    assert not accused.fleet()["f"]["quarantined"]
    assert "f" in accused.job()["rounds"][-1]["delivered"]


@pytest.mark.parametrize("honest", [1, 2])
@pytest.mark.parametrize(("value", "samples"), [(1e12, 10), (-2, 10**9), (1e12, 10**9)])
def test_no_single_device_wrecks_the_model(server, honest, value, samples):
    liar, *others = server.join(*"abc"[: honest + 1])
    server.start()
    ok(liar.deliver(weights(value), samples=samples))
    for device in others:
        ok(device.deliver(weights(1), samples=10))
    server.settle()
    assert -1.6 < server.model()["w"][0] < 1.1
    assert list(server.job()["rounds"][0]["notes"]) == ["a"]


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


def test_a_new_device_does_not_inherit_the_quarantine_of_its_name(accused):
    ok(accused.call("POST", "/devices/f/revoke"))
    (new,) = accused.join("f")
    assert accused.fleet()["f"]["trouble"] is None
    assert new.assignment().round == 3


def test_an_update_that_is_left_out_does_not_skew_the_figures(server):
    *honest, liar = server.join(*"abcde")
    server.start()
    for device in honest:
        ok(device.deliver(weights(1), loss=0.5))
    ok(liar.deliver(weights(1), loss=1e6))
    server.settle()
    assert server.job()["rounds"][0]["loss"] == 0.5


def test_no_quarantine_leaves_a_half_dead_fleet_without_its_quorum(server):
    server.join(*"vwxyz")
    server.devices.clear()
    server.now += 100
    server.join(*"abcde")
    server.start({"w": np.zeros(SIZE, np.float32)}, rounds=3, devices_per_round=10)
    for _ in range(3):
        play(server, bad="e")
    assert server.job()["state"] == "finished"
    assert server.model()["w"].mean() == pytest.approx(3, abs=0.03), "its updates were left out"


@pytest.mark.parametrize("odd_step", [1e-7, 1e7])
def test_neither_of_two_devices_can_freeze_the_other_or_drag_the_model_away(server, odd_step):
    odd, honest = server.join("a", "b")
    server.start(weights(10), rounds=6)
    for _ in range(6):
        for device, step in ((odd, odd_step), (honest, 0.5)):
            ok(device.deliver({"w": device.base(device.assignment())["w"] + np.float32(step)}))
        server.settle()
    assert server.model()["w"][0] == pytest.approx(11.5 if odd_step < 1 else 13, abs=0.01)
