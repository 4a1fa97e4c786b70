"""A job's time left holds or is not shown, and only a job that cannot go on is stalled."""

import random

import pytest

from emberfl_aggregator.decisions.time_left import (
    Bounds,
    Course,
    Took,
    estimate,
    has_just_gained_spares,
    pace,
)
from emberfl_aggregator.service import paging
from emberfl_aggregator.service.views import job_views
from tests.support.scripted import ok, weights
from tests.support.visitor import Visitor

STEPS, TICK = 50, 9  # A longer gap between sweeps would be an outage.


class Run:
    """Devices that each need some ticks for an assignment, and the times left that were shown."""

    def __init__(self, server, **ticks):
        self.server, self.ticks, self.paused = server, ticks, 0
        self.devices = dict(zip(ticks, server.join(*ticks), strict=True))
        self.begun, self.seen, self.ends = {}, [], {}

    def submit(self, name="job", **settings):
        defaults = {"deadline": "auto", "devices_per_round": 10, "final_evaluation": True}
        ok(self.server.submit(name, **defaults | settings))

    def jobs(self):
        listed = job_views.list_jobs(self.server.aggregator, paging.Window()).items
        return {job.name: job for job in listed}

    def play(self, until):
        for _ in range(400):
            for name, device in self.devices.items():
                self._work(device, self.ticks[name])
            self.server.settle()
            jobs, running_time = self.jobs(), self.server.now - self.paused
            for job in jobs.values():
                if job.state == "finished":
                    self.ends.setdefault(job.name, running_time)
                else:
                    self.seen.append((running_time, job))
            if until(jobs):
                return jobs
            self.server.now += TICK
        raise AssertionError("it never came to that")

    def finish(self):
        return self.play(lambda jobs: len(self.ends) == len(jobs))

    def pause(self, seconds):
        running = [name for name, job in self.jobs().items() if job.state == "running"]
        for name in running:
            ok(self.server.call("POST", f"/jobs/{name}/pause"))
        self.server.now += seconds
        self.paused += seconds
        self.begun = {id_: at + seconds for id_, at in self.begun.items()}
        for device in self.devices.values():
            device.check_in()
        for name in running:
            ok(self.server.call("POST", f"/jobs/{name}/resume"))

    def ratios(self, since=0):
        """Of the time left that was shown to the true one, which leaves out a later pause."""
        return [
            job.seconds_left / (self.ends[job.name] - at)
            for at, job in self.seen[since:]
            if job.seconds_left is not None
        ]

    def _work(self, device, ticks):
        if not (given := device.assignment()):
            return
        spent = (self.server.now - self.begun.setdefault(given.id, self.server.now)) / TICK
        speed = {"step_seconds": ticks * TICK / STEPS}
        if given.kind == "initialize":
            ok(device.initialize(weights(), {}))
        elif given.kind == "evaluate":
            ok(device.put(given, "result", evaluation={"samples": 1, "metrics": {"loss": 1}}))
        elif spent + 1 >= ticks:
            ok(device.deliver(weights(1), **speed))
        else:
            step = int(STEPS * (spent + 1) / ticks)
            device.check_in(progress={"assignment": given.id, "start": "s", "step": step, **speed})


def holds(ratios):
    return ratios and min(ratios) >= 0.5 and max(ratios) <= 2


@pytest.mark.slow
def test_in_the_ordinary_case_it_is_shown_and_a_pause_is_no_round_time(server):
    run = Run(server, a=1, b=2)
    run.submit(rounds=8)
    run.play(lambda jobs: jobs["job"].rounds_done == 1)
    first = len(run.seen)
    run.pause(3600)
    run.finish()
    assert holds(run.ratios())
    assert len(run.ratios(first)) >= 0.7 * len(run.seen[first:])
    assert max(round_["seconds"] for round_ in server.job()["rounds"]) == 2 * TICK


@pytest.mark.long
def test_it_is_withheld_while_an_uneven_fleets_rounds_change_their_pace(server):
    run = Run(server, **{f"d{n}": 2 + 14 * (n % 3 == 0) for n in range(10)})
    run.submit(rounds=12, devices_per_round=3, final_evaluation=False)
    run.finish()
    assert all(job.seconds_left is None for _, job in run.seen if job.rounds_done < 6)
    assert run.ratios()


@pytest.mark.parametrize(
    ("spares", "withheld"),
    [
        ([0, 0], False),
        ([3, 3], False),
        ([3, 0], True),
        ([3, 0, 3, 0], True),
        ([3] * 4 + [0], False),
    ],
)
def test_three_rounds_with_spares_show_the_new_pace(spares, withheld):
    assert has_just_gained_spares(spares) == withheld


