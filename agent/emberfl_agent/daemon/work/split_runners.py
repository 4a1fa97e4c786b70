"""The two ends of a split assignment. Parcels travel one at a time, when the helper asks."""

import asyncio
import dataclasses
import logging
from collections.abc import Callable
from functools import partial
from http import HTTPStatus

from emberfl_agent import owner_demands, parcels
from emberfl_agent.daemon.context import DaemonContext
from emberfl_agent.daemon.job_states import JobStates
from emberfl_agent.daemon.work import fetching
from emberfl_agent.daemon.work.assignment_runner import AssignmentRunner
from emberfl_agent.parcels import PACKING_LIST, PackingList
from emberfl_agent.storage.home import TaskSettings
from emberfl_agent.storage.split_settings import Helper
from emberfl_agent.storage.spool import is_intact
from emberfl_agent.storage.state_file import StateFile
from emberfl_agent.trainer_messages import Failed, TaskSource, Work
from emberfl_shared.client.link import RefusedError
from emberfl_shared.privacy.envelopes import device_key
from emberfl_shared.wire.privacy import protects_nothing
from emberfl_shared.wire.protocol import Assignment, Result
from emberfl_shared.wire.split import UNSPLIT_MEANINGS, Handover, Unsplit

_SET_UP = {"recipe", "task_version", "task_digest", "frozen", "statistics"}


class HandingRunner(AssignmentRunner):
    """On the weak device. Work that cannot be split is done as by any device."""

    def __init__(
        self,
        device: DaemonContext,
        assignment: Assignment,
        helper: Helper,
        note: Callable[[Unsplit | None], None],
    ) -> None:
        super().__init__(device, assignment)
        self._helper, self._note_unsplit = helper, note
        self._parcels = parcels.folder_for(device.spool.path, device.name, assignment.job)
        self._secret = bytes.fromhex(device.identity.sealing_secret)
        self._handover: Handover | None = None

    async def _train(self) -> Result | Failed:
        device, assignment, self._handover = self._device, self.assignment, None
        source = device.source_for(assignment)
        if source is None or not self._pays(assignment):
            return await super()._train()
        packed = await self._pack(assignment, source)
        if isinstance(packed, Failed):
            return packed
        self._note_unsplit(packed.unsplit)
        if packed.unsplit:
            why = UNSPLIT_MEANINGS[packed.unsplit]
            self.log(logging.WARNING, "unsplit", f"working without the helper, as {why}")
            return await super()._train()
        handover = Handover(
            device=device.name,
            helper_key=self._helper.key,
            parcels=packed.parcels,
            min_samples=device.settings.min_samples,
            signature="0" * 128,
            wanted=assignment.handover.wanted if assignment.handover else None,
        )
        self._handover = parcels.signed(handover, assignment, self._secret)
        return Result()

    async def _deliver(self, result: Result) -> None:
        device, handover, name = self._device, self._handover, self.assignment.id
        if handover is None:
            return await super()._deliver(result)
        if (wanted := handover.wanted) and wanted in handover.parcels:
            if not await asyncio.to_thread(is_intact, path := self._parcels / wanted):
                path.unlink(missing_ok=True)  # The next try makes it again.
            with path.open("rb") as file:
                await device.link.persist(partial(device.transfers.upload, name, wanted, file))
            self.log(logging.INFO, "parcel_sent", f"sent a parcel to {self._helper.name}")
        self.delivering, address = True, f"/device/assignments/{name}/handover"
        await device.link.persist(partial(device.link.tell, "PUT", address, handover))
        self.passed_on = True
        return self.log(logging.INFO, "handed_over", f"handed over to {self._helper.name}")

    def _pays(self, work: Assignment) -> bool:
        """Scoring alone is not worth packing for, and another job's model has another front."""
        rival = work.rival
        is_alike = not rival or (rival.params, rival.statistics, rival.layout_sha256) == (
            work.recipe.params,
            work.statistics,
            work.layout_sha256,
        )
        return work.kind == "train" or (is_alike and (self._parcels / PACKING_LIST).exists())

    async def _pack(self, assignment: Assignment, source: TaskSource) -> PackingList | Failed:
        """No trainer starts, unless the data has changed."""
        if assignment.terms or not protects_nothing(assignment.recipe.privacy):
            return PackingList(unsplit="private")
        if assignment.local_start or not assignment.frozen:
            return PackingList(unsplit="local_tensors" if assignment.local_start else "no_front")
        # Work keeps the parcels that it began with, or data that keeps coming would never be sent.
        begun, own_key = assignment.handover, device_key(self._secret)
        is_own = begun and parcels.is_signed(begun, assignment, own_key)
        if begun and is_own and begun.helper_key == self._helper.key and self._has(begun.parcels):
            return PackingList(parcels=begun.parcels)
        set_up = f"{assignment.model_dump_json(include=_SET_UP)} {source!r} {self._helper.key}"
        made_from = await asyncio.to_thread(parcels.digest_of_listing, source.data, set_up)
        listed = partial(StateFile, self._parcels / PACKING_LIST, PackingList())
        known = listed().value
        is_current = known.made_from == made_from and known.only_round in (None, assignment.round)
        if is_current and self._has(known.parcels):
            return known
        if failed := await self._run_front(assignment, source):
            return failed
        (made := listed()).update(made_from=made_from)
        if not made.value.unsplit:
            await self._device.supervisor.close()  # Its memory is free for the rest of the job.
        return made.value

    def _has(self, listed: list[str]) -> bool:
        return all((self._parcels / sha256).exists() for sha256 in listed)

    async def _run_front(self, assignment: Assignment, source: TaskSource) -> Failed | None:
        device = self._device
        front_only = assignment.model_copy(update={"model": None, "rival": None, "handover": None})
        await device.supervisor.warm_up()
        if failed := await fetching.build_models(device, front_only):
            return failed
        work = Work(
            assignment=front_only,
            device=device.name,
            source=source,
            spool=device.spool.path,
            job_state=device.job_states.folder_of(assignment.job),
            sealing_secret=device.identity.sealing_secret,
            packed=await fetching.fetch_models(device, front_only),
            accelerator=device.settings.accelerator,
            may_be_inexact=not assignment.recipe.reproducible,
            threads=device.settings.threads,
            seal_to=self._helper.key,
        )
        self.training = True
        try:
            last = [report async for report in device.supervisor.ask(work)][-1]
        finally:
            self.training = False
        return last if isinstance(last, Failed) else None


