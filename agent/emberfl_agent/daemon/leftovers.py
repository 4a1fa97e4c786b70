"""Frees what deleted jobs have left on this device. Privacy ledgers are never touched."""

import asyncio
from functools import partial
from http import HTTPStatus
from pathlib import Path

from emberfl_agent.daemon.context import DaemonContext
from emberfl_agent.storage.state_file import StateFile
from emberfl_shared.client.link import RefusedError
from emberfl_shared.fields import Message
from emberfl_shared.wire.protocol import Assignment, Orders


class Tidied(Message):
    jobs_deleted: int = 0


class Leftovers:
    def __init__(self, device: DaemonContext, state: Path) -> None:
        self._device, self._tidied = device, StateFile(state / "tidied.json", Tidied())
        self._deleted, self._is_idle = self._tidied.value.jobs_deleted, False
        self._due = asyncio.Event()

    def hear(self, orders: Orders) -> None:
        if orders.jobs_deleted != self._deleted:
            self._device.job_states.sweep_soon()
        self._deleted = orders.jobs_deleted
        self._is_idle = not (orders.keep or orders.promotions or orders.send_base)
        if self._is_idle and self._deleted != self._tidied.value.jobs_deleted:
            self._due.set()

    async def run(self) -> None:
        """Until it is cancelled. The spool does not know whose a model is, so all of them go."""
        spool = self._device.spool
        while await self._due.wait():
            deleted = self._deleted
            unused = [base for base in spool.bases() if await self._is_unused(base)]
            self._due.clear()
            if self._is_idle:
                spool.drop_models(unused)
                self._tidied.update(jobs_deleted=deleted)

    async def _is_unused(self, base: str) -> bool:
        link, path = self._device.link, f"/device/bases/{base}/assignment"
        try:
            await link.persist(partial(link.ask, "GET", path, None, Assignment))
        except RefusedError as refusal:
            return refusal.status == HTTPStatus.NOT_FOUND
        return False
