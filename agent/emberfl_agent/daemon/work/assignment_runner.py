"""One assignment from start to end: fetch, train, deliver. It may begin from any cut."""

import asyncio
import logging
import secrets
import time
from contextlib import suppress
from pathlib import Path

from emberfl_agent import owner_demands
from emberfl_agent.daemon.context import DaemonContext
from emberfl_agent.daemon.work import failure_policy, fetching
from emberfl_agent.daemon.work.checkpoint_sender import CheckpointSender
from emberfl_agent.daemon.work.replanning import PlanAsker
from emberfl_agent.round_kinds import KINDS
from emberfl_agent.storage.front_store import drop_stores
from emberfl_agent.trainer_messages import (
    Failed,
    Finished,
    Replan,
    Report,
    Saved,
    SaveFailed,
    Started,
    Stepped,
    Work,
)
from emberfl_shared.client.link import RefusedError
from emberfl_shared.system.logs import event
from emberfl_shared.updates.catalog import COMPRESSIONS
from emberfl_shared.wire.conditions import Concerns
from emberfl_shared.wire.job_updates import JobStart
from emberfl_shared.wire.privacy import protects_nothing
from emberfl_shared.wire.protocol import (
    Assignment,
    Failure,
    Plan,
    Progress,
    RemoteCheckpoint,
    Result,
)
from emberfl_shared.wire.troubles import ErrorKind

log = logging.getLogger(__name__)

LAST_UPLOAD_SECONDS = 20.0


