"""Takes published code: fetches it beside any training, and tries it between assignments."""

import asyncio
import logging
import shutil
from collections.abc import Callable
from pathlib import Path

from emberfl_agent.daemon.context import DaemonContext
from emberfl_agent.daemon.supervision.task_codes import TaskCodes
from emberfl_agent.daemon.supervision.trainer_process import TrainerProcess
from emberfl_agent.daemon.work import failure_policy
from emberfl_agent.storage.published_tasks import AWAITED, NO_CODE, Held
from emberfl_agent.storage.spool import is_intact
from emberfl_agent.trainer_messages import Failed, TaskSource, Tried, Try
from emberfl_shared.client.link import LONGEST_BACKOFF, RefusedError
from emberfl_shared.system.logs import event
from emberfl_shared.wire.protocol import CodeOffer, Orders, TaskCode, TrialVerdict
from emberfl_shared.wire.troubles import ERROR_MEANINGS

log = logging.getLogger(__name__)

TRIAL_MODULE = "emberfl_agent.commands.code_trial"
TRIAL_SECONDS = 900.0


class CodeUpdates:
    def __init__(self, device: DaemonContext, state: Path, ask_turn: Callable[[], None]) -> None:
        self._device, self._published, self._ask_turn = device, device.published, ask_turn
        own = {n: t for n, t in device.settings.tasks.items() if not t.source.startswith(AWAITED)}
        self._awaited = dict.fromkeys(device.settings.tasks.keys() - own.keys(), NO_CODE)
        self._own = TaskCodes(state, own, self._own_changed)
        self.offer: CodeOffer | None = None
        self.wants_turn = False  # No assignment may begin meanwhile.
        self.turn = asyncio.Event()  # set once the trainer is free
        self._changed = asyncio.Event()

    @property
    def codes(self) -> dict[str, TaskCode]:
        """Of the offered tasks, less those that cannot be loaded."""
        own = self._own.codes | self._awaited
        codes = {t: self._published.code(t, own.get(t)) for t in self._device.settings.tasks}
        return {task: code for task, code in codes.items() if code is not None}

    def hear(self, orders: Orders) -> None:
        for task, marks in orders.spent_codes.items():
            self._published.drop(task, marks, self._own.codes.get(task))
            self._sweep()
        if orders.code != self.offer:
            self.offer = orders.code
            self.reconsider()

    def reconsider(self) -> None:
        self._changed.set()

    async def run(self) -> None:
        """Until it is cancelled."""
        await asyncio.gather(self._own.run(), self._follow_offers())

    async def _follow_offers(self) -> None:
        while True:
            self._changed.clear()
            self._sweep()
            tasks: list[asyncio.Task[object]] = [asyncio.create_task(self._changed.wait())]
            if self.offer and not self._device.power.pause:
                tasks.append(asyncio.create_task(self._answer(self.offer)))
            try:
                done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            finally:
                for task in tasks:
                    task.cancel()
                await asyncio.wait(tasks)
            for task in done:
                task.result()

    async def _answer(self, offer: CodeOffer) -> None:
        link, signed = self._device.link, offer.publication
        about = {"task": signed.task, "version": signed.version}
        try:
            outcome = await self._take(offer)
        except RefusedError as refusal:
            outcome = Failed(error="transfer_refused", detail=refusal.detail)
        except OSError as error:
            outcome = Failed(error=failure_policy.kind_of_spool_error(error), detail=str(error))
        shutil.rmtree(self._scratch, ignore_errors=True)
        verdict = TrialVerdict(task=signed.task, version=signed.version, trial=offer.trial)
        if isinstance(outcome, Failed):
            extra = event("task_refused", error=outcome.error, **about)
            text = "refused version %s of %s, and kept the present code: %s"
            log.error(text, signed.version, signed.task, outcome.detail, extra=extra)
            verdict = verdict.model_copy(update={"error": outcome.error})
        else:
            fits = outcome.layout_sha256 == offer.layout_sha256
            verdict = verdict.model_copy(update={"fits": fits})
        try:
            await link.persist(lambda: link.tell("PUT", "/device/trial", verdict))
        except RefusedError:
            await asyncio.sleep(LONGEST_BACKOFF)  # The offer will come again, and at once.
        self.offer = None
        self._device.has_news.set()

    async def _take(self, offer: CodeOffer) -> Tried | Failed:
        device, published, signed = self._device, self._published, offer.publication
        task = device.settings.tasks.get(signed.task)
        if task is None or signed.key not in published.trusted:
            detail = "the owner has not trusted its key, or does not offer its task"
            return Failed(error="bad_signature", detail=detail)
        while (own := self._own.codes.get(signed.task)) == TaskCode():  # It is finding out.
            await asyncio.sleep(1)
        if published.is_older(signed, own):
            return Failed(error="old_version", detail=ERROR_MEANINGS["old_version"])
        archive = None if published.holds(signed) else self._scratch / signed.sha256
        if archive:
            await self._fetch(archive)
        trial = Try(
            offer=offer,
            archive=archive,
            folder=published.folder(signed),
            source=TaskSource(task=published.source(signed), data=task.data),
            scratch=self._scratch / "trial",
            threads=device.settings.threads,
            accelerator=device.settings.accelerator,
        )
        self.wants_turn = True
        try:
            self._ask_turn()
            await self.turn.wait()
            await device.supervisor.close()  # A small device has memory for one trainer.
            outcome = await _in_own_process(trial)
            if archive and isinstance(outcome, Tried):
                published.switch(Held(publication=signed, code=outcome.code))
                extra = event("task_switched", task=signed.task, version=signed.version)
                log.info("switched to version %s of %s", signed.version, signed.task, extra=extra)
            return outcome
        finally:
            self.wants_turn = False
            self.turn.clear()
            self._ask_turn()

    async def _fetch(self, target: Path) -> None:
        device, path = self._device, f"/device/publications/{target.name}"
        for _ in range(2):  # The first may have gone on from a part that a cut had damaged.
            if not await asyncio.to_thread(is_intact, target):
                await device.link.persist(lambda: device.transfers.download(path, target))

    @property
    def _scratch(self) -> Path:
        return self._device.spool.path / "published"

    def _sweep(self) -> None:
        offered = self.offer.publication if self.offer else None
        self._published.sweep(self._device.settings.tasks, offered)

    def _own_changed(self) -> None:
        for task, own in self._own.codes.items():
            self._published.yield_to(task, own)
        self._device.has_news.set()


async def _in_own_process(trial: Try) -> Tried | Failed:
    """It verifies and unpacks too, so that the daemon loads none of what that takes."""
    child = await TrainerProcess.start(TRIAL_MODULE)
    try:
        child.send(trial)
        report = await child.next_report(TRIAL_SECONDS) or await child.last_report(TRIAL_SECONDS)
    finally:
        await child.end()
    assert isinstance(report, Tried | Failed)
    return report
