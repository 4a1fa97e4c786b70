"""Asks for a fresh plan between uploads, at a pace that a fast device cannot overrun."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from emberfl_agent.daemon.context import DaemonContext
from emberfl_shared.client.link import RefusedError
from emberfl_shared.wire.protocol import Plan, Progress, ProgressNote

PAUSE_SECONDS = 2.0


class PlanAsker:
    def __init__(
        self,
        device: DaemonContext,
        progress: Callable[[], Progress],
        on_plan: Callable[[Plan], None],
    ) -> None:
        self._device, self._progress, self._on_plan = device, progress, on_plan
        self._wanted = asyncio.Event()

    def ask(self) -> None:
        self._wanted.set()

    async def run(self) -> None:
        """Until it is cancelled."""
        while True:
            await self._wanted.wait()
            with suppress(RefusedError):  # The next check-in says what became of the assignment.
                self._on_plan(await self._device.link.persist(self._request))
            await asyncio.sleep(PAUSE_SECONDS)

    async def _request(self) -> Plan:
        self._wanted.clear()
        note = ProgressNote(progress=self._progress(), telemetry=self._device.telemetry())
        path = f"/device/assignments/{note.progress.assignment}/progress"
        return await self._device.link.ask("PUT", path, note, Plan)
