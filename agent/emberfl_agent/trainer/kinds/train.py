"""Trains the round's model, from the best checkpoint if there is one, and writes the update."""

import logging
import time

from emberfl_agent.storage.mounts import mount_points, unmounted
from emberfl_agent.storage.spool import SpooledCheckpoint
from emberfl_agent.task import Dataset
from emberfl_agent.trainer import resuming
from emberfl_agent.trainer.attempt import Attempt
from emberfl_agent.trainer.checkpoints import Checkpoint, CheckpointFormat, UnusableCheckpointError
from emberfl_agent.trainer.failures import NoSamplesError, WorkError, detail_of, kind_of
from emberfl_agent.trainer.loading import needs_of
from emberfl_agent.trainer.loop import StepLoop
from emberfl_agent.trainer.samples import Pins, share_present
from emberfl_agent.trainer.saving import Saver, Scored
from emberfl_agent.trainer.skipped_data import trouble_with
from emberfl_agent.trainer.step_reports import StepReporter
from emberfl_agent.trainer_messages import Started, Stepped
from emberfl_shared.errors import EmberError
from emberfl_shared.system.durable import read_chunks
from emberfl_shared.updates.pipeline import UpdatePipeline
from emberfl_shared.wire.conditions import Concerns
from emberfl_shared.wire.protocol import Result

REPORT_SECONDS = 0.25
log = logging.getLogger(__name__)


def run(attempt: Attempt) -> Result:
    if attempt.assignment.rounds is None and "task.context" in needs_of(attempt.work.source.task):
        raise EmberError(
            "the task reads self.context, so upgrade the aggregator, which is too old to fill it"
        )
    training = _Training(attempt)
    try:
        return training.run()
    except WorkError as error:
        error.data = trouble_with(training.dataset)
        raise


