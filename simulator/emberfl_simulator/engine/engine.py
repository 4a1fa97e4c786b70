"""Plays a simulated job: what its devices do is reported to the service's own orchestration."""

import itertools
from collections.abc import Mapping
from functools import partial

from emberfl_aggregator.decisions import budgets, rounds, schedule
from emberfl_aggregator.decisions.orchestration import driver, liveness
from emberfl_aggregator.decisions.orchestration.records import AssignmentState
from emberfl_shared.durations import spoken
from emberfl_shared.views.timeline import Timeline
from emberfl_simulator.engine.attempt import Attempt, Sizes
from emberfl_simulator.engine.clock import AGGREGATOR, Clock
from emberfl_simulator.engine.lanes import lane_of
from emberfl_simulator.engine.virtual_job import SILENCE_SECONDS, VirtualJob
from emberfl_simulator.engine.workforce import Workforce
from emberfl_simulator.fleet.devices import build_fleet
from emberfl_simulator.results import CALIBRATION_BINS, Cost, Forecasts, RoundResult
from emberfl_simulator.scenario import Scenario

LOOK_AGAIN = 0.1  # A silent device is judged anew each time its silence has grown by this share.
MAX_LANES = 60
# A round in overtime that has seen this many moments for each of its places will not end.
PATIENCE = 2000


class Engine:
    def __init__(
        self, scenario: Scenario, sizes: Sizes, samples: Mapping[str, int] | None = None
    ) -> None:
        self.scenario, self.spec = scenario, scenario.job
        self.stalled: str | None = None
        self.timeline: Timeline | None = None
        self.calibration = [Forecasts() for _ in range(CALIBRATION_BINS)]
        self._clock = Clock()
        self._workforce = Workforce(self._clock, self)
        self.job = VirtualJob(
            scenario,
            build_fleet(scenario, samples),
            sizes,
            self._clock,
            self._workforce,
            self._set_to_work,
        )
        self.fleet = self.job.fleet
        self._numbers = itertools.count(1)
        schedule.check(self.spec, len(self.fleet.devices))
        for device in self.fleet.devices.values() if scenario.profiled else ():
            self.fleet.time(device)
            self.fleet.note_samples(device.name)

    def play_round(self) -> RoundResult | None:
        """None if the round would never close, or if the privacy budget is spent."""
        job, spent = self.job, len(self.fleet.spent)
        remaining = budgets.Remaining(len(self.fleet.devices) - spent, 0, spent)
        if remaining.too_few_for(max(self.spec.quorum or 1, self.spec.least_updates)):
            return None
        driver.open_round(job, next(self._numbers))
        record = job.round
        patience = PATIENCE * record.cohort
        while record.state == "open" and patience and self._clock.advance():
            patience -= record.overtime
        result = self._result()
        if record.state == "open":
            waited = spoken(job.now - record.opened_at)
            describe = rounds.describe(job.state, job.now)
            self.stalled = f"round {record.number}, after {waited}: {describe}"
            return None
        driver.close(job)
        return result

    def stop(self) -> Cost:
        """Call off late work. Returns what it had cost."""
        self.job.finish()
        return self._workforce.take_cost()

    def bases_in_use(self) -> set[int]:
        """The rounds that late work was made for."""
        return {assignment.round for assignment in self.job.unfinished()}

    def delivered(self, attempt: Attempt) -> None:
        self._report(attempt, "delivered")

    def cut(self, attempt: Attempt) -> None:
        if self.scenario.drop_at_fault:
            self._report(attempt, "failed")
        else:
            self._look_at(self._clock.now + SILENCE_SECONDS, attempt)

    def returned(self, attempt: Attempt) -> None:
        self._report(attempt, "working")
        # Under a strict deadline, a device stops once even faultless work would be too late.
        record, left = attempt.made_for, attempt.device.steps - attempt.step
        too_late = self._clock.now + left * attempt.device.step_seconds > record.deadline_at
        stops = self.scenario.strict_deadline and record is self.job.round and too_late
        if self._workforce.is_open(attempt) and not stops:
            self._set_to_work(attempt)

    def _report(self, attempt: Attempt, state: AssignmentState) -> None:
        job = self.job
        job.is_early = job.now == job.round.deadline_at
        driver.report(job, job.open[attempt.device.name], state)
        job.is_early = False

    def _set_to_work(self, attempt: Attempt) -> None:
        device = attempt.device
        self._workforce.set_to_work(attempt)
        # Its speed is known from its first step on.
        unknown_for = 0 if self.fleet.is_timed(device.name) else device.step_seconds
        self._look_at(self._clock.now + unknown_for, attempt)

    def _look_at(self, time: float, attempt: Attempt) -> None:
        self._clock.at(time, AGGREGATOR, partial(self._look, attempt, attempt.cost.faults))

    def _look(self, attempt: Attempt, faults: int) -> None:
        """The deadline sweep, for one device, at a moment when it may find something."""
        job, device = self.job, attempt.device
        if faults != attempt.cost.faults:
            return  # A later cut has a look of its own.
        if not attempt.cut and not self.fleet.is_timed(device.name):
            self.fleet.time(device)
        if not self._workforce.is_open(attempt):
            return
        assignment = job.open[device.name]
        job.watched, state = [assignment], assignment.state
        tick = liveness.look(job)
        if tick.doubted or assignment.state != state:
            driver.drive(job, tick)
        may_be_doubted = self.spec.replacement_rule == "early" and not assignment.doubt
        if attempt.cut and may_be_doubted and liveness.has_place(job.round, assignment):
            silent = job.now - attempt.cut.at
            self._look_at(job.now + max(LOOK_AGAIN * silent, schedule.HEARTBEAT_SECONDS), attempt)

    def _result(self) -> RoundResult:
        record, state, now = self.job.round, self.job.state, self._clock.now
        opened_at, places = record.opened_at, state.places
        for name, attempt in record.attempts.items():
            self._score_forecast(attempt, missed=places[name] != "delivered")
        if record.number == self.scenario.timeline_round:
            self.timeline = Timeline(
                round=record.number,
                seconds=now - opened_at,
                deadline=record.deadline,
                lanes=[
                    lane_of(attempt, opened_at, now, delivered=places[name] == "delivered")
                    for name, attempt in itertools.islice(record.attempts.items(), MAX_LANES)
                ],
                more_devices=max(0, len(record.attempts) - MAX_LANES),
            )
        result = RoundResult(
            number=record.number,
            start=opened_at,
            seconds=now - opened_at,
            delivered=state.devices("delivered"),
            failed=state.devices("failed", *rounds.UNDECIDED),
            late={a.device: a.round for a in record.counted if a.round < record.number},
            empty_places=max(0, record.cohort - state.updates),
            cost=self._workforce.take_cost(),
        )
        record.attempts, record.counted = {}, []  # Late work keeps the record, which must be small.
        return result

    def _score_forecast(self, attempt: Attempt, *, missed: bool) -> None:
        # The forecast was about the deadline, which overtime moves and an early close forestalls.
        cut_short = self._clock.now < self.job.round.deadline_at and missed
        if attempt.forecast is not None and not (self.job.round.overtime or cut_short):
            tenth = min(int(attempt.forecast * CALIBRATION_BINS), CALIBRATION_BINS - 1)
            forecasts = self.calibration[tenth]
            forecasts.count += 1
            forecasts.predicted += attempt.forecast
            forecasts.missed += missed
