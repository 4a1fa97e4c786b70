"""A job with `epsilon` plans its devices' turns, and ends cleanly when they have spent it."""

import pytest

from emberfl_agent.daemon.capabilities import CAN
from emberfl_aggregator.decisions.budgets import Remaining
from emberfl_shared.wire.capabilities import EXTRA_DP, LASTING_STORAGE, Capabilities
from tests.support.scripted import ok, weights


def start(server, names, **settings):
    devices = server.join(*names)
    for device in devices:
        device.capabilities = Capabilities(version="0.3.0", can=[*CAN, EXTRA_DP, LASTING_STORAGE])
        device.reboot()
    server.start(privacy={"epsilon": 3}, final_evaluation=True, **settings)
    return devices


def train(device, epsilon=1.0, *, exhausted=False):
    ok(device.deliver(weights(1), spent={"epsilon": epsilon, "exhausted": exhausted}))


def refuse(device, error):
    ok(device.put(device.assignment(), "failure", error=error))


@pytest.mark.slow
@pytest.mark.parametrize("reproducible", [False, True])
def test_a_spent_device_is_asked_only_to_score_and_the_job_ends_early(server, reproducible):
    a, b = start(server, "ab", rounds=5, reproducible=reproducible)
    train(a, 2.9, exhausted=True)
    train(b)
    server.settle()
    assert a.assignment() is None
    train(b, 2.8, exhausted=True)
    server.settle()
    for device, accuracy in ((a, 1.2), (b, 0.6)):
        scores = {"samples": 10, "metrics": {"accuracy": accuracy}}
        assignment = device.assignment()
        assert assignment.kind == "evaluate"
        ok(device.put(assignment, "result", evaluation=scores))
    server.settle()
    job = server.job()
    assert (job["state"], job["rounds_done"]) == ("finished", 2)
    assert job["privacy"]["epsilon_spent"] == 2.9 and job["privacy"]["accuracy_noise"] > 0
    assert job["evaluation"]["metrics"] == {"accuracy": pytest.approx(0.9)}
    assert "budget is spent, after 2 of 5 rounds" in ok(server.call("GET", "/events")).text


def test_turns_follow_the_share_of_seats_and_added_rounds(server):
    devices = start(server, "abcd", rounds=5, devices_per_round=2)
    asked = [device for device in devices if device.assignment()]
    assert [device.assignment().turns for device in asked] == [3, 3]
    ok(server.call("PATCH", "/jobs/job", json={"rounds": 8}))
    for device in asked:
        train(device)
    server.settle()
    assert [work.turns for device in devices if (work := device.assignment())] == [4, 4]


@pytest.mark.parametrize("delivered", [0, 1])
def test_devices_that_turn_out_to_be_spent_do_not_hold_a_round_open(server, delivered):
    devices = start(server, "abc", rounds=5, quorum=2)
    for device in devices[:delivered]:
        train(device)
    for device in devices[delivered:]:
        refuse(device, "budget_spent")
    server.wait(8, alive=devices)
    assert {device.assignment().kind for device in devices} == {"evaluate"}
    assert server.model()["w"][0] == delivered


@pytest.mark.slow
@pytest.mark.parametrize("error", ["demands_masks", "no_samples"])
def test_a_device_that_will_not_train_does_not_hold_a_spent_job_open(server, error):
    *willing, unwilling = devices = start(server, "abc", rounds=5)
    for device in willing:
        train(device, 2.9, exhausted=True)
    for _ in range(6):
        if (work := unwilling.assignment()) and work.kind == "train":
            refuse(unwilling, error)
        server.wait(4, alive=devices)
    assert {device.assignment().kind for device in willing} == {"evaluate"}


def test_the_others_plan_for_the_seats_of_a_device_whose_owner_refuses(server):
    devices = start(server, "abcd", rounds=6, devices_per_round=2)
    refusing, other = (device for device in devices if device.assignment())
    refuse(refusing, "demands_epsilon")
    turns = [work.turns for d in devices if d is not other and (work := d.assignment())]
    assert (other.assignment().turns, turns) == (3, [4])


def test_an_outage_does_not_end_a_job_and_a_lost_device_does_not_hold_it():
    assert not Remaining(present=0, absent=9, spent=1).too_few_for(1)
    assert not Remaining(present=0, absent=1, spent=0).too_few_for(3)
    assert Remaining(present=0, absent=1, spent=3).too_few_for(1)
    assert Remaining(present=1, absent=1, spent=1).too_few_for(3)


@pytest.mark.parametrize("has_trained", [False, True])
def test_an_unfit_task_fails_the_job_unless_another_device_trains_it(server, has_trained):
    a, b = start(server, "ab", rounds=2)
    if has_trained:
        train(a)
    refuse(b, "private_batch_norm")
    job = server.job()
    assert job["state"] == ("running" if has_trained else "failed")
    assert has_trained or "BatchNorm" in job["reason"]
