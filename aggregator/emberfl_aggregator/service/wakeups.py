"""Ends a held check-in early. Only a shortcut: the reply is always read from the database."""

import asyncio
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class Wakeups:
    def __init__(self) -> None:
        self._waiting: dict[str, tuple[asyncio.AbstractEventLoop, asyncio.Event]] = {}

    @contextmanager
    def listen(self, device: str) -> Iterator[asyncio.Event]:
        self.wake([device])  # One held request a device, however often it reconnects.
        waiter = self._waiting[device] = (asyncio.get_running_loop(), asyncio.Event())
        try:
            yield waiter[1]
        finally:
            if self._waiting.get(device) is waiter:
                del self._waiting[device]

    def wake(self, devices: Iterable[str] | None) -> None:
        """Those devices, or with None all. Safe from any thread."""
        for device in list(self._waiting) if devices is None else devices:
            if waiter := self._waiting.get(device):
                waiter[0].call_soon_threadsafe(waiter[1].set)
