"""Lets large uploads begin only as fast as they can be stored.

One that waits here holds no memory, and one that has begun and must wait holds megabytes. Those
on slow links soon show that they do not wait for the aggregator, so any number of them are let in.
"""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager

import anyio

from emberfl_aggregator.web.connections import LARGE_TRANSFER

MOST_WAITING = 8
# Until one has brought its first part, or has had this long to, it may prove to be a fast one.
MOST_STARTING, STARTING_SECONDS = 16, 0.25
LONGEST_WAIT = 45.0  # under an agent's patience, and a proxy's
_POLL_SECONDS = 0.01


class UploadAdmission:
    def __init__(self) -> None:
        self._queue, self._waiting = asyncio.Lock(), 0
        self._starting: dict[str, float] = {}  # until when, by device

    async def admit(self, device: str, length: int) -> None:
        if length >= LARGE_TRANSFER:
            with anyio.move_on_after(LONGEST_WAIT):
                async with self._queue:
                    while self._is_full():
                        await asyncio.sleep(_POLL_SECONDS)
                    self._starting[device] = time.monotonic() + STARTING_SECONDS

    def has_started(self, device: str) -> None:
        self._starting.pop(device, None)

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
