"""Lets large transfers begin only as fast as the store takes or gives their bytes.

One that waits here holds no memory, and one that has begun and must wait holds buffers. Those
on slow links soon show that they do not wait for the aggregator, so any number of them are let in.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import anyio

from emberfl_aggregator.web.connections import LARGE_TRANSFER

MOST_WAITING = 8
# Until one has moved its first part, or has had this long to, it may prove to be a fast one.
MOST_STARTING, STARTING_SECONDS = 8, 0.25
LONGEST_WAIT = 45.0  # under an agent's patience, and a proxy's
_POLL_SECONDS = 0.01


class Admission:
    def __init__(self) -> None:
        self._queue, self._waiting = anyio.Lock(fast_acquire=True), 0
        self._starting: dict[object, float] = {}  # until when

    async def admit(self, transfer: object, length: int) -> None:
        if length >= LARGE_TRANSFER:
            with anyio.move_on_after(LONGEST_WAIT):
                async with self._queue:
                    while self._is_full():
                        await anyio.sleep(_POLL_SECONDS)
                    self._starting[transfer] = time.monotonic() + STARTING_SECONDS

    def has_started(self, transfer: object) -> None:
        self._starting.pop(transfer, None)

    def _is_full(self) -> bool:
        now = time.monotonic()
        self._starting = {name: until for name, until in self._starting.items() if until > now}
        return self._waiting >= MOST_WAITING or len(self._starting) >= MOST_STARTING

    @contextmanager
    def waiting_for_store(self) -> Iterator[None]:
        self._waiting += 1
        try:
            yield
        finally:
            self._waiting -= 1
