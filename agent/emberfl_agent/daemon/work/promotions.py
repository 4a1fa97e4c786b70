"""Fetches promoted models beside any training, and tells the aggregator which are here."""

import asyncio
import itertools
import logging
from contextlib import suppress
from typing import Literal

from emberfl_agent.daemon.context import DaemonContext
from emberfl_agent.daemon.work import failure_policy
from emberfl_agent.daemon.work.promotion_parts import MissingPartError, gather
from emberfl_agent.storage.model_files import ModelFiles
from emberfl_shared.client.link import RefusedError
from emberfl_shared.errors import BadBlobError
from emberfl_shared.system.logs import event
from emberfl_shared.wire.protocol import InstalledModels, Promotion

log = logging.getLogger(__name__)

Trouble = Literal["disk_full", "unwritable", "damaged", "untrained", "no_frozen"]
LONGEST_WAIT = 6 * 3600.0  # Each try may cost a whole download.


class Promotions:
    def __init__(self, device: DaemonContext, files: ModelFiles) -> None:
        self._device, self._files = device, files
        files.finish_placing()
        self.installed = InstalledModels(held=files.held())
        self._told: InstalledModels | None = None
        self._has_heard = False
        self._changed = asyncio.Event()
        self._placing = asyncio.Lock()

    def news(self) -> InstalledModels | None:
        """For a check-in, which says nothing of models while there is nothing to say."""
        return self.installed if self.installed.awaited or self.installed != self._told else None

    def retell(self) -> None:
        self._told = None

    def hear(self, told: InstalledModels | None, offered: list[Promotion]) -> None:
        """The aggregator has answered a check-in that carried `told`."""
        awaited = [promotion for promotion in offered if promotion not in self.installed.held]
        self._told = (told or self._told) if awaited == offered else None
        if awaited != self.installed.awaited or not self._has_heard:
            self._has_heard = True
            self.installed = InstalledModels(held=self.installed.held, awaited=awaited)
            self.reconsider()

    async def remove(self, names: list[str]) -> None:
        if not names:
            return
        async with self._placing:
            for promotion in (p for p in self.installed.held if p.job in names):
                try:
                    await asyncio.to_thread(self._files.remove, promotion)
                    log.info("removed %s", promotion.job, extra=event("withdrawn"))
                except OSError as error:  # It is tried again at the next start.
                    log.warning("cannot remove the withdrawn model %s: %s", promotion.job, error)
            self._report(held=[p for p in self.installed.held if p.job not in names])
        self.retell()

    def reconsider(self) -> None:
        self._changed.set()

    async def run(self) -> None:
        """Until it is cancelled. A change starts the fetching over, from the bytes it has."""
        while True:
            self._changed.clear()
            fetching = asyncio.create_task(self._fetch_all())
            fetching.add_done_callback(self._wake_on_bug)
            try:
                await self._changed.wait()
                async with self._placing:  # A file that has been swapped must be on record.
                    pass
            finally:
                if not fetching.cancel():
                    fetching.result()

    def _wake_on_bug(self, fetching: asyncio.Task[None]) -> None:
        if not fetching.cancelled() and fetching.exception():
            self._changed.set()

    async def _fetch_all(self) -> None:
        if not self._has_heard:  # A download that a cut interrupted may still be wanted.
            return
        with suppress(OSError):
            self._files.tidy(self.installed.awaited)
        if "data_cap" in self._device.power.pauses:
            return
        for failures in itertools.count():
            troubles = [await self._fetch(promotion) for promotion in self.installed.awaited]
            # Being untrained lasts until the next promotion, and must not hide other trouble.
            trouble = min(filter(None, troubles), key="untrained".__eq__, default=None)
            self._report(error=trouble)
            if trouble is None:
                return
            await asyncio.sleep(min(4.0 ** min(failures, 10), LONGEST_WAIT))

    async def _fetch(self, promotion: Promotion) -> Trouble | None:
        device, files = self._device, self._files
        path, title = f"/device/promotions/{promotion.sha256}", f"the model of {promotion.job}"
        try:
            parts, held = await gather(device, promotion) if promotion.in_parts else (None, [])
            if files.prepare(promotion, self.installed.awaited):
                target = files.incoming(promotion)
                await device.link.persist(lambda: device.transfers.download(path, target))
            async with self._placing:
                if not await asyncio.to_thread(files.place, promotion, parts, held):
                    log.warning("%s arrived damaged", title)
                    return "damaged"
                self._placed(promotion)
        except MissingPartError as missing:
            log.warning("cannot install %s: %s", title, missing)
            return missing.trouble
        except (RefusedError, BadBlobError) as refusal:
            log.warning("cannot fetch %s: %s", title, refusal)
            return "damaged"
        except OSError as error:
            log.warning("cannot store %s: %s", title, error)
            return (
                "disk_full"
                if failure_policy.kind_of_spool_error(error) == "disk_full"
                else "unwritable"
            )
        return None

    def _placed(self, promotion: Promotion) -> None:
        extra = event("promoted", job=promotion.job, round=promotion.round)
        log.info("placed round %d at %s", promotion.round, self._files.path(promotion), extra=extra)
        self._report(
            held=[*(p for p in self.installed.held if p.job != promotion.job), promotion],
            awaited=[p for p in self.installed.awaited if p != promotion],
        )

    def _report(self, **changes: object) -> None:
        before, self.installed = self.installed, self.installed.model_copy(update=changes)
        if self.installed != before:
            self._device.has_news.set()
