"""Ends a held check-in early. Only a shortcut: the reply is always read from the database."""

import asyncio
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class Waiter:
    """Far smaller than an `asyncio.Event` under a timeout, and each device has one."""

    __slots__ = ("_over", "woken")

    def __init__(self) -> None:
        self._over: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.woken = False

    def wake(self) -> None:
        if not self.woken:
            self.woken = True
            self._over.get_loop().call_soon_threadsafe(self._end)

    async def wait(self, seconds: float | None = None) -> None:
        """Until it is woken, or for so long. A waiter waits once."""
        timer = None if seconds is None else self._over.get_loop().call_later(seconds, self._end)
        try:
            await self._over
        finally:
            if timer:
                timer.cancel()

    def _end(self) -> None:
        if not self._over.done():
            self._over.set_result(None)


class Wakeups:
    def __init__(self) -> None:
        self._waiting: dict[str, Waiter] = {}

    @contextmanager
    def listen(self, device: str) -> Iterator[Waiter]:
        self.wake([device])  # One held request a device, however often it reconnects.
        waiter = self._waiting[device] = Waiter()
        try:
            yield waiter
        finally:
            if self._waiting.get(device) is waiter:
                del self._waiting[device]

    def wake(self, devices: Iterable[str] | None) -> None:
        """Those devices, or with None all. Safe from any thread."""
        for device in list(self._waiting) if devices is None else devices:
            if waiter := self._waiting.get(device):
                waiter.wake()
