"""Slow, busy and absent devices count, and a job says whose data it lacks."""

from collections import Counter

import pytest

from emberfl_aggregator.decisions.kinds import train
from emberfl_aggregator.service.rounds import round_clock
from tests.support.scripted import ok, weights

pytestmark = pytest.mark.slow

STEPS, TICK = 50, 29  # A device that checks in that often is never silent.


@pytest.fixture(autouse=True)
def _long_gaps_between_sweeps_are_no_outage(monkeypatch):
    monkeypatch.setattr(round_clock, "OUTAGE_SECONDS", 2 * TICK)


def work(server, seconds, *, until=None, preparing=0):
    """Each device needs its `seconds` for an assignment, and those not named are off.

    One that needs any time at all first spends `preparing` with no step to show.
    """
    spent, progress = vars(server).setdefault("spent", Counter()), {}
    for _ in range(200):
        orders = []
        for device in (device for device in server.devices if device.name in seconds):
            orders.append(device.check_in(progress=progress.pop(device.name, None)))
            if given := orders[-1].assignment:
                spent[given.id] += TICK
                needed = seconds[device.name]
                left = spent[given.id] - (preparing if needed and given.round else 0)
                progress[device.name] = _go_on(device, given, left, needed)
        server.now += TICK
        server.settle()
        if until() if until else not any(each.job_running for each in orders):
            return
    raise AssertionError("the jobs did not end")


def _go_on(device, assignment, spent, needed):
    if assignment.kind == "initialize":
        ok(device.initialize(weights(), {}))
    elif spent < 0:
        return {"assignment": assignment.id}
    elif assignment.kind == "evaluate":
        ok(device.put(assignment, "result", evaluation={"samples": 1, "metrics": {"loss": 1}}))
    elif spent >= needed:
        ok(device.deliver(weights(1), step_seconds=needed / STEPS))
    else:
        step = {"step": int(STEPS * spent / needed), "step_seconds": needed / STEPS}
        return {"assignment": assignment.id, "start": "first", **step}
    return None


def counts(job):
    return Counter(name for round_ in job["rounds"] for name in round_["delivered"])


def submit(server, name="job", **settings):
    defaults = {"deadline": "auto", "devices_per_round": 10, "final_evaluation": True}
    ok(server.submit(name, **defaults | settings))


def test_two_jobs_both_learn_from_fast_and_slow_devices_and_are_scored_on_all(server):
    seconds = {"fast-1": 0, "fast-2": 0, "slow-1": 40, "slow-2": 40}
    server.join(*seconds)
    for name in ("one", "two"):
        submit(server, name, rounds=2)
    work(server, seconds, until=lambda: "other jobs' work" in server.job("two")["reason"])
    assert not server.job("two")["stalled"]
    work(server, seconds)
    for job in map(server.job, ("one", "two")):
        assert counts(job) == dict.fromkeys(seconds, 2)
        assert list(job["evaluation"]["devices"]) == list(seconds)
        assert job["left_out"] == {}


def test_two_jobs_with_small_cohorts_do_not_each_keep_half_of_the_fleet(server):
    seconds = {"fast-1": 0, "fast-2": 0, "slow-1": 60, "slow-2": 60}
    server.join(*seconds)
    for name in ("one", "two"):
        submit(server, name, rounds=6, devices_per_round=2, final_evaluation=False)
    work(server, seconds)
    assert counts(server.job("one")).keys() == counts(server.job("two")).keys() == seconds.keys()


@pytest.mark.long
@pytest.mark.parametrize(
    ("settings", "turns"),
    [({}, 2), ({"devices_per_round": 2, "rounds": 4}, 1), ({"deadline": 200}, 1)],
)
def test_a_device_that_needs_longer_than_a_deadline_counts_beside_two_quick_ones(
    server, settings, turns
):
    seconds = {"a": 18, "b": 18, "slow": 350 if "deadline" in settings else 660}
    server.join(*seconds)
    submit(server, **{"rounds": 2} | settings)
    work(server, seconds)
    assert counts(server.job())["slow"] >= turns
    assert server.job()["left_out"] == {}


