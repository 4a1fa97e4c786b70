import pytest

from emberfl_shared.errors import EmberError
from tests.support.scenarios import simulate

PLANNERS = ["adaptive", "paper", "never", 5]
SMALL = {"rounds": 2, "devices_per_round": 2, "steps": 20, "deadline": 100}


@pytest.mark.parametrize("rule", PLANNERS)
def test_with_no_faults_nothing_is_lost(rule):
    devices = {"checkpoint_time": 1, "faults": {"probability": 0, "known": True}}
    run = simulate(SMALL | {"checkpoint": rule}, devices)
    assert (run.failed, run.cost.wasted_steps, run.cost.steps) == (0, 0, 80)
    assert (run.cost.checkpoints, run.seconds) == ((12, 46) if rule == 5 else (0, 40))


@pytest.mark.parametrize("rule", PLANNERS)
@pytest.mark.parametrize("p", [0.999, 1])
def test_nobody_delivers_when_nearly_every_step_fails(rule, p):
    faults = {"probability": p, "known": True}
    run = simulate(SMALL | {"checkpoint": rule}, {"faults": faults}, strict_deadline=True)
    assert run.failed == run.assignments == 4
    assert run.seconds == 200


def test_a_job_that_cannot_reach_its_quorum_says_so():
    job = SMALL | {"checkpoint": 5, "devices_per_round": 1}
    run = simulate(job, {"count": 1, "faults": {"probability": 1}})
    assert run.rounds == []
    assert run.stalled.startswith("round 1, after")


@pytest.mark.parametrize("rule", PLANNERS)
def test_an_impossible_deadline(rule):
    job, devices = SMALL | {"checkpoint": rule, "deadline": 19}, {"count": 2}
    strict = simulate(job, devices, strict_deadline=True)
    assert (strict.failed, strict.assignments, strict.seconds) == (4, 4, 38)
    # The aggregator itself waits for a quorum.
    waiting = simulate(job, devices)
    assert [(r.seconds, bool(r.delivered)) for r in waiting.rounds] == [(20, True)] * 2


def test_time_bytes_and_energy_add_up():
    devices = {"count": 1, "bandwidth": "8Mbit/s", "watts": 2, "joules_per_megabyte": 3}
    job = SMALL | {"rounds": 2, "devices_per_round": 1, "checkpoint": "never"}
    second = simulate(job, devices, model={"size": "10MB", "ratio": 0.5}).rounds[1]
    assert (second.cost.bytes_down, second.cost.bytes_up) == (5e6, 5e6)
    assert second.seconds == pytest.approx(5 + 20 + 5)
    assert second.cost.joules == pytest.approx(2 * 30 + 3 * 10)


@pytest.mark.parametrize(
    ("devices", "message"),
    [
        ({"bandwidth": 0}, "no bandwidth"),
        ({"bandwidth": ["0MB/s", "1MB/s"]}, "no bandwidth"),
        ({"step_time": 0}, "step_time"),
        ({"faults": {"probability": 1.5}}, "probability"),
        ({"faults": {"probability": 0.1, "every": "1h"}}, "choose one of"),
        ({"faults": {"trace": "missing.csv"}}, "missing.csv does not exist"),
    ],
)
def test_impossible_devices_are_refused(devices, message):
    with pytest.raises(EmberError, match=message):
        simulate(SMALL, devices)
