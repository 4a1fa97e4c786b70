"""One job, on real processes and in the simulator."""

import pytest

from emberfl_simulator.pools import local_pool
from emberfl_simulator.runner import run_study
from emberfl_simulator.study import runs_of
from tests.support.fleet import TASKS, events, wait_for
from tests.support.samples import write_samples

SAMPLES = {"a": 60, "b": 35, "c": 50}


@pytest.mark.slow
def test_they_agree_on_who_delivers_and_on_the_model(fleet, tmp_path):
    job = {"task": "awkward", "rounds": 1, "devices_per_round": 3, "steps": 20, "batch_size": 8}
    job |= {"checkpoint": 5, "deadline": 20, "seed": 3, "params": {"step_seconds": 0.1}}
    *_, doomed = (fleet.add(name, "Awkward", count) for name, count in SAMPLES.items())
    wait_for(lambda: [device.state for device in fleet.client.devices()] == ["idle"] * 3)
    fleet.submit(**job)
    wait_for(lambda: events(doomed, "uploaded"))
    doomed.cut()
    real = fleet.finish()

    for name, count in SAMPLES.items():
        write_samples(tmp_path / "folders" / name, count, seed=name)
    dies = {"step_time": 0.1, "faults": {"probability": 1, "downtime": "1000d"}}
    training = {"data": "folders", "split": "folders", "source": f"{TASKS}:Awkward"}
    scenario = {"job": job, "devices": [{"count": 2, "step_time": 0.1}, dies], "training": training}
    with local_pool(1) as pool:
        (virtual,) = run_study(runs_of(scenario, tmp_path), tmp_path / "results", pool, 1)

    def outcomes(rounds):
        return [(sorted(round_.delivered), sorted(round_.failed)) for round_ in rounds]

    assert outcomes(virtual.rounds) == outcomes(real.rounds) == [(["a", "b"], ["c"])]
    assert virtual.model_sha256 == real.rounds[-1].model_sha256
