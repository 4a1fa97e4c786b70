"""Reads the next step's samples in a thread, while this step trains."""

import logging
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait

from emberfl_agent.trainer.seeding import draws

Read = tuple[list[object], list[int]]  # samples, and the positions of those that are gone

WORTH_SECONDS = 0.003  # A quicker read gains less than passing it between threads costs.
_reader = ThreadPoolExecutor(1, "reader")
log = logging.getLogger(__name__)


class ReadAhead:
    """It changes only when samples are read, provided that reading draws no random numbers."""

    def __init__(self, read: Callable[[list[int]], Read], *, allowed: bool) -> None:
        self._read, self._allowed = read, allowed
        self._seconds = 0.0  # that the latest read took
        self._next: tuple[list[int], Future[Read]] | None = None

    def read(self, positions: list[int]) -> Read:
        self.wait()
        expected, self._next = self._next, None
        if expected and expected[0] == positions:
            if expected[1].exception() is None:
                return expected[1].result()
            self._allowed = False  # An open database, for one, may belong to the main thread.
        if not self._allowed:
            return self._read(positions)
        before = None if self._seconds else draws()
        found = self._timed(positions)
        if before is not None and draws() != before:
            log.warning("The task has fixed_inputs, but its data set draws random numbers")
            self._allowed = False
        return found

    def expect(self, positions: Callable[[], Iterable[int]]) -> None:
        if self._allowed and self._seconds >= WORTH_SECONDS:
            wanted = list(positions())
            self._next = wanted, _reader.submit(self._timed, wanted)

    def wait(self) -> None:
        """Afterwards the data set is left alone."""
        if self._next:
            wait([self._next[1]])

    def _timed(self, positions: list[int]) -> Read:
        began = time.perf_counter()
        found = self._read(positions)
        self._seconds = time.perf_counter() - began
        return found
