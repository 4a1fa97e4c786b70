"""What the devices of a simulated run do is done to the real service too, moment by moment."""

import math
from collections import Counter, defaultdict

import numpy as np
import pytest

from emberfl_aggregator.decisions.orchestration import driver, liveness
from emberfl_aggregator.service import queries
from emberfl_aggregator.service.devices import check_ins
from emberfl_aggregator.service.rounds import fault_history, round_clock
from emberfl_aggregator.service.upkeep import background
from emberfl_shared.wire.protocol import CheckIn, Plan
from emberfl_shared.wire.trust import hash_secret
from emberfl_simulator.engine import attempt as attempts
from emberfl_simulator.engine.engine import Engine
from emberfl_simulator.study import runs_of
from tests.support.scripted import Scripted, ok

pytestmark = [pytest.mark.slow, pytest.mark.local_stores]

ROUNDS, WEIGHTS = 20, 50_000
DEVICES = {
    "count": 10,
    "step_time": [0.5, 4],
    "bandwidth": 20_000,
    "checkpoint_time": 0.01,
    "spool_loss": 0.3,
    "faults": {"probability": 0.004, "downtime": 150, "downtime_shape": 1},
}
RULES = ("number", "cohort", "quorum", "deadline", "deadline_at", "due_from", "overtime")


class Twin(Engine):
    """Both are swept at the simulator's moments, where a running service sweeps every second."""

    def __init__(self, job, server, monkeypatch):
        (run,) = runs_of({"job": job, "devices": [DEVICES]})
        super().__init__(run.scenario, attempts.Sizes(4 * WEIGHTS, *[0.6 * 4 * WEIGHTS] * 3))
        self.server, self.seen = server, Counter()
        self.counters, self.down = defaultdict(Counter), {}
        self.delivering, self.plans, self.ids, self.work = [], {}, {}, []
        server.now = 0.0
        self.real = {device.name: device for device in server.join(*self.fleet.devices)}
        server.start({"w": np.zeros(WEIGHTS, np.float32)}, **job, guard=False)

        self._advance, self._clock.advance = self._clock.advance, self._next_moment
        self._listen(monkeypatch, attempts.Attempt, "end_stretch", self._worked)
        self._listen(monkeypatch, attempts.Attempt, "suffer_cut", self._went_down)
        self._listen(monkeypatch, attempts, "plan_for", self._planned)

    def delivered(self, attempt):
        self.delivering.append(attempt.device.name)
        super().delivered(attempt)

    def returned(self, attempt):
        name = attempt.device.name
        self.counters[name].update(
            ["restarts", "spools_lost" if self.down[name] else "spools_kept"]
        )
        super().returned(attempt)

    def _set_to_work(self, attempt):
        self._starting = attempt
        self.plans.pop(attempt.device.name, None)
        super()._set_to_work(attempt)

    def _listen(self, monkeypatch, owner, name, listener):
        function = getattr(owner, name)

        def heard(*arguments):
            listener(result := function(*arguments), *arguments)
            return result

        monkeypatch.setattr(owner, name, heard)

    def _worked(self, seconds, attempt, _now):
        self.counters[attempt.device.name]["working_seconds"] += seconds

    def _went_down(self, spool_lost, attempt, now):
        self.server.now = now - 1e-6  # its last word
        self._check_in([attempt.device.name])
        self.down[attempt.device.name] = spool_lost
        self.seen["cuts"] += 1

    def _planned(self, plan, _spec, _round, _costs, _risk, steps, time):
        if self.fleet.is_timed(name := self._starting.device.name):
            self.plans.setdefault(name, (plan, steps, time))

    def _next_moment(self):
        job, before = self.job, None
        while before != (before := _standing(job.unfinished())):
            job.watched = job.unfinished()
            driver.drive(job, liveness.look(job))
            if job.round.state != "open":
                return True
        self._catch_up()
        self._compare_rounds()
        for name in list(self.plans):
            self._compare_plans(name, *self.plans.pop(name))
        return self._advance()

    def _catch_up(self):
        server, now = self.server, self._clock.now
        server.now = now
        back = [name for name in self.down if self.fleet.devices[name].booted_at <= now]
        for name in back:
            self.counters[name]["power_cuts"] += 1
            del self.down[name]
        self._check_in(back + [name for name in self.real if name not in [*self.down, *back]])
        while self.delivering:
            device = self.real[self.delivering.pop()]
            ok(device.deliver(device.base(device.check_in(**self._says(device.name)).assignment)))
        server.aggregator.chores_due.set()
        while server.aggregator.chores_due.is_set() or self._read_service():
            server.aggregator.chores_due.clear()
            background.do_chores(server.aggregator, collect=False)
            background.sweep(server.aggregator)

    def _read_service(self):
        """Whether its open work has changed since the last time."""
        before = _standing(self.work)
        with self.server.aggregator.database.read() as session:
            self.row = queries.latest_round(session, "job")
            self.work = queries.undecided_in(session, "job")
            self.counted = queries.counted_in(session, "job", self.row.number)
        return _standing(self.work) != before

    def _says(self, name):
        device, counters = self.fleet.devices[name], self.counters[name]
        self.real[name].boots = counters["power_cuts"]
        telemetry = {"bandwidth": device.bandwidth, "on_mains": True, "joules_per_byte": 1e-6}
        self.real[name].telemetry = telemetry | counters
        work, progress = self.job.open.get(name), None
        if work and (name, work.round) in self.ids and self.fleet.is_timed(name):
            progress = {
                "assignment": self.ids[name, work.round],
                "start": f"start-{counters['power_cuts']}",
                "step": work.step,
                "saved_step": work.saved_step,
                "step_seconds": device.step_seconds,
                "save_seconds": device.save_seconds,
                "checkpoint_bytes": round(self.job.sizes.difference),
                "joules_per_step": device.watts * device.step_seconds,
            }
        return {"telemetry": self.real[name].telemetry, "progress": progress}

    def _check_in(self, names):
        calls = []
        for name in names:
            said, device = self._says(name), self.real[name]
            message = CheckIn(run=f"run-{device.boots}", tasks=["task"], **said)
            calls.append(check_ins.Call(name, hash_secret(device.credential), message))
        check_ins.check_in(self.server.aggregator, calls)

    def _compare_rounds(self):
        job, row, work, counted = self.job, self.row, self.work, self.counted
        self.ids = {(a.device, a.round): a.id for a in work}
        assert [getattr(row, key) for key in RULES] == pytest.approx(
            [getattr(job.round, key) for key in RULES]
        )
        assert _standing(work) == _standing(job.unfinished()), job.now
        assert _standing(counted) == _standing(job.round.counted)
        assert row.spares == job.state.rules.spares
        assert [wait[0] for wait in row.awaited] == [wait.device for wait in job.state.awaited]
        self.seen.update({("stand-in", a.device, a.round) for a in work if a.doubt})

    def _compare_plans(self, name, plan, steps, time):
        if name in self.down or name not in self.job.open:
            return
        device, said = self.real[name], self._says(name)
        assignment = device.check_in(**said).assignment
        if steps[2] != (assignment.checkpoint.step if assignment.checkpoint else 0):
            ok(device.checkpoint(assignment, steps[2], b"%d" % steps[2]))
        self.server.now = time  # when it has its model, and begins
        assert Plan(**ok(device.put(assignment, "progress", **said)).json()) == plan
        self.server.now = self._clock.now
        self.seen["plans"] += 1
        self.seen["plans that save"] += bool(plan.saves)


