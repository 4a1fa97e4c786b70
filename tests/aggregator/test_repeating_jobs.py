"""A job with `every` trains again and again, and a finished one can be given more rounds."""

from datetime import datetime

import pytest

from emberfl_agent.trainer.loading import context_of
from tests.aggregator.test_budgets import start as start_private
from tests.support.scripted import PLAIN, ok, weights

HOUR = 3600


def work(server, devices, *, samples=10, **result):
    """One round, in which each device adds 1 to the model or scores it."""
    for device in devices:
        if assignment := device.assignment():
            value = float(device.base(assignment)["w"][0])
            scores = {"samples": samples, "metrics": {"accuracy": value / 100}}
            if assignment.kind == "train":
                ok(device.deliver(weights(value + 1), evaluation=scores, **result))
            else:
                ok(device.put(assignment, "result", evaluation=scores))
    server.settle()


def run(server, devices):
    while server.job()["current"]:
        work(server, devices)
    return server.job()


def sleep(server, seconds):
    """With the aggregator up, and nothing for it to do before the end."""
    server.now += seconds
    server.settle()


def change(server, **changes):
    return server.call("PATCH", "/jobs/job", json=changes)


def next_run(server):
    return datetime.fromisoformat(server.job()["next_run_at"].replace("Z", "+00:00")).timestamp()


@pytest.fixture
def pair(server):
    return server.join("a", "b")


@pytest.fixture
def resting(server, pair):
    server.start(rounds=2, every="1h", final_evaluation=True, **PLAIN)
    return run(server, pair)


def test_runs_number_their_rounds_on_and_devices_rest_between_them(server, pair, resting):
    began = server.now
    assert (resting["state"], resting["status"]) == ("running", "resting")
    assert resting["reason"] == "run 1 is done; the next begins on Fri 2027-01-15 09:00 UTC"
    sleep(server, HOUR - 1)
    assert not any(device.check_in().job_running for device in pair)
    assert not server.job()["stalled"] and not any(d["trouble"] for d in server.fleet().values())
    sleep(server, 1)
    assignment = pair[0].assignment()
    assert (assignment.kind, assignment.round) == ("train", 3)
    context = context_of(assignment, "a")
    assert (context.round, context.rounds) == (1, 2)
    work(server, pair, samples=3)
    assert server.job()["rounds"][1]["scored_samples"] == 20  # by the evaluation of run 1
    job = run(server, pair)
    assert (job["runs_done"], job["rounds_done"], job["spec"]["rounds"]) == (2, 4, 2)
    assert [round_["number"] for round_ in job["rounds"]] == [1, 2, 3, 4]
    assert job["evaluation"]["round"] == 4 and server.model()["w"][0] == 4
    assert job["spent"]["bytes_down"] > 1.9 * resting["spent"]["bytes_down"]
    assert next_run(server) == began + 2 * HOUR


@pytest.mark.long
@pytest.mark.parametrize("cause", ["outage", "pause", "outage in a run"])
def test_of_the_runs_that_were_missed_one_happens(server, pair, resting, cause):
    began, in_run = server.now, cause == "outage in a run"
    sleep(server, HOUR * in_run)
    if cause == "pause":
        ok(server.call("POST", "/jobs/job/pause"))
        sleep(server, 5.5 * HOUR)
        assert pair[0].assignment() is None
        ok(server.call("POST", "/jobs/job/resume"))
    else:
        server.restart(after=5.5 * HOUR)
    for _ in range(3):
        server.settle()
        job = run(server, pair)
    assert (job["runs_done"], job["status"]) == (2 + in_run, "resting")
    assert next_run(server) == began + (6 + in_run) * HOUR


@pytest.mark.slow
def test_a_run_that_comes_due_during_another_is_skipped(server, pair):
    server.start(rounds=1, every="10s", **PLAIN)
    server.wait(25, alive=pair)
    assert run(server, pair)["runs_done"] == 1
    assert ok(server.call("GET", "/events")).text.count("skips runs until run 1 has ended") == 1
    server.wait(4, alive=pair)
    assert server.job()["status"] == "resting"
    server.wait(1, alive=pair)
    assert pair[0].assignment().round == 2


@pytest.mark.slow
def test_a_clock_that_goes_back_repeats_no_run_and_one_that_was_wrong_stops_none(
    server, pair, resting
):
    sleep(server, HOUR)
    run(server, pair)
    sleep(server, -HOUR / 2)
    sleep(server, HOUR / 2 + 1)
    assert server.job()["status"] == "resting"
    sleep(server, -10_000 * HOUR)
    assert 0 < next_run(server) - server.now <= HOUR


