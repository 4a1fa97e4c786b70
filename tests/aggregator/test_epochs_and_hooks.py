"""Jobs in epochs, the rounds that a task is told of, and tasks that older agents cannot run."""

import pytest

from emberfl_agent.daemon.capabilities import CAN
from emberfl_shared.wire.capabilities import LASTING_STORAGE, Capabilities
from tests.support.scripted import ScriptedDevice, ok, weights

CODE = {"version": "1", "digest": "aaaa"}


def upgrade(device, *needs):
    device.capabilities = Capabilities(version="0.3.0", can=[*CAN, LASTING_STORAGE])
    device.code = CODE | {"needs": needs}
    device.check_in()


def initialize(server):
    first = next(device for device in server.devices if device.assignment())
    told, first.code = first.code, CODE  # Its needs are no part of a result.
    ok(first.initialize(weights(), {}))
    first.code = told
    first.check_in()
    server.settle()
    return first


def test_each_device_is_planned_and_shown_by_its_own_steps(server):
    small, large = server.join("small", "large")
    for device in (small, large):
        upgrade(device)
    assert "steps and epochs both" in server.submit(epochs=1, steps=50).json()["detail"]
    server.start(epochs=1, rounds=2, deadline="auto")
    for device, steps in ((small, 30), (large, 4000)):
        progress = {"assignment": device.assignment().id, "start": "s", "step_seconds": 0.1}
        told = {"progress": progress | {"step": 20, "steps": steps}, "telemetry": {}}
        plan = ok(device.call("PUT", f"/assignments/{progress['assignment']}/progress", json=told))
        assert max(plan.json()["saves"]) <= steps
        assert (max(plan.json()["saves"]) > 50) == (device is large)
    shown = ok(server.call("GET", "/jobs/job/rounds/1")).text
    assert "at step 20 of 30" in shown and "at step 20 of 4000" in shown
    for device, steps in ((small, 30), (large, 4000)):
        ok(device.deliver(weights(1), steps=steps, step_seconds=0.1))
    server.settle()
    assert large.assignment().seconds_left > 400


def test_an_open_round_keeps_the_rounds_that_were_planned(server):
    (device,) = server.join("a")
    server.start(rounds=3)
    ok(server.call("PATCH", "/jobs/job", json={"rounds": 9}))
    server.restart()
    assert device.assignment().rounds == 3
    ok(device.deliver(weights(1)))
    server.settle()
    assert device.assignment().rounds == 9


@pytest.mark.parametrize("code", [CODE, None], ids=["0.2.0", "0.1.0"])
@pytest.mark.parametrize("settings", [{}, {"reproducible": True, "devices_per_round": 1}])
def test_older_agents_get_no_task_with_a_new_hook(server, settings, code):
    *older, new = server.join("a", "b", "c")
    for device in older:
        device.code = code
        device.check_in()
    upgrade(new, "task.sample_weights")
    ok(server.submit(**settings))
    assert initialize(server) is new and not any(device.assignment() for device in older)
    assert "task.sample_weights" in str(server.job())
    ok(new.deliver(weights(1)))
    server.settle()
    assert server.job()["state"] == "finished"


@pytest.mark.slow
@pytest.mark.parametrize("code", [CODE, None], ids=["0.2.0", "0.1.0"])
def test_older_agents_get_none_while_the_upgraded_one_is_off(server, code):
    old, new = server.join("a", "b")
    old.code = code
    upgrade(new, "task.local_tensors")
    server.wait(200, alive=[old])
    ok(server.submit())
    server.wait(200, alive=[old])
    assert not old.assignment()
    assert initialize(server) is new


def test_the_first_model_waits_for_a_device_that_has_only_just_joined(server):
    (old,) = server.join("a")
    server.devices.append(new := ScriptedDevice(server, "b", "task"))
    ok(new.enrol(server.token().secret))
    ok(server.submit())
    assert not old.assignment()
    upgrade(new, "task.local_tensors")
    assert initialize(server) is new and not old.assignment()


def test_one_that_joins_and_never_starts_does_not_stop_the_job(server):
    (device,) = server.join("a")
    ok(ScriptedDevice(server, "b", "task").enrol(server.token().secret))
    ok(server.submit(devices_per_round=1))
    server.wait(40, alive=[device])
    assert device.assignment().kind == "initialize"


def test_a_job_has_the_needs_of_the_code_that_made_its_first_model(server):
    first, other = server.join("a", "b")
    ok(server.submit())
    if not first.assignment():
        first, other = other, first
    upgrade(first, "task.local_tensors")
    assert initialize(server) is first
    assert first.assignment() and not other.assignment()


def test_a_job_learns_of_a_hook_from_the_first_agent_that_is_upgraded(server):
    old, new = server.join("a", "b")
    for device in (old, new):
        device.code = CODE
        device.check_in()
    server.start(rounds=2)
    upgrade(new, "task.train_step")
    for device in (old, new):
        ok(device.deliver(weights(1)))
    server.settle()
    assert new.assignment() and not old.assignment()