def _standing(assignments):
    return sorted((a.device, a.round, a.state, bool(a.doubt)) for a in assignments)


def play(tmp_path, monkeypatch, rounds=ROUNDS, **settings):
    # The twin's devices speak only at its moments, and count their work when a stretch ends.
    monkeypatch.setattr(round_clock, "OUTAGE_SECONDS", math.inf)
    monkeypatch.setattr(fault_history, "BATCH_SECONDS", 1e-9)
    monkeypatch.setattr(fault_history, "MOST_UNHEARD_SECONDS", math.inf)
    job = {"task": "task", "rounds": rounds + 1, "steps": 60, "devices_per_round": 3, **settings}
    server = Scripted(tmp_path)
    try:
        twin = Twin(job, server, monkeypatch)
        return twin.seen, [twin.play_round() for _ in range(rounds)]
    finally:
        server.aggregator.database.close()


@pytest.mark.long
@pytest.mark.parametrize("deadline", [150, "auto"])
def test_they_make_the_same_decisions_and_plans(tmp_path, monkeypatch, deadline):
    seen, played = play(tmp_path, monkeypatch, deadline=deadline)
    stand_ins, late = sum(key[0] == "stand-in" for key in seen), sum(len(r.late) for r in played)
    print(seen["cuts"], "cuts,", late, "late,", stand_ins, "stand-ins,", seen["plans"], "plans")
    assert min(seen["cuts"], late, stand_ins) >= 2
    assert seen["plans that save"] >= 30


def test_a_simulator_that_forgets_what_a_save_costs_is_caught(tmp_path, monkeypatch):
    monkeypatch.setattr(attempts.planning, "write_seconds", lambda _: 0.0)
    with pytest.raises(AssertionError, match="Plan"):
        play(tmp_path, monkeypatch, rounds=8, deadline="auto")