@pytest.mark.slow
def test_a_rollback_lengthens_only_its_own_run(server, pair, resting):
    sleep(server, HOUR)
    work(server, pair)
    ok(server.call("POST", "/jobs/job/rollback", params={"round": 2}))
    assert run(server, pair)["rounds_done"] == 5 and server.model()["w"][0] == 3
    sleep(server, HOUR)
    assert run(server, pair)["rounds_done"] == 7


def test_a_rollback_between_runs_says_where_the_next_one_starts(server, pair, resting):
    ok(server.call("POST", "/jobs/job/rollback", params={"round": 1}))
    assert server.job()["reason"].endswith("from the model of round 1")
    sleep(server, HOUR)
    assignment = pair[0].assignment()
    told = pair[0].call("GET", "/jobs/job/updates", params={"round": assignment.starts_from}).json()
    assert assignment.starts_from == 1 and told["start"]["accepted"] in told["kept"]
    job = run(server, pair)
    assert job["rounds_done"] == 4 and server.model()["w"][0] == 3
    assert [round_["undone"] for round_ in job["rounds"]] == [False, True, False, False]
    assert job["rounds"][1]["metrics"] == {"accuracy": pytest.approx(0.02)}


@pytest.mark.slow
def test_the_schedule_and_the_length_of_runs_can_be_changed(server, pair, resting):
    ok(change(server, rounds=5, every="0 12 * * * Asia/Tokyo"))
    assert "Sat 2027-01-16 12:00 JST" in server.job()["reason"]
    sleep(server, 19 * HOUR)
    assert server.job()["rounds_planned"] == 7
    work(server, pair)
    ok(change(server, rounds=1))
    assert run(server, pair)["rounds_done"] == 4
    job = ok(server.call("POST", "/jobs/job/cancel")).json()
    assert (job["status"], job["next_run_at"]) == ("cancelled", None)
    sleep(server, 48 * HOUR)
    assert pair[0].assignment() is None and server.model()["w"][0] == 4


@pytest.mark.slow
@pytest.mark.parametrize("changes", [{"rounds": 4}, {"every": "1m"}])
def test_a_finished_job_goes_on(server, pair, changes):
    server.start(rounds=2, final_evaluation=True, server_optimizer="fedavgm", keep_models=2)
    assert run(server, pair)["state"] == "finished"
    assert "raise its rounds above 2" in change(server, rounds=2).text
    ok(change(server, **changes))
    sleep(server, 60)
    job = run(server, pair)
    assert job["status"] == ("resting" if "every" in changes else "finished")
    assert (job["rounds_done"], job["rounds_planned"], job["evaluation"]["round"]) == (4, 4, 4)
    assert sum(key.startswith("jobs/job/models/") for key in server.blobs()) <= 4


def test_each_run_has_its_own_budget_and_the_total_is_shown(server):
    pair = start_private(server, "ab", rounds=3, every="1h")
    work(server, pair, spent={"epsilon": 2.9, "exhausted": True})
    assert run(server, pair)["rounds_done"] == 1
    sleep(server, HOUR)
    assignment = pair[0].assignment()
    assert (assignment.turns, assignment.rounds, assignment.run_began_at) == (3, 4, server.now)
    work(server, pair, spent={"epsilon": 3.4, "in_run": 1.5})
    privacy = server.job()["privacy"]
    assert (privacy["epsilon_spent"], privacy["epsilon_spent_in_run"]) == (3.4, 1.5)


@pytest.mark.slow
def test_more_rounds_do_not_raise_a_finished_jobs_budget(server):
    pair = start_private(server, "ab", rounds=1)
    run(server, pair)
    assert "has spent its privacy budget" in change(server, rounds=5).text


@pytest.mark.parametrize(
    ("every", "cause"),
    [
        ("0 25 * * *", "the hour is '25'; use 0 to 23"),
        ("0 2 * * * Europe/Berlim", "no time zone 'Europe/Berlim' (did you mean 'Europe/Berlin'"),
    ],
)
def test_a_bad_schedule_is_refused_with_the_cause(server, pair, every, cause):
    refusal = server.submit(every=every)
    assert refusal.is_client_error and cause in refusal.json()["detail"]
    server.start()
    assert cause in change(server, every=every).json()["detail"]
