"""The devices' side of a simulated job: they work, lose power, come back and deliver."""

from collections.abc import Callable
from functools import partial
from typing import Protocol

from emberfl_aggregator.decisions import planning
from emberfl_simulator.engine.attempt import Attempt
from emberfl_simulator.engine.clock import DEVICE, Clock
from emberfl_simulator.fleet.devices import VirtualDevice
from emberfl_simulator.results import Cost


class Listener(Protocol):
    def delivered(self, attempt: Attempt) -> None: ...

    def cut(self, attempt: Attempt) -> None: ...

    def returned(self, attempt: Attempt) -> None: ...


class Workforce:
    def __init__(self, clock: Clock, listener: Listener) -> None:
        self.attempts: dict[str, Attempt] = {}  # the open ones, by device
        self.last_seen: dict[str, float] = {}  # at work
        self._clock, self._listener = clock, listener
        self._in_stretch: set[str] = set()
        self._history = planning.History()
        self._cost = Cost()

    def risk_of(self, device: VirtualDevice) -> planning.Risk:
        return device.known_risk or planning.learn(device.history, self._history)

    def set_to_work(self, attempt: Attempt) -> None:
        """Begin an attempt, or go on with it after a return."""
        device = attempt.device
        self.attempts[device.name] = attempt
        ends_at = attempt.begin_stretch(self._clock.now, self.risk_of(device))
        self._in_stretch.add(device.name)
        self._clock.at(ends_at, DEVICE, partial(self._stretch_ends, attempt))

    def release(self, name: str) -> None:
        """End the device's attempt, finished or not."""
        attempt = self.attempts.pop(name)
        if name in self._in_stretch:
            self._end_stretch(attempt)
        if attempt.cut:
            device, silence = attempt.device, self._clock.now - attempt.cut.at
            lesson = planning.went_missing(device.history, self._history, silence)
            device.history, self._history = lesson
        self._cost.add(attempt.cost)

    def take_cost(self) -> Cost:
        """Of the attempts that have ended since the last call."""
        cost, self._cost = self._cost, Cost()
        return cost

    def is_open(self, attempt: Attempt) -> bool:
        return self.attempts.get(attempt.device.name) is attempt

    def _stretch_ends(self, attempt: Attempt) -> None:
        device, now = attempt.device, self._clock.now
        if not self.is_open(attempt):
            return
        self._end_stretch(attempt)
        if attempt.delivers:
            self._listener.delivered(attempt)
            return
        spool_lost = attempt.suffer_cut(now)
        down_seconds = device.booted_at - device.restart_seconds - now
        self._clock.at(
            device.booted_at, DEVICE, partial(self._returns, attempt, down_seconds, spool_lost)
        )
        self._listener.cut(attempt)

    def _returns(self, attempt: Attempt, down_seconds: float, spool_lost: bool | None) -> None:
        """As on real devices, a fault is heard of only now, and the spool only at a resume."""
        device = attempt.device
        lesson = planning.came_back(device.history, self._history, 1, down_seconds)
        device.history, self._history = lesson
        if attempt.cut and self.is_open(attempt):
            attempt.restarted_at.append(attempt.cut.step)
            self._learn(device, lambda h: h.restarted(device.restart_seconds, spool_lost))
            attempt.cut = None
            self._listener.returned(attempt)

    def _end_stretch(self, attempt: Attempt) -> None:
        self._in_stretch.remove(attempt.device.name)
        self.last_seen[attempt.device.name] = self._clock.now
        seconds = attempt.end_stretch(self._clock.now)
        self._learn(attempt.device, lambda history: history.worked(seconds))

    def _learn(
        self, device: VirtualDevice, lesson: Callable[[planning.History], planning.History]
    ) -> None:
        device.history, self._history = lesson(device.history), lesson(self._history)