def test_a_device_that_takes_long_to_read_its_data_counts_and_is_scored(server):
    server.join("a", "slow")
    submit(server, rounds=1)
    work(server, {"a": 0, "slow": 60}, preparing=650)
    assert counts(server.job()) == {"a": 1, "slow": 1}
    assert server.job()["evaluation"]["missing"] == []


def second_job_waiting(server, seconds):
    server.join(*seconds)
    submit(server, "one", rounds=1, final_evaluation=False)
    work(server, seconds, until=lambda: server.job("one")["current"]["working"] == ["slow"])
    submit(server, "two", rounds=1, final_evaluation=False)
    work(server, seconds, until=lambda: "other jobs' work" in server.job("two")["reason"])


def test_a_busy_device_keeps_its_seat_through_an_outage(server):
    second_job_waiting(server, seconds := {"fast": 0, "slow": 200})
    server.restart(after=5000)
    work(server, seconds)
    assert counts(server.job("one")) == counts(server.job("two")) == {"fast": 1, "slow": 1}


def test_work_that_is_queued_behind_another_jobs_is_not_stuck(server):
    second_job_waiting(server, seconds := {"fast": 0, "slow": 700})
    ok(server.call("POST", "/jobs/one/pause"))
    work(server, seconds, until=lambda: server.devices[1].assignment() is not None)
    work(server, seconds, until=lambda: True)
    work(server, seconds, until=lambda: True)
    ok(server.call("POST", "/jobs/one/resume"))
    work(server, seconds)
    assert counts(server.job("one")) == counts(server.job("two")) == {"fast": 1, "slow": 1}


def test_after_an_outage_the_first_device_back_does_not_run_the_job_alone(server):
    _, late = server.join("early", "late")
    server.start(rounds=3)
    ok(late.deliver(weights(1)))
    server.restart(after=1200)
    work(server, {"early": 0}, until=lambda: "early" in server.job()["current"]["delivered"])
    work(server, {"early": 0, "late": 0})
    assert counts(server.job()) == {"early": 3, "late": 3}


def test_a_device_that_dropped_out_early_is_named(server):
    seconds = dict.fromkeys("abc", 0)
    server.join(*seconds)
    submit(server, rounds=4, deadline=30, final_evaluation=False)
    work(server, seconds, until=lambda: server.job()["rounds_done"] == 1)
    work(server, {"a": 0, "b": 0})
    assert server.job()["left_out"]["c"].startswith("it counted in only 1 round; ")


def test_a_device_too_slow_for_a_deadline_that_the_operator_set_is_named(server):
    seconds = {"a": 0, "slow": 900}
    server.join(*seconds)
    submit(server, rounds=2, deadline=30)
    work(server, seconds)
    assert "was not in time" in server.job()["left_out"]["slow"]


def off_at_submission(server):
    here, off = server.join("here", "off")
    server.wait(100, [here])
    submit(server, rounds=3, deadline=100)
    work(
        server,
        {"here": 0},
        until=lambda: (
            server.job()["current"]["delivered"] == ["here"] and server.job()["current"]["number"]
        ),
    )
    assert "waiting for off to come back" in server.job()["reason"]
    return off


def test_a_job_waits_for_a_device_that_is_briefly_off(server):
    off_at_submission(server)
    server.wait(20, server.devices[:1])
    work(server, {"here": 0, "off": 0})
    assert counts(server.job()) == {"here": 3, "off": 3}


def test_a_device_that_stays_off_costs_one_deadline_and_is_named(server):
    off = off_at_submission(server)
    began = server.now
    work(server, {"here": 0})
    off.check_in()
    job = server.job()
    assert server.now - began < 3 * 100
    assert "without off" in job["rounds"][0]["reason"]
    assert (job["left_out"], job["left_out_count"]) == ({"off": "it is offline"}, 1)
    assert "lacks the data of off" in job["reason"]
    assert job["evaluation"]["missing"] == ["off"]


