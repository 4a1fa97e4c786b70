"""What a simulated aggregator knows of its devices, for `decisions.orchestration`."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice

from emberfl_aggregator.decisions import candidates
from emberfl_aggregator.decisions.kinds.base import Kind
from emberfl_aggregator.decisions.orchestration.records import Measured
from emberfl_aggregator.decisions.planning import Costs
from emberfl_aggregator.decisions.selection import Turns
from emberfl_simulator.engine.attempt import Sizes, costs_of
from emberfl_simulator.engine.clock import Clock
from emberfl_simulator.engine.workforce import Workforce
from emberfl_simulator.fleet.devices import VirtualDevice
from emberfl_simulator.scenario import Scenario


@dataclass(slots=True)
class Record:
    last_round: int = 0
    asked: int = 0
    counted: int = 0
    samples: int | None = None
    loss: float | None = None


class VirtualFleet:
    def __init__(
        self,
        scenario: Scenario,
        devices: dict[str, VirtualDevice],
        sizes: Sizes,
        clock: Clock,
        workforce: Workforce,
        wake_at: Callable[[float], None],
    ) -> None:
        self.devices = devices
        self.records: defaultdict[str, Record] = defaultdict(Record)
        self.barred: set[str] = set()
        self.spent: set[str] = set()  # their privacy budgets
        self._scenario, self._sizes, self._clock = scenario, sizes, clock
        self._workforce, self._wake_at = workforce, wake_at
        self._work_seconds: dict[str, float | None] = {}
        self._turns = dict.fromkeys(self.devices, (0, 0.0))
        self.begin_round()

    def begin_round(self) -> None:
        self._queue: list[str] = []
        self._away: dict[str, float] = {}  # with the time of each one's return
        self._last_heard: list[tuple[str, float]] = []
        self._nobody_before = 0.0  # spares a search of the whole fleet at every event

    def look_again(self) -> None:
        if not self._scenario.drop_at_fault:
            self._nobody_before = 0.0

    def note_turn(self, name: str, number: int, *, scores_only: bool) -> None:
        record = self.records[name]
        record.last_round, record.asked = number, record.asked + (not scores_only)
        self._turns[name] = (number, self._clock.now)
        if (
            self._scenario.drop_at_fault
        ):  # Such a server learns nothing that would make it ask more.
            self._nobody_before = math.inf

    def note_samples(self, name: str) -> None:
        if not self._scenario.job.masked:
            self.records[name].samples = self.devices[name].samples

    def is_timed(self, name: str) -> bool:
        return name in self._work_seconds

    def time(self, device: VirtualDevice) -> None:
        costs = costs_of(device, self._sizes, device.booted_at)
        self._work_seconds[device.name] = candidates.seconds_to_finish(self._scenario.job, costs, 0)

    def size(self, kind: Kind) -> int:
        return len(self.devices) - (0 if kind.asks_everyone else len(self.barred | self.spent))

    def work_seconds(self) -> Collection[float | None]:
        return self._work_seconds.values()

    def roster(self) -> list[str] | None:
        if not self._scenario.job.reproducible:
            return None
        return [name for name in self.devices if name not in self.spent]

    def assignable(self, names: Collection[str]) -> list[str]:
        """A real device that is off finds its work when it returns. A virtual one is asked then."""
        here = list(self._available(names))
        self._wake_at(min(self._away.values(), default=math.inf))
        return here

    def online(
        self, order: Callable[[Turns], list[str]], exclude: Collection[str]
    ) -> Iterable[str]:
        if self._clock.now < self._nobody_before:
            return ()
        self._queue = self._queue or order(self._turns)
        working = self._workforce.attempts
        return self._available(n for n in self._queue if n not in working and n not in exclude)

    def busy(self) -> Mapping[str, float]:
        return {}

    def absent(self, count: int, exclude: Collection[str]) -> Iterable[tuple[str, float]]:
        """It is asked only once `online` has been read to its end."""
        if self._clock.now >= self._nobody_before:
            self._nobody_before = min(self._away.values(), default=math.inf)
            self._wake_at(self._nobody_before)
            heard = ((name, self._last_seen(name)) for name in self._away)
            self._last_heard = sorted(heard, key=lambda seen: (-seen[1], seen[0]))
        return () if self._scenario.strict_deadline else islice(self._last_heard, count)

    def with_usual_code(self, names: Collection[str]) -> Collection[str]:
        return names

    def measured(self, names: Sequence[str]) -> Iterator[Measured]:
        for name in names:
            device = self.devices[name]
            costs = costs_of(device, self._sizes, self._clock.now)
            if not self.is_timed(name):
                costs = Costs(None, battery_percent=costs.battery_percent, on_mains=costs.on_mains)
            record = self.records.get(name) or Record()
            yield Measured(name, record, costs, self._workforce.risk_of(device))

    def quarantined(self, last_asked_by: int) -> list[str]:
        due = (name for name in self.barred if self.records[name].last_round <= last_asked_by)
        return [name for name in due if self._is_up(name)]

    def usable(self) -> tuple[int, list[str]]:
        """How many devices the job may use, and those of them that are online."""
        usable = [name for name in self.devices if name not in self.barred]
        return len(usable), list(filter(self._is_up, usable))

    def _is_up(self, name: str) -> bool:
        return self.devices[name].available_at(self._clock.now) <= self._clock.now

    def _available(self, names: Iterable[str]) -> Iterator[str]:
        now, self._away = self._clock.now, {}
        for name in names:
            if name in self.barred or name in self.spent:
                continue
            if (available_at := self.devices[name].available_at(now)) > now:
                self._away[name] = available_at
            else:
                yield name

    def _last_seen(self, name: str) -> float:
        at_work = self._workforce.last_seen.get(name, 0)
        return max(at_work, self.devices[name].supply.off_since(self._clock.now))
