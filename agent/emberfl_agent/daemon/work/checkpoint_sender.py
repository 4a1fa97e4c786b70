"""Uploads checkpoints while training goes on. A newer one supersedes one still waiting."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from emberfl_agent.daemon.context import DaemonContext
from emberfl_agent.storage.spool import named_hash
from emberfl_shared.client.link import RefusedError
from emberfl_shared.system.logs import event
from emberfl_shared.wire.protocol import CheckpointNote, Plan, Progress, RemoteCheckpoint

log = logging.getLogger(__name__)

# The checkpoint of step 0 only pins the samples, which a short round is over too soon to need.
FIRST_CHECKPOINT_DELAY = 1.0


class CheckpointSender:
    def __init__(
        self,
        device: DaemonContext,
        progress: Callable[[], Progress],
        on_sent: Callable[[RemoteCheckpoint, Plan], None],
    ) -> None:
        self._device, self._progress, self._on_sent = device, progress, on_sent
        self._waiting: tuple[int, Path] | None = None
        self._offered = asyncio.Event()
        self._task: asyncio.Task[None] | None = None

    def offer(self, step: int, path: Path) -> None:
        self._waiting = (step, path)
        self._offered.set()
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._send_all())

    async def finish(self, within: float) -> None:
        """Give what is waiting this many seconds to arrive, and then give up on it."""
        task, self._task = self._task, None
        if task:
            await asyncio.wait([task], timeout=within)
            task.cancel()

    async def _send_all(self) -> None:
        while self._waiting:
            (step, path), self._waiting = self._waiting, None
            try:
                # Held open, so that the upload can end after newer files have pushed it out.
                with path.open("rb") as file:
                    if step == 0 and await self._is_soon_superseded():
                        continue
                    await self._send(RemoteCheckpoint(step=step, sha256=named_hash(path)), file)
            except (OSError, RefusedError) as error:
                log.warning("the checkpoint of step %d was not uploaded: %s", step, error)

    async def _is_soon_superseded(self) -> bool:
        self._offered.clear()
        with suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._offered.wait(), FIRST_CHECKPOINT_DELAY)
        return self._waiting is not None

    async def _send(self, checkpoint: RemoteCheckpoint, file: BinaryIO) -> None:
        device, assignment = self._device, self._progress().assignment

        async def attempt() -> Plan:
            await device.transfers.upload(assignment, checkpoint.sha256, file, is_checkpoint=True)
            note = CheckpointNote(
                checkpoint=checkpoint, progress=self._progress(), telemetry=device.telemetry()
            )
            path = f"/device/assignments/{assignment}/checkpoint"
            return await device.link.ask("PUT", path, note, Plan)

        plan = await device.link.persist(attempt)
        log.info(
            "uploaded the checkpoint of step %d",
            checkpoint.step,
            extra=event("uploaded", step=checkpoint.step),
        )
        self._on_sent(checkpoint, plan)