@pytest.mark.long
def test_a_device_that_restarts_for_ever_does_not_hold_a_round_for_ever(server):
    healthy, looping = server.join("healthy", "looping")
    server.start(deadline="auto")
    ok(healthy.deliver(weights(1)))
    for _ in range(12):
        looping.reboot()
        server.wait(60, [looping])
    assert server.job()["state"] == "finished"


def test_late_work_that_hangs_is_shown(server):
    *others, hung = server.join("a", "b", "hung")
    server.start(rounds=3, quorum=2)
    for device in others:
        ok(device.deliver(weights(1)))
    server.wait(200, server.devices)
    assert server.job()["rounds"][0]["problems"] == {"hung": "it checks in, but makes no progress"}
    assert hung.assignment().round == 1


def test_turns_are_fair_across_jobs(server):
    seconds = dict.fromkeys("abc", 0)
    server.join(*seconds)
    for n in range(6):
        submit(server, f"job-{n}", rounds=2, devices_per_round=1)
        work(server, seconds)
    assert sum((counts(server.job(f"job-{n}")) for n in range(6)), Counter()) == Counter("abc" * 4)
    job = server.job("job-0")
    assert list(job["evaluation"]["devices"]) == ["a", "b", "c"]
    assert "not had a turn" in next(iter(job["left_out"].values()))


def test_a_rollback_takes_a_devices_only_update_out_of_the_model(server):
    seconds = dict.fromkeys("ab", 0)
    server.join(*seconds)
    submit(server, rounds=5, devices_per_round=1)
    work(server, seconds, until=lambda: server.job()["rounds_done"] == 2)
    (second,) = server.job()["rounds"][1]["delivered"]
    ok(server.call("POST", "/jobs/job/rollback", params={"round": 1}))
    assert list(server.job()["left_out"]) == [second]


def diverge(server, *devices):
    for device in devices:
        ok(device.put(device.assignment(), "failure", error="diverged"))
    server.wait(20, devices)


def test_one_device_that_diverges_fails_no_job_while_another_is_off(server):
    broken, off = server.join("broken", "off")
    server.wait(100, [broken])
    ok(server.submit())
    ok(broken.initialize(weights(), {}))
    server.settle()
    for _ in range(3):
        diverge(server, broken)
    ok(off.deliver(weights(1)))
    server.wait(100, [off])
    assert server.job()["state"] == "finished"
    assert "NaN" in server.job()["left_out"]["broken"]


def test_a_job_that_has_failed_can_be_resumed_where_it_was(server):
    devices = server.join("a", "b")
    server.start(rounds=2, server_optimizer="fedavgm")
    for device in devices:
        ok(device.deliver(weights(1)))
    server.settle()
    for _ in range(2):
        diverge(server, *devices)
    assert server.job()["state"] == "failed"
    server.restart(after=1000)
    server.wait(1, devices)
    ok(server.call("POST", "/jobs/job/resume"))
    for device in devices:
        ok(device.deliver(weights(2)))
    server.settle()
    assert (server.job()["state"], server.job()["rounds_done"]) == ("finished", 2)
    assert server.model()["w"][0] == pytest.approx(1 + 1.9), "with its momentum"


def test_an_unexpected_error_in_averaging_stops_only_that_job_and_is_shown(server, monkeypatch):
    def merge(spec, *arguments):
        if spec.name == "huge":
            raise MemoryError
        return real(spec, *arguments)

    real = train.merge
    monkeypatch.setattr(train, "merge", merge)
    server.join("a")
    for name in ("huge", "other"):
        submit(server, name, rounds=2)
    work(server, {"a": 0}, until=lambda: server.job("other")["state"] == "finished")
    assert server.job("huge")["stalled"]
    assert "MemoryError" in server.job("huge")["reason"]
    monkeypatch.undo()
    work(server, {"a": 0})
    assert server.job("huge")["state"] == "finished"