class _GivenBackError(Exception):
    """The assignment is with its device again, until that has uploaded a parcel."""


class HelpingRunner(AssignmentRunner):
    """On the helper: the usual runner, under the weak device's name and on its parcels."""

    def __init__(
        self, device: DaemonContext, assignment: Assignment, handover: Handover, states: JobStates
    ) -> None:
        name, own, task = handover.device, device.settings, assignment.recipe.task
        self._handover, self._helped = handover, own.helps.get(name)
        self._parcels = parcels.folder_for(device.spool.path, name, assignment.job)
        sources = {offered: settings.source for offered, settings in own.tasks.items()}
        source = (sources | (self._helped.tasks if self._helped else {})).get(task)
        tasks = {task: TaskSettings(source=source, data=self._parcels)} if source else {}
        changes = {"tasks": tasks, "min_samples": handover.min_samples}
        changes["front_cache_megabytes"] = 0
        stand_in = dataclasses.replace(
            device,
            name=name,
            settings=own.model_copy(update=changes),
            job_states=states,
            concerns={},
        )
        super().__init__(stand_in, assignment)
        self._title += f", for {name}"

    async def run(self) -> None:
        try:
            await super().run()
        except _GivenBackError:
            self.passed_on = True

    def _refusal_of(self, assignment: Assignment) -> owner_demands.Refusal | None:
        """The demands that count are those of the data's owner, whose device has signed this."""
        handover, helped, device = self._handover, self._helped, self._device
        if handover.helper_key != parcels.helper_key(bytes.fromhex(device.identity.sealing_secret)):
            return owner_demands.Refusal("helper_key", f"{device.name} has named another key")
        if not (helped and parcels.is_signed(handover, assignment, helped.key)):
            why = f"no key that is admitted as {device.name} has signed this work"
            return owner_demands.Refusal("helper_signature", why)
        if not device.settings.tasks:
            why = f"{device.name} was not admitted with the task {assignment.recipe.task}"
            return owner_demands.Refusal("helper_task", why)
        return None

    async def _train(self) -> Result | Failed:
        device, listed = self._device, self._handover.parcels
        parcels.keep_only(self._parcels, listed)
        for sha256 in listed:
            if not (target := self._parcels / sha256).exists():
                address = f"/device/assignments/{self.assignment.id}/parcels/{sha256}"
                try:
                    await device.link.persist(partial(device.transfers.download, address, target))
                except RefusedError as refusal:
                    if refusal.status == HTTPStatus.CONFLICT:
                        raise _GivenBackError from None
                    raise
        return await super()._train()
