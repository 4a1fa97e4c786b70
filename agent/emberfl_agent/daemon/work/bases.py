"""A job's frozen tensors, its base, outside any assignment: for a promotion, or to upload them."""

import asyncio
import logging
from contextlib import suppress
from http import HTTPStatus

from emberfl_agent.daemon.context import DaemonContext
from emberfl_agent.daemon.supervision.supervisor import Supervisor
from emberfl_agent.daemon.work.fetching import ask_to_build
from emberfl_agent.storage.spool import is_intact
from emberfl_shared.client.link import RefusedError
from emberfl_shared.client.transfers import Transfers
from emberfl_shared.system.logs import event
from emberfl_shared.wire.protocol import Assignment, BaseRequest

log = logging.getLogger(__name__)

RETRY_SECONDS = 5.0
STORING_SECONDS = 600.0  # for the aggregator to check and copy gigabytes


class BaseSender:
    """Uploads the base that the orders ask for, beside any training."""

    def __init__(self, device: DaemonContext) -> None:
        self._device = device
        self._transfers = Transfers(device.link)  # Its parts must not pace those of an update.
        self.request: BaseRequest | None = None
        self._changed = asyncio.Event()

    def hear(self, request: BaseRequest | None) -> None:
        if request != self.request:
            self.request = request
            self._changed.set()

    async def run(self) -> None:
        """Until it is cancelled."""
        while True:
            self._changed.clear()
            tasks: list[asyncio.Task[object]] = [asyncio.create_task(self._changed.wait())]
            if self.request:
                tasks.append(asyncio.create_task(self._keep_answering(self.request)))
            try:
                done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            finally:
                for task in tasks:
                    task.cancel()
            for task in done:
                task.result()

    async def _keep_answering(self, request: BaseRequest) -> None:
        """An aggregator that has come back from a backup asks again in the same words."""
        while True:
            try:
                await self._send(request)
            except (RefusedError, OSError) as error:
                status = error.status if isinstance(error, RefusedError) else None
                if status not in (HTTPStatus.CONFLICT, HTTPStatus.GONE):
                    log.warning("cannot upload the frozen tensors: %s", error)
                    with suppress(RefusedError):
                        await self._say("DELETE", request)
            await asyncio.sleep(RETRY_SECONDS)

    async def _send(self, request: BaseRequest) -> None:
        device, sha256 = self._device, request.sha256
        if not await holds_or_builds(device, sha256):
            raise FileNotFoundError("they are not in the spool, and the task does not build them")
        with device.spool.model_path(sha256).open("rb") as file:
            await device.link.persist(
                lambda: self._transfers.upload(request.assignment, sha256, file)
            )
        await self._say("PUT", request)
        log.info("uploaded the frozen tensors %s", sha256[:12], extra=event("base_sent"))

    async def _say(self, method: str, request: BaseRequest) -> None:
        link, path = self._device.link, f"/device/assignments/{request.assignment}/base"

        async def call() -> None:
            async with link.request(method, path, expect=(204,), patience=STORING_SECONDS) as reply:
                await reply.aread()

        await link.persist(call)


async def holds_or_builds(device: DaemonContext, sha256: str) -> bool:
    """Whether the spool now has them. The usual trainer may be at work, so another builds them."""
    link, path = device.link, device.spool.model_path(sha256)
    device.spool.keep_base(sha256)
    if await asyncio.to_thread(is_intact, path):
        return True
    path.unlink(missing_ok=True)
    address = f"/device/bases/{sha256}/assignment"
    first = await link.persist(lambda: link.ask("GET", address, None, Assignment))
    supervisor = Supervisor(ends_hangs=True)
    try:
        if failed := await ask_to_build(device, supervisor, first, {"frozen": sha256}):
            log.warning("cannot build the frozen tensors of %s: %s", first.job, failed.detail)
    finally:
        await supervisor.close()
    return path.exists()
