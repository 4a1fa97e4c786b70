"""Plays a job in virtual time: a queue of moments, each fed to the aggregator's own round logic."""

import heapq
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from emberfl_aggregator.decisions import planning, rounds, schedule, selection
from emberfl_shared.durations import spoken
from emberfl_shared.timeline import Timeline
from emberfl_simulator.attempt import Attempt, Sizes
from emberfl_simulator.devices import Device, build_fleet
from emberfl_simulator.lanes import lane_of
from emberfl_simulator.results import CALIBRATION_BINS, Cost, Forecasts, RoundResult
from emberfl_simulator.scenario import Scenario

SILENCE_SECONDS = schedule.MISSED_HEARTBEATS * schedule.HEARTBEAT_SECONDS
MAX_LANES = 60
# A round in overtime that has seen this many moments for each of its places will not end.
PATIENCE = 2000
# At one instant a delivery comes first: finishing exactly on the deadline counts.
_DEVICE, _AGGREGATOR = 0, 1


class Engine:
    def __init__(self, scenario: Scenario, sizes: Sizes) -> None:
        self.scenario, self.spec, self._sizes = scenario, scenario.job, sizes
        self.fleet = build_fleet(scenario)
        self.now = 0.0
        self.stalled: str | None = None
        self.timeline: Timeline | None = None
        self.calibration = [Forecasts() for _ in range(CALIBRATION_BINS)]
        self._fleet_history = planning.History()
        self._queue: list[tuple[float, int, int, Callable[[], None]]] = []
        self._order = itertools.count()

    def play(self) -> Iterator[RoundResult]:
        rules = schedule.rules_for(self.spec, "train", len(self.fleet))
        if self.scenario.strict_deadline:
            rules = replace(rules, quorum=0)
        for number in range(1, self.spec.rounds + 1):
            opened_at = self.now
            self._open(number, rules)
            patience = PATIENCE * rules.cohort
            while not self._round.closed and self._queue and patience:
                self.now, _, _, happen = heapq.heappop(self._queue)
                happen()
                patience -= self._round.overtime
            if not self._round.closed:
                waited = spoken(self.now - opened_at)
                self.stalled = f"round {number}, after {waited}: {rounds.describe(self._round)}"
                self._finish(opened_at)
                return
            yield self._finish(opened_at)

    def _open(self, number: int, rules: rounds.Rules) -> None:
        self._number, self._round = number, rounds.open_round(rules, self.now)
        self._attempts: dict[str, Attempt] = {}
        self._in_stretch: set[str] = set()
        self._lots = selection.draw(self.fleet, len(self.fleet), self.spec.seed, number)
        self._nobody_before = self.now
        self._tick_at(self._round.deadline_at)
        self._feed(rounds.Tick())

    def _feed(self, event: rounds.Event) -> None:
        deadline_at = self._round.deadline_at
        self._round, effects = rounds.advance(self._round, event, self.now)
        if self._round.deadline_at != deadline_at:
            self._tick_at(self._round.deadline_at)
        for effect in effects:
            if isinstance(effect, rounds.Recruit) and self.now >= self._nobody_before:
                self._recruit(effect)

    def _recruit(self, need: rounds.Recruit) -> None:
        drawn = self._lots[: self._round.rules.cohort] if self.spec.reproducible else self._lots
        chosen: list[Device] = []
        soonest = math.inf
        for name in drawn:
            if name not in need.exclude and len(chosen) < need.count:
                available_at = self.fleet[name].available_at(self.now)
                if available_at <= self.now:
                    chosen.append(self.fleet[name])
                else:
                    soonest = min(soonest, available_at)
        if len(chosen) < need.count:
            self._nobody_before = soonest
            self._tick_at(soonest)
        self._feed(rounds.Recruited([device.name for device in chosen]))
        for device in chosen:
            self._attempts[device.name] = Attempt(device, self.spec, self._number, self._sizes)
            self._begin_stretch(self._attempts[device.name])

    def _begin_stretch(self, attempt: Attempt) -> None:
        device = attempt.device
        risk = device.known_risk or planning.learn(device.history, self._fleet_history)
        ends_at = attempt.begin_stretch(self.now, self._round.deadline_at, risk)
        self._in_stretch.add(device.name)
        self._at(ends_at, _DEVICE, partial(self._stretch_ends, attempt))

    def _stretch_ends(self, attempt: Attempt) -> None:
        device = attempt.device
        if attempt.number != self._number:
            return
        self._end_stretch(attempt)
        if attempt.delivers:
            self._feed(rounds.Delivered(device.name))
            return
        spool_lost = attempt.suffer_cut(self.now)
        self._learn(device, planning.History.faulted)
        if device.booted_at > self.now + SILENCE_SECONDS:
            self._tick_at(self.now + SILENCE_SECONDS, device.name)
        down_seconds = device.booted_at - device.restart_seconds - self.now
        returns = partial(self._returns, attempt, down_seconds, spool_lost)
        self._at(device.booted_at, _DEVICE, returns)

    def _returns(self, attempt: Attempt, down_seconds: float, spool_lost: bool | None) -> None:
        device, in_time = attempt.device, attempt.number == self._number
        seen = spool_lost if in_time else None  # Only a resume shows what became of the spool.
        self._learn(device, lambda h: h.returned(down_seconds, device.restart_seconds, seen))
        if in_time:
            self._feed(rounds.Returned(device.name))
            if not self._round.closed and self._may_count(attempt):
                self._begin_stretch(attempt)

    def _may_count(self, attempt: Attempt) -> bool:
        """Under a strict deadline, a device stops once even faultless work would be too late."""
        needed = (self.spec.steps - attempt.step) * attempt.device.step_seconds
        return not self.scenario.strict_deadline or self.now + needed <= self._round.deadline_at

    def _end_stretch(self, attempt: Attempt) -> None:
        self._in_stretch.remove(attempt.device.name)
        seconds = attempt.end_stretch(self.now)
        self._learn(attempt.device, lambda history: history.worked(seconds))

    def _learn(
        self, device: Device, lesson: Callable[[planning.History], planning.History]
    ) -> None:
        device.history, self._fleet_history = lesson(device.history), lesson(self._fleet_history)

    def _finish(self, opened_at: float) -> RoundResult:
        cost, places = Cost(), self._round.places
        for name, attempt in self._attempts.items():
            if name in self._in_stretch:
                self._end_stretch(attempt)
            cost.add(attempt.cost)
            self._score_forecast(attempt, missed=places[name] != "delivered")
        if self._number == self.scenario.timeline_round:
            self.timeline = Timeline(
                round=self._number,
                seconds=self.now - opened_at,
                deadline=self.spec.deadline,
                lanes=[
                    lane_of(attempt, opened_at, self.now, delivered=places[name] == "delivered")
                    for name, attempt in itertools.islice(self._attempts.items(), MAX_LANES)
                ],
                more_devices=max(0, len(self._attempts) - MAX_LANES),
            )
        return RoundResult(
            number=self._number,
            start=opened_at,
            seconds=self.now - opened_at,
            delivered=self._round.devices("delivered"),
            failed=self._round.devices("failed", *rounds.UNDECIDED),
            cost=cost,
        )

    def _score_forecast(self, attempt: Attempt, *, missed: bool) -> None:
        # Overtime moves the deadline that the forecast was about.
        if attempt.forecast is not None and not self._round.overtime:
            tenth = min(int(attempt.forecast * CALIBRATION_BINS), CALIBRATION_BINS - 1)
            forecasts = self.calibration[tenth]
            forecasts.count += 1
            forecasts.predicted += attempt.forecast
            forecasts.missed += missed

    def _tick_at(self, time: float, *silent: str) -> None:
        number = self._number

        def tick() -> None:
            if number == self._number:
                self._feed(rounds.Tick(silent))

        self._at(time, _AGGREGATOR, tick)

    def _at(self, time: float, rank: int, happen: Callable[[], None]) -> None:
        if time < math.inf:
            heapq.heappush(self._queue, (time, rank, next(self._order), happen))
