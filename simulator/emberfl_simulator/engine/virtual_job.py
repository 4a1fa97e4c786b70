"""A simulated job's state in memory, for `decisions.orchestration`."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import cast

from emberfl_aggregator.decisions import budgets, candidates, rounds, schedule, stand_ins, waiting
from emberfl_aggregator.decisions.kinds.base import Kind
from emberfl_aggregator.decisions.orchestration import driver
from emberfl_aggregator.decisions.orchestration.records import AssignmentState, RoundState
from emberfl_simulator.engine.attempt import Attempt, Sizes, costs_of
from emberfl_simulator.engine.clock import AGGREGATOR, Clock
from emberfl_simulator.engine.virtual_fleet import VirtualFleet
from emberfl_simulator.engine.workforce import Workforce
from emberfl_simulator.fleet.devices import VirtualDevice
from emberfl_simulator.scenario import Scenario

SILENCE_SECONDS = schedule.MISSED_HEARTBEATS * schedule.HEARTBEAT_SECONDS


@dataclass
class VirtualRound:
    number: int
    kind: str
    cohort: int
    quorum: int
    deadline: float
    deadline_at: float
    typical_work: float | None
    due_from: int
    opened_at: float
    turns: int | None  # under epsilon: the rounds that each device's noise is planned for
    state: RoundState = "open"
    reason: str = ""
    overtime: bool = False
    wanting: bool = False
    attempts: dict[str, Attempt] = field(default_factory=dict)  # each device's latest
    scoring: list[str] = field(default_factory=list)  # quarantined devices, at no time or energy
    counted: list["VirtualAssignment"] = field(default_factory=list)


@dataclass(slots=True, eq=False)
class VirtualAssignment:
    """An attempt, as far as the aggregator has heard of it."""

    job: "VirtualJob"
    attempt: Attempt
    device: str
    round: int
    assigned_at: float
    state: AssignmentState = "working"
    scores_only: bool = False
    counted_in: int | None = None
    problem: str | None = None
    doubt: str | None = None
    remark: str | None = None

    @property
    def step(self) -> int:
        cut = self.attempt.cut
        return cut.step if cut else self.attempt.step_at(self.job.now)

    @property
    def saved_step(self) -> int:
        cut = self.attempt.cut
        return cut.saved_step if cut else self.attempt.step

    @property
    def work_left(self) -> float | None:
        job = self.job
        if not job.fleet.is_timed(self.device):
            return None
        costs = costs_of(self.attempt.device, job.sizes, job.now)
        return candidates.seconds_to_finish(job.spec, costs, self.step)


class VirtualJob:
    paused_at = None
    round: VirtualRound
    state: rounds.Round

    def __init__(
        self,
        scenario: Scenario,
        devices: dict[str, VirtualDevice],
        sizes: Sizes,
        clock: Clock,
        workforce: Workforce,
        begin: Callable[[Attempt], None],
    ) -> None:
        self.spec, self.sizes, self._strict = scenario.job, sizes, scenario.strict_deadline
        self._clock, self._workforce, self._begin = clock, workforce, begin
        self.fleet = VirtualFleet(scenario, devices, sizes, clock, workforce, self._tick_at)
        self.open: dict[str, VirtualAssignment] = {}  # by device
        self.watched: Sequence[VirtualAssignment] = ()  # A real sweep looks at all, each second.
        self.is_early = False  # All who finish on the very deadline count, so the first is early.
        self._shortest_deadline, self._ticks = math.inf, set[float]()

    @property
    def now(self) -> float:
        return math.nextafter(self._clock.now, 0) if self.is_early else self._clock.now

    def add_round(
        self,
        number: int,
        kind: Kind,
        state: rounds.Round,
        typical_work: float | None,
        due_from: int,
    ) -> None:
        if self._strict:
            state, due_from = replace(state, rules=replace(state.rules, quorum=0)), 0
        rules, self.state = state.rules, state
        seats, size = rules.cohort + max(rules.spares, 0), len(self.fleet.devices)
        turns = budgets.planned_turns(self.spec.rounds, seats, size)
        self.round = VirtualRound(
            number=number,
            kind=kind.name,
            cohort=rules.cohort,
            quorum=rules.quorum,
            deadline=rules.deadline,
            deadline_at=state.deadline_at,
            typical_work=typical_work,
            due_from=due_from,
            opened_at=self.now,
            turns=turns if self.spec.privacy.epsilon else None,
        )
        self._shortest_deadline = min(self._shortest_deadline, rules.deadline)
        self.fleet.begin_round()

    def load(self) -> rounds.Round:
        return self.state

    def save(self, state: rounds.Round) -> None:
        self.state = replace(state, due=()) if state.due else state
        self.round.deadline_at, self.round.overtime = state.deadline_at, state.overtime
        if not state.closed:
            self._tick_at(state.deadline_at)
            self._tick_at(min((wait.until for wait in state.waits(self.now)), default=math.inf))

    def shortest_deadline(self) -> float:
        return self._shortest_deadline

    def finish(self) -> None:
        for name in list(self.open):
            self.ended(self.open[name])

    def assign(self, reasons: Mapping[str, str], *, scores_only: bool = False) -> None:
        record = self.round
        for name in reasons:
            self.fleet.note_turn(name, record.number, scores_only=scores_only)
            if scores_only:
                record.scoring.append(name)
                continue
            attempt = Attempt(self.fleet.devices[name], self.spec, record, self.sizes)
            record.attempts[name] = attempt
            self.open[name] = VirtualAssignment(self, attempt, name, record.number, self.now)
            self._begin(attempt)

    def unfinished(self) -> list[VirtualAssignment]:
        return list(self.open.values())

    def counted_from(self, number: int) -> Sequence[VirtualAssignment]:
        """Averaging takes no time here, so no update is ever put down for the round after."""
        return self.round.counted if number > 1 and number <= self.round.number else ()

    def due(self) -> Iterator[waiting.Work]:
        for assignment in self.open.values() if self.round.due_from else ():
            if assignment.round <= self.round.due_from:
                attempt, record = assignment.attempt, self.fleet.records[assignment.device]
                yield waiting.Work(
                    device=assignment.device,
                    made_for=assignment.round,
                    moved_at=attempt.cut.at if attempt.cut else self.now,
                    online=assignment.state == "working",
                    step=assignment.step,
                    step_seconds=attempt.device.step_seconds,
                    seconds_left=assignment.work_left,
                    deadline=attempt.made_for.deadline,
                    assigned_at=assignment.assigned_at,
                    restarted_at=attempt.restarted_at,
                    turns=record.asked,
                    counted=record.counted,
                )

    def gone_silent(self) -> list[VirtualAssignment]:
        return [
            a
            for a in self.watched
            if a.state == "working" and a.attempt.cut
            if self.now >= a.attempt.cut.at + SILENCE_SECONDS
        ]

    def suspects(self, slower_than: float) -> Sequence[VirtualAssignment]:
        return self.watched

    def prospect(self, assignment: VirtualAssignment) -> stand_ins.Prospect:
        attempt = assignment.attempt
        silent = self.now - attempt.cut.at if attempt.cut and assignment.state == "silent" else 0
        risk = self._workforce.risk_of(attempt.device)
        return stand_ins.Prospect(silent, assignment.work_left, risk)

    def replaced(self, assignment: VirtualAssignment, why: str) -> None:
        assignment.problem = why

    def ended(self, assignment: VirtualAssignment) -> None:
        del self.open[assignment.device]
        self._workforce.release(assignment.device)
        if assignment.counted_in:
            self.round.counted.append(assignment)
            record = self.fleet.records[assignment.device]
            turns = cast(VirtualRound, assignment.attempt.made_for).turns
            record.counted += 1
            if turns and record.counted >= turns:
                self.fleet.spent.add(assignment.device)
            self.fleet.look_again()

    def _tick_at(self, time: float) -> None:
        if self.now < time < math.inf and time not in self._ticks:
            self._ticks.add(time)
            self._clock.at(time, AGGREGATOR, partial(self._tick, time))

    def _tick(self, time: float) -> None:
        self._ticks.remove(time)
        driver.drive(self, rounds.Tick())