class _Training:
    def __init__(self, attempt: Attempt) -> None:
        self.attempt, self.work, self.assignment = attempt, attempt.work, attempt.assignment
        self.folder, self.control, self.send = attempt.folder, attempt.control, attempt.send
        self.learner = attempt.loaded_learner(attempt.dataset)
        self.dataset: Dataset = ()  # once it has been read
        self.scores: Scored = (None, None)
        self.step_seconds: float | None = None

    def run(self) -> Result:
        self.attempt.require_data_folder()
        secret = bytes.fromhex(self.work.sealing_secret)
        form = CheckpointFormat(self.assignment, secret, self.attempt.base, self.learner.layout)
        loop, restored = self._resume(form)
        resuming.forget_trouble(self.folder.path)
        saver = Saver(self.folder, form, self.send, mount_points(self.work.source.data))
        saver.checks_between_steps = self.work.watch is not None  # It waits for each save.
        try:
            if restored is not None:
                saver.durable_step = restored.step
            else:
                self.scores = (
                    self.attempt.score(self.learner),
                    self.attempt.check_labels(self.learner, loop.batches.dataset),
                )
            steps = loop.steps if loop.recipe.epochs else None
            self.send(
                Started(step=loop.steps_done, steps=steps, restored=restored and restored.path)
            )
            if restored is None:  # This pins the samples, whatever the plan.
                saver.save(loop, self.scores, None)
            self._run_steps(loop, saver)
            update = self._save_update(loop)
        finally:
            saver.wait()
        return Result(
            sha256=update,
            samples=loop.batches.pins.count,
            steps=steps,
            skipped_samples=loop.batches.skipped,
            loss=loop.mean_loss,
            evaluation=self.scores[0],
            label_check=self.scores[1],
            step_seconds=self.step_seconds,
            concerns=Concerns(
                data=trouble_with(self.dataset, loop.batches.skipped_share),
                outside_parameters=len(loop.outside),
                inexact=self.attempt.inexact,
            ),
        )

    def _save_update(self, loop: StepLoop) -> str:
        before = self.attempt.state.of_steps()
        pipeline = UpdatePipeline(self.assignment.recipe, self.learner.layout, loop.base)
        chunks, after = pipeline.encode(loop.update(), before)
        sha256 = self.folder.save_update(chunks)
        # Ahead of the result, so that no update can be sent without it.
        self.attempt.state.stage(sha256, after, self.learner)
        return sha256

    def _run_steps(self, loop: StepLoop, saver: Saver) -> None:
        first = last_saved = loop.steps_done
        busy = next_report = 0.0
        reporter = self.work.watch and StepReporter(self.work.watch, loop, self.send)
        if reporter:
            reporter.observe(None)
        while not loop.finished:
            if self.control.stop is not None:
                saver.wait()
                if self.control.stop.save and saver.durable_step != loop.steps_done:
                    saver.save(loop, self.scores, self.step_seconds)
                self.control.raise_if_stopped()
            due = self.control.plan.next_save(last_saved)
            if due is not None and loop.steps_done >= due:
                saver.save(loop, self.scores, self.step_seconds)
                last_saved = loop.steps_done
            began = time.perf_counter()
            samples = loop.step()
            now = time.perf_counter()
            busy += now - began
            self.step_seconds = busy / (loop.steps_done - first)
            if now >= next_report:
                self.send(Stepped(step=loop.steps_done, step_seconds=self.step_seconds))
                next_report = now + REPORT_SECONDS
            if reporter:
                reporter.observe(samples)

    def _resume(self, form: CheckpointFormat) -> tuple[StepLoop, SpooledCheckpoint | None]:
        """Only a checkpoint that is damaged, or whose samples have been replaced, is deleted."""
        dataset = self._training_data()
        outdated = []
        for spooled in self.folder.checkpoints():
            if (checkpoint := self._read(form, spooled)) is None:
                continue
            self._wait_for_data(dataset, checkpoint)
            try:
                loop = self._new_loop(dataset, checkpoint.pins)
            except NoSamplesError as error:
                outdated.append((spooled, error))
                continue
            if self._restore(loop, checkpoint, spooled):
                self.scores = (checkpoint.evaluation, checkpoint.label_check)
                return loop, spooled
            self.learner = self.attempt.loaded_learner(
                self.attempt.dataset
            )  # The old one may be half restored.
            dataset = self._training_data()
        loop = self._new_loop(dataset, None)
        for spooled, cause in outdated:
            _drop(spooled, cause)
        return loop, None

    def _read(self, form: CheckpointFormat, spooled: SpooledCheckpoint) -> Checkpoint | None:
        try:
            return form.unpack(read_chunks(spooled.path), spooled.step)
        except (UnusableCheckpointError, FileNotFoundError) as error:
            _drop(spooled, error)
        except OSError as error:
            passing = not isinstance(error, IsADirectoryError)
            if passing and resuming.is_worth_waiting(self.folder.path):
                raise WorkError("spool_unusable", f"cannot read {spooled.path}: {error}") from error
            _pass_over(spooled, error)
        return None

    def _wait_for_data(self, dataset: Dataset, checkpoint: Checkpoint) -> None:
        """A disk is awaited for as long as it takes, whatever a recorder puts in its place."""
        data, pins = self.work.source.data, checkpoint.pins
        absent = unmounted(data, checkpoint.mounts)
        if not (absent or checkpoint.snapshot.step):
            return  # There is nothing to lose.
        present = share_present(self.learner.task, dataset, pins)
        lack = f"{data} holds {present:.0%} of the samples that this work began with"
        if absent and present < 1:
            raise WorkError("missing_data", f"{lack}, and nothing is mounted at {absent[0]}")
        filling = resuming.may_be_filling(pins, present, len(dataset), self.work.min_samples)
        if filling and resuming.is_worth_waiting(self.folder.path, present):
            raise WorkError("missing_data", f"{lack}; it may still be filling")

    def _restore(self, loop: StepLoop, checkpoint: Checkpoint, spooled: SpooledCheckpoint) -> bool:
        try:
            loop.restore(checkpoint.snapshot)
        except Exception as error:
            # After an error on a GPU, the daemon has the CPU try the same checkpoint.
            if kind_of(error) == "out_of_memory" or self.attempt.device.type != "cpu":
                raise
            lasting = isinstance(error, resuming.MISFITS) or self.work.watch is not None
            if not lasting and resuming.is_worth_waiting(self.folder.path):
                raise
            _pass_over(spooled, error)
            return False
        return True

    def _new_loop(self, dataset: Dataset, pins: Pins | None) -> StepLoop:
        return StepLoop(
            self.learner,
            self.assignment.recipe,
            self.work.device,
            self.assignment.round,
            self.attempt.whole_model,
            dataset,
            pins,
            secret=self.attempt.secret,
            min_samples=self.work.min_samples,
        )

    def _training_data(self) -> Dataset:
        dataset = self.dataset = self.attempt.dataset(self.learner.task)
        if not len(dataset):
            raise NoSamplesError(f"there are no samples in {self.work.source.data}")
        return dataset


def _pass_over(checkpoint: SpooledCheckpoint, error: Exception) -> None:
    log.warning("Cannot go on from checkpoint %s: %s", checkpoint.path, detail_of(error))


def _drop(checkpoint: SpooledCheckpoint, error: Exception) -> None:
    log.warning("Dropping checkpoint %s: %s", checkpoint.path, detail_of(error))
    checkpoint.path.unlink(missing_ok=True)
