"""One job, on real processes and in the simulator."""

import pytest

from emberfl_shared.job_spec import JobSpec
from emberfl_simulator.pools import local_pool
from emberfl_simulator.runner import run_study
from emberfl_simulator.study import runs_of
from tests.simulator.test_later_settings import HOOKED
from tests.support.fleet import TASKS, events, wait_for
from tests.support.masked_fleet import add_key_holder
from tests.support.samples import write_samples

SAMPLES = {"a": 60, "b": 35, "c": 50}


JOB = {"task": "awkward", "rounds": 1, "devices_per_round": 3, "steps": 20, "batch_size": 8}
JOB |= {"checkpoint": 5, "seed": 3}


def simulated(folder, job, *devices, source=f"{TASKS}:Awkward"):
    for name, count in SAMPLES.items():
        write_samples(folder / "folders" / name, count, seed=name)
    training = {"data": "folders", "split": "folders", "source": source}
    scenario = {"job": job, "devices": list(devices), "training": training}
    with local_pool(1) as pool:
        (result,) = run_study(runs_of(scenario, folder), folder / "results", pool, 1)
    return result


def outcomes(rounds):
    return [(sorted(round_.delivered), sorted(round_.failed)) for round_ in rounds]


@pytest.mark.long
def test_they_agree_on_the_model_and_on_who_delivers(fleet, tmp_path):
    *_, doomed = (fleet.add(name, "Awkward", count) for name, count in SAMPLES.items())
    wait_for(lambda: [device.state for device in fleet.client.devices()] == ["idle"] * 3)
    job = JOB | {"reproducible": True}
    fleet.submit("whole", **job)
    virtual = simulated(tmp_path / "whole", job, {"count": 3, "step_time": 0.1})
    assert virtual.model_sha256 == fleet.finish("whole").rounds[-1].model_sha256

    job = JOB | {"deadline": 20, "params": {"step_seconds": 0.1}}
    fleet.submit(**job)
    wait_for(lambda: events(doomed, "saved", job="job", step=5))
    doomed.cut()
    dies = {"step_time": 0.1, "faults": {"probability": 1, "downtime": "1000d"}}
    virtual = simulated(tmp_path / "short", job, {"count": 2, "step_time": 0.1}, dies)
    assert outcomes(virtual.rounds) == outcomes(fleet.finish().rounds) == [(["a", "b"], ["c"])]


@pytest.mark.slow
def test_they_agree_with_every_later_hook_and_setting(fleet, tmp_path):
    source = f"{HOOKED}:NormalisedEverything"
    for name, count in SAMPLES.items():
        fleet.add(name, source, count)
    add_key_holder(fleet)
    wait_for(lambda: [device.state for device in fleet.client.devices()] == ["idle"] * 4)
    job = {"task": "tiny", "rounds": 2, "devices_per_round": 3, "reproducible": True}
    job |= {"epochs": 1, "batch_size": 8, "statistics": True}
    job |= {"privacy": {"secure_aggregation": True}}
    fleet.client.submit(JobSpec(name="job", **job))
    virtual = simulated(tmp_path, job, {"count": 3, "step_time": 0.1}, source=source)
    real = fleet.finish()
    assert virtual.model_sha256 == real.rounds[-1].model_sha256
    assert virtual.metrics == pytest.approx(real.metrics)
