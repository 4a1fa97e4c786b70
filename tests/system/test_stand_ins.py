"""Real agents that die for good or run slow."""

import pytest

from emberfl_shared.job_spec import JobChange
from tests.support.fleet import events, wait_for


@pytest.mark.long
def test_a_device_killed_for_good_is_replaced_long_before_the_deadline(fleet):
    agents = {name: fleet.add(name) for name in "abc"}
    wait_for(lambda: [device.state for device in fleet.client.devices()] == ["idle"] * 3)
    fleet.submit(
        devices_per_round=2,
        deadline="2m",
        steps=40,
        final_evaluation=False,
        params={"step_seconds": 0.1},
    )
    doomed = wait_for(
        lambda: next((a for a in agents.values() if events(a, "saved", step=5)), None)
    )
    doomed.cut()
    (round_,) = fleet.finish().rounds
    assert "deadline" not in round_.reason
    assert round_.failed == [doomed.name]
    assert round_.delivered == sorted(agents.keys() - {doomed.name})
    assert "a stand-in was asked for: silent for" in round_.notes[doomed.name]


@pytest.mark.long
def test_one_slow_and_one_dead_of_five_and_a_new_deadline_between_rounds(fleet):
    for name in "abc":
        fleet.add(name)
    fleet.add("slow", environment={"TASK_SLOWDOWN": "10"})
    dead = fleet.add("dead")
    wait_for(lambda: [device.state for device in fleet.client.devices()] == ["idle"] * 5)
    fleet.submit(rounds=99, quorum=3, deadline=4, late_rounds=99, params={"step_seconds": 0.06})
    wait_for(lambda: "dead" in fleet.client.job("job").current.working and events(dead, "saved"))
    dead.cut()
    wait_for(lambda: any("slow" in round_.late for round_ in fleet.client.job("job").rounds))

    def waited_for_the_slow_one():
        return [r for r in fleet.client.job("job").rounds if "slow" in {*r.delivered} - {*r.late}]

    done = fleet.client.update_job("job", JobChange(deadline="10m")).rounds_done
    whole, *_ = wait_for(waited_for_the_slow_one)
    assert whole.number > done and whole.delivered == ["a", "b", "c", "slow"]
    assert all(len(round_.delivered) >= 3 for round_ in fleet.client.job("job").rounds)