@pytest.mark.long
@pytest.mark.parametrize(
    ("ticks", "rounds", "cohort"),
    [
        ((1, 1, 1), (6, 10, 20), 3),
        pytest.param((1, 2, 3), (8, 8, 8), 3, marks=pytest.mark.long),
        pytest.param((2, 2, 2), (12, 8, 16), 2, marks=pytest.mark.long),
    ],
)
def test_it_holds_over_a_run_with_three_jobs_a_pause_and_a_dead_device(
    server, ticks, rounds, cohort
):
    run = Run(server, **dict(zip("abc", ticks, strict=True)))
    for name, count in zip(("one", "two", "three"), rounds, strict=True):
        run.submit(name, rounds=count, devices_per_round=cohort)
    run.play(lambda jobs: jobs["one"].rounds_done == 2)
    run.pause(1800)
    run.play(lambda jobs: jobs["one"].rounds_done == 3)
    del run.devices["c"]
    # Nobody can foresee a death, or know of one before three heartbeats are missed.
    known_at = server.now + 30
    run.play(lambda _: server.now > known_at)
    known = len(run.seen)
    run.finish()
    ratios = run.ratios(known)
    assert holds(ratios)
    assert len(ratios) >= 10
    for _, job in run.seen:
        assert not job.stalled
        assert job.seconds_left or "waiting for" in job.reason


@pytest.mark.long
@pytest.mark.parametrize("cohort", [1, 2, 3])
def test_it_holds_while_three_jobs_take_turns_and_end_one_by_one(server, cohort):
    run = Run(server, a=1, b=2, c=2)
    for name, count in (("one", 3), ("two", 6), ("three", 14)):
        run.submit(name, rounds=count, devices_per_round=cohort)
    run.finish()
    assert holds(run.ratios())
    assert len(run.ratios()) >= len(run.seen) / 3


@pytest.mark.slow
def test_a_dead_device_leaves_no_time_left_and_the_job_says_for_whom_it_waits(server):
    run = Run(server, a=1, b=1, c=1)
    run.submit(rounds=9)
    assert run.play(lambda jobs: jobs["job"].rounds_done == 3)["job"].seconds_left
    del run.devices["c"]
    killed_at = server.now
    assert run.play(lambda _: server.now > killed_at + TICK)["job"].seconds_left is None
    job = run.play(lambda _: server.now > killed_at + 40)["job"]
    assert (job.status, job.stalled, job.seconds_left) == ("waiting", False, None)
    assert job.reason.endswith("waiting for c to come back")
    assert '"state warn">Waiting' in Visitor(server.http.app).log_in().get("").text

    del run.devices["b"]
    ok(server.call("POST", "/jobs/job/rounds/4/close"))
    job = run.play(lambda _: server.now > killed_at + 90)["job"]
    assert (job.status, job.seconds_left) == ("stalled", None), "the quorum is two"


@pytest.mark.slow
def test_only_the_job_that_can_never_close_is_stalled_and_it_comes_first(server):
    run = Run(server, a=1, b=1, c=1)
    run.submit("hopeless", quorum=3, rounds=9)
    run.play(lambda jobs: "round 1" in jobs["hopeless"].reason)
    ok(run.devices["c"].put(run.devices["c"].assignment(), "failure", error="bad_params"))
    ok(server.call("POST", "/devices/c/drain"))
    for name in ("one", "two", "three", "four"):
        server.now += 1
        run.submit(name, rounds=9, deadline=10)
    run.play(lambda jobs: jobs["four"].rounds_done == 1)
    assert {job.name for _, job in run.seen if job.stalled} == {"hopeless"}
    shown = Visitor(server.http.app).log_in().read("").values("id", "section")
    assert shown == ["job-hopeless", "job-four", "job-three", "job-two"]


def test_a_round_counts_down_to_the_end_of_a_slow_devices_work(server):
    run = Run(server, quick=1, slow=100)
    run.submit(rounds=2)
    began = server.now
    job = run.play(lambda _: server.now > began + 3 * TICK)["job"]
    assert job.status == "running"
    assert server.call("GET", "/jobs/job/rounds/1").json()["seconds_left"] == pytest.approx(
        900 - 4 * TICK, abs=20
    )


def test_an_outage_is_no_round_time(server):
    [a] = server.join("a")
    server.start(rounds=2)
    server.wait(8, [a])
    server.restart(after=5000)
    ok(a.deliver(weights(1)))
    server.settle()
    assert server.job()["rounds"][0]["seconds"] == pytest.approx(8, abs=5)


def test_one_long_round_is_an_accident_and_three_are_the_pace():
    quick, held_up = Took(4, 4), Took(4, 300)
    assert pace([quick, held_up], 4, 4) == (4, 4)
    assert pace([held_up] * 3, 4, 4) == (300, 300)
    assert pace([Took(20, 20)], 2, 2) == (2, 20), "a first round may be mostly start-up"


def test_against_jobs_that_take_strict_turns_it_is_never_twice_off():
    chance, shown = random.Random(0), 0
    for _ in range(500):
        jobs = [
            (chance.uniform(1, 100), chance.randint(1, 30)) for _ in range(chance.randint(1, 4))
        ]
        own, *others = (
            Course(Bounds(each, each), rounds, False, frozenset("ab"), 2, 0, 0, False, 300, 0)
            for each, rounds in jobs
        )
        truth = jobs[0][0] * own.rounds + sum(s * min(n, own.rounds - 1) for s, n in jobs[1:])
        if left := estimate(own, others):
            shown += 1
            assert 0.5 <= left / truth <= 2
    assert shown > 450
