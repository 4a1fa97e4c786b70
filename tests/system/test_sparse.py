"""`compression = "sparse"` on real processes."""

import pytest

from tests.simulator.test_agreement import SAMPLES, simulated
from tests.support import first_models
from tests.support.fleet import TASKS, events, wait_for


@pytest.mark.slow
def test_a_fleet_that_is_cut_moves_few_bytes_and_ends_in_the_simulators_model(fleet, tmp_path):
    agents = {name: fleet.add(name, samples=count) for name, count in SAMPLES.items()}
    wait_for(lambda: [device.state for device in fleet.client.devices()] == ["idle"] * 3)
    job = {"task": "tiny", "rounds": 9, "devices_per_round": 1, "steps": 4, "batch_size": 8}
    job |= {"compression": "sparse", "reproducible": True, "keep_models": 2, "checkpoint": "never"}
    job |= {"params": {"hidden": 2000, "step_seconds": 0.02}, "final_evaluation": False}
    fleet.submit(**job)
    wait_for(lambda: any(events(agent, "started", round=4) for agent in agents.values()))
    assert any(any(agent.home.glob("job-state/job/steps-*")) for agent in agents.values())
    for service in (fleet.aggregator, *agents.values()):
        service.cut()
        service.start()
    rounds = fleet.finish().rounds
    virtual = simulated(tmp_path, job, {"count": 3, "step_time": 0.1}, source=f"{TASKS}:Tiny")
    assert virtual.model_sha256 == rounds[-1].model_sha256

    fleet.client.export("job", tmp_path / "model")
    size, last, longest = (tmp_path / "model").stat().st_size, {}, 0
    for round_ in rounds:
        (name,) = round_.delivered
        if name in last:
            longest = max(longest, round_.number - last[name])
            assert round_.bytes_down < size / 4
        last[name] = round_.number
    assert longest > job["keep_models"]
    assert sorted(round_.bytes_up for round_ in rounds)[4] < size / 30
    assert not any(events(agent, "failed") for agent in agents.values())

    wait_for(lambda: not any(any(agent.home.glob("job-state/*")) for agent in agents.values()))


@pytest.mark.slow
def test_a_device_that_adds_a_difference_up_otherwise_fetches_the_whole_model(fleet):
    agent = fleet.add("a", f"{first_models.__file__}:Flushing")
    job = {"rounds": 2, "steps": 2, "final_evaluation": False, "params": {"hidden": 200}}
    fleet.submit(compression="sparse", **job)
    fleet.finish()
    assert len(events(agent, "failed")) == 2