class AssignmentRunner:
    def __init__(self, device: DaemonContext, assignment: Assignment) -> None:
        self.assignment = assignment
        self.progress = Progress(assignment=assignment.id)
        self.error: ErrorKind | None = None
        self.training = self.delivering = False
        self.passed_on = False  # Split work that comes back from the other side needs a new runner.
        self.asked_instead: set[str] = set()  # other assignments, during this back-off
        self._failures = self._failures_in_steps = 0  # since the last new checkpoint
        self._damages = 0
        self._retry_at = 0.0
        self._asking_trainer = False
        self._device = device
        self._folder = device.spool.work(assignment.id)
        self._start: JobStart | None = None
        self._sender = CheckpointSender(device, lambda: self.progress, self._checkpoint_sent)
        self._asker = PlanAsker(device, lambda: self.progress, self._replanned)
        self._offered_step = assignment.checkpoint.step if assignment.checkpoint else 0
        self._held_back: tuple[int, Path] | None = None  # the newest save, if it stayed local
        self._title = f"{assignment.job}, round {assignment.round}"

    def refresh(self, assignment: Assignment) -> None:
        if self._refusal_of(assignment):  # Or work that has passed could be swapped for it.
            return
        if assignment.plan != self.assignment.plan and self._asking_trainer:
            self._device.supervisor.tell(Replan(plan=assignment.plan))
        self.assignment = assignment

    async def run(self) -> None:
        try:
            await self._until_settled()
        except RefusedError as refusal:
            self.log(logging.WARNING, "refused", refusal.detail)

    async def wind_down(self, *, save: bool) -> None:
        """After `run` has been cancelled: stop the trainer, keeping its work if it may count."""
        for report in await self._device.supervisor.interrupt(save=save):
            self._hear(report)
        upload = save and "data_cap" not in self._device.power.pauses
        if upload and self._held_back:
            self._sender.offer(*self._held_back)
        await self._sender.finish(LAST_UPLOAD_SECONDS if upload else 0)

    @property
    def backing_off(self) -> bool:
        """Whether its first, quick tries have failed, and the next is not yet due."""
        return self._failures > failure_policy.TRIES and time.monotonic() < self._retry_at

    async def _until_settled(self) -> None:
        while True:
            await asyncio.sleep(self._retry_at - time.monotonic())
            start = self.progress.start
            failed = await self._try_once()
            if failed is None:
                return None
            self.log(logging.ERROR, "failed", failed.detail, error=failed.error)
            self._free_disk(failed.error)
            self._failures += 1
            self._damages += failed.error == "damaged_spool"
            in_steps = self.progress.start != start
            self._failures_in_steps = self._failures_in_steps + 1 if in_steps else 0
            if failed.error in failure_policy.DEATHS and self._failures <= failure_policy.TRIES:
                self._device.faults.count_crash()
            pause = failure_policy.seconds_until_retry(
                failed.error,
                self._failures,
                holds_progress=await asyncio.to_thread(self._holds_progress),
                failures_in_steps=self._failures_in_steps,
            )
            renew = failure_policy.needs_new_trainer(
                failed.error, self._failures, in_steps=in_steps
            )
            if renew or pause is None:
                await self._device.supervisor.close()
            if pause is None:
                # What is wrong with its data is a statistic of them.
                data = failed.data if protects_nothing(self.assignment.recipe.privacy) else None
                return await self._put("failure", Failure(error=failed.error, data=data))
            self._retry_at = time.monotonic() + pause
            if pause:
                self.error = failed.error
                self.asked_instead.clear()
                self._device.has_news.set()

    def _holds_progress(self) -> bool:
        """Whether giving up would throw any steps away."""
        remote = self.assignment.checkpoint
        if self.progress.saved_step or (remote and remote.step):
            return True
        with suppress(OSError):
            finished = KINDS[self.assignment.kind].trains and self._folder.result() is not None
            return finished or any(saved.step for saved in self._folder.checkpoints())
        return False

    def _refusal_of(self, assignment: Assignment) -> owner_demands.Refusal | None:
        owner = self._device.settings
        return owner_demands.refusal(owner.privacy, owner.allow_reproducible, assignment)

    async def _try_once(self) -> Failed | None:
        if refused := self._refusal_of(self.assignment):
            return Failed(error=refused.kind, detail=refused.why)
        try:
            with self._device.faults.working():
                outcome = await asyncio.to_thread(self._folder.result) or await self._train()
                if isinstance(outcome, Failed):
                    return outcome
                await self._sender.finish(0)
                await self._deliver(outcome)
                return None
        except RefusedError as refusal:
            if refusal.status in (401, 410):
                raise
            # Unless the aggregator has ended the assignment, it is still waiting for an answer.
            damaged = refusal.status == 409
            return Failed(
                error="damaged_spool" if damaged else "transfer_refused", detail=refusal.detail
            )
        except OSError as error:
            return Failed(error=failure_policy.kind_of_spool_error(error), detail=str(error))

    async def _train(self) -> Result | Failed:
        device, source = self._device, self._device.source_for(self.assignment)
        if self.assignment.recipe.task not in device.settings.tasks:
            return Failed(error="missing_package", detail="this device no longer offers the task")
        if source is None:
            return Failed(error="task_version", detail="this device awaits the task's code")
        began = time.monotonic()
        await device.supervisor.warm_up()  # torch loads while the model downloads.
        if self._start is None:  # Later tries must not need the aggregator.
            self._start = await device.job_states.begin(self.assignment)
        if failed := await fetching.build_models(device, self.assignment):
            return failed
        packed = await fetching.fetch_models(device, self.assignment, damages=self._damages)
        patient = self._failures < failure_policy.READ_TRIES
        spool_lost = await fetching.fetch_checkpoint(device, self.assignment, patient=patient)
        self._offer_unsent_checkpoint()
        work = Work(
            assignment=self.assignment,
            device=device.name,
            source=source,
            spool=device.spool.path,
            job_state=device.job_states.folder_of(self.assignment.job),
            start=self._start,
            sealing_secret=device.identity.sealing_secret,
            packed=packed,
            accelerator=device.settings.accelerator,
            may_be_inexact=not self.assignment.recipe.reproducible,
            threads=device.settings.threads,
            min_samples=device.settings.min_samples,
            # A cache rounds otherwise than plain training, and is the owner's choice.
            front_megabytes=0
            if self.assignment.recipe.reproducible
            else device.settings.front_cache_megabytes,
            ledger=device.ledger,
            life_budget=device.settings.privacy.budget,
        )
        asking = asyncio.create_task(self._asker.run())
        self._asking_trainer = True
        try:
            async for report in device.supervisor.ask(work):
                if isinstance(report, Started):
                    device.faults.count_start(time.monotonic() - began, spool_lost)
                    self.training = True
                self._hear(report)
        finally:
            self.training = self._asking_trainer = False
            asking.cancel()
        if isinstance(report, Finished):
            if KINDS[self.assignment.kind].trains:
                self._note(report.result.concerns)
            return report.result
        assert isinstance(report, Failed)
        if report.data:
            self._note(Concerns(data=report.data))
        return report

    def _offer_unsent_checkpoint(self) -> None:
        """Finish an upload that a cut interrupted."""
        remote = self.assignment.checkpoint
        exact = COMPRESSIONS[self.assignment.recipe.compression].exact
        newest = next((c for c in self._folder.checkpoints() if c.exact == exact), None)
        if newest and (remote is None or newest.step > remote.step):
            self._offered_step = remote.step if remote else 0
            self._offer(newest.step, newest.path)

    def _offer(self, step: int, path: Path) -> None:
        """Step 0 always goes: it is tiny, pins the samples, and shows when a spool was lost."""
        if step == 0 or self.assignment.plan.uploads(step, self._offered_step):
            self._offered_step, self._held_back = step, None
            self._sender.offer(step, path)
        else:
            self._held_back = (step, path)

    def _hear(self, report: Report) -> None:
        match report:
            case Started(step=step, restored=restored):
                self.error = None
                start = secrets.token_hex(3)
                self._advance(
                    step=step, saved_step=step, start=start, started_from=step, steps=report.steps
                )
                how = f"resumed at step {step}" if restored else "training"
                self.log(logging.INFO, "resumed" if restored else "started", how, step=step)
                if restored:
                    self._asker.ask()
            case Stepped(step=step):
                joules = self._device.power.draw.joules_per_step(report.step_seconds)
                self._advance(step=step, step_seconds=report.step_seconds, joules_per_step=joules)
                if self._plan_is_spent():
                    self._asker.ask()
            case Saved(step=step):
                if step > self.progress.saved_step:
                    self._failures = self._failures_in_steps = 0
                if step:  # Step 0 holds no tensors, so it says nothing of a checkpoint's cost.
                    self._advance(
                        step=max(step, self.progress.step),
                        saved_step=step,
                        step_seconds=report.step_seconds,
                        checkpoint_bytes=report.upload_bytes,
                        save_seconds=report.stall_seconds,
                    )
                self.log(logging.INFO, "saved", f"saved step {step}", step=step)
                self._offer(step, report.upload)
                if self._held_back:  # The reply to an upload brings a plan with it.
                    self._asker.ask()
            case SaveFailed():
                self.error = report.error
                self._free_disk(report.error)
                self.log(logging.WARNING, "save_failed", f"cannot checkpoint: {report.detail}")

    def _free_disk(self, error: ErrorKind) -> None:
        if error == "disk_full":
            drop_stores(self._device.spool.path)

    def _note(self, concerns: Concerns) -> None:
        task = self.assignment.recipe.task
        before = self._device.concerns.get(task, Concerns()).warnings(task)
        self._device.concerns[task] = concerns
        for subject, text in concerns.warnings(task).items():
            if text and text != before[subject]:
                self.log(logging.WARNING, "concern", f"{subject}: {text}")

    async def _deliver(self, result: Result) -> None:
        device = self._device
        if sha256 := result.sha256:
            with self._folder.update_path(sha256).open("rb") as file:
                await device.link.persist(
                    lambda: device.transfers.upload(self.assignment.id, sha256, file)
                )
        self.delivering = True
        try:
            await self._put("result", result)
        except RefusedError as refusal:
            if refusal.status != 422:
                raise
            self.log(logging.ERROR, "refused", refusal.detail)
            await self._put("failure", Failure(error="task_error"))
        else:
            self.log(logging.INFO, "delivered", "delivered")

    async def _put(self, what: str, message: Result | Failure) -> None:
        link, path = self._device.link, f"/device/assignments/{self.assignment.id}/{what}"
        await link.persist(lambda: link.tell("PUT", path, message))

    def _plan_is_spent(self) -> bool:
        """Whether it was made before any step had been timed, or its saves have run out."""
        plan = self.assignment.plan
        return bool(plan.saves) and (
            plan.miss_probability is None or plan.saves[-1] <= self.progress.saved_step
        )

    def _replanned(self, plan: Plan) -> None:
        self.refresh(self.assignment.model_copy(update={"plan": plan}))

    def _checkpoint_sent(self, checkpoint: RemoteCheckpoint, plan: Plan) -> None:
        self.refresh(self.assignment.model_copy(update={"checkpoint": checkpoint, "plan": plan}))

    def _advance(self, **changes: object) -> None:
        self.progress = self.progress.model_copy(update=changes)

    def log(self, level: int, name: str, text: str, **fields: object) -> None:
        extra = event(name, job=self.assignment.job, round=self.assignment.round, **fields)
        log.log(level, "%s: %s", self._title, text, extra=extra)
