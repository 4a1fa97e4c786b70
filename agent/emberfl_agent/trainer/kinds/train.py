"""Trains the round's model, from the best checkpoint if there is one, and writes the update."""

import logging
import time
from collections.abc import Callable
from functools import partial

from emberfl_agent.storage.mounts import mount_points, unmounted
from emberfl_agent.storage.spool import SpooledCheckpoint
from emberfl_agent.task import Dataset
from emberfl_agent.trainer import resuming, weights
from emberfl_agent.trainer.attempt import Attempt
from emberfl_agent.trainer.checkpoints import Checkpoint, CheckpointFormat, UnusableCheckpointError
from emberfl_agent.trainer.failures import NoSamplesError, WorkError, detail_of, kind_of
from emberfl_agent.trainer.loading import needs_of
from emberfl_agent.trainer.loop import StepLoop
from emberfl_agent.trainer.masking import save_masked
from emberfl_agent.trainer.private.private_loop import PrivateLoop
from emberfl_agent.trainer.private.spending import NoiseUsedError, Spending
from emberfl_agent.trainer.samples import Pins, share_present
from emberfl_agent.trainer.saving import Saver, Scored
from emberfl_agent.trainer.skipped_data import trouble_with
from emberfl_agent.trainer.step_reports import StepReporter
from emberfl_agent.trainer_messages import Started, Stepped
from emberfl_shared.errors import EmberError
from emberfl_shared.privacy.upload import Trained
from emberfl_shared.system.durable import read_chunks
from emberfl_shared.updates.pipeline import UpdatePipeline
from emberfl_shared.wire.conditions import Concerns
from emberfl_shared.wire.layout import checkpointed
from emberfl_shared.wire.protocol import Result

REPORT_SECONDS = 0.25
log = logging.getLogger(__name__)


def run(attempt: Attempt) -> Result:
    if attempt.assignment.rounds is None and "task.context" in needs_of(attempt.work.source.task):
        raise EmberError(
            "the task reads self.context, so upgrade the aggregator, which is too old to fill it"
        )
    while True:
        training = (_PrivateTraining if attempt.recipe.privacy.epsilon else _Training)(attempt)
        try:
            return training.run()
        except NoiseUsedError:
            log.warning("Training again with new noise: this work has already had another result")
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
        dataset = self._training_data()
        secret = self._sealing_secret()
        form = CheckpointFormat(self.assignment, secret, self.attempt.base, self.learner.layout)
        loop, restored = self._resume(form, dataset)
        resuming.forget_trouble(self.folder.path)
        saver = Saver(self.folder, form, self.send, mount_points(self.work.source.data))
        saver.checks_between_steps = self.work.watch is not None  # It waits for each save.
        try:
            if restored is not None:
                saver.durable_step = restored.step
            else:
                self.scores = self._score(loop)
            steps = loop.steps if loop.recipe.epochs else None
            self.send(
                Started(step=loop.steps_done, steps=steps, restored=restored and restored.path)
            )
            if restored is None:  # This pins the samples, whatever the plan.
                saver.save(loop, self.scores, None)
            self._run_steps(loop, saver)
            return self._save_update(loop, self._result_of(loop))
        finally:
            loop.batches.ahead.wait()
            saver.wait()

    def _sealing_secret(self) -> bytes:
        return bytes.fromhex(self.work.sealing_secret)

    def _score(self, loop: StepLoop) -> Scored:
        attempt, learner = self.attempt, self.learner
        return attempt.score(learner), attempt.check_labels(learner, loop.batches.dataset)

    def _result_of(self, loop: StepLoop) -> Result:
        return Result(
            samples=loop.batches.pins.count,
            steps=loop.steps if loop.recipe.epochs else None,
            skipped_samples=loop.batches.skipped,
            loss=loop.mean_loss,
            evaluation=self.scores[0],
            label_check=self.scores[1],
            step_seconds=self.step_seconds,
            concerns=Concerns(
                data=trouble_with(self.dataset, loop.batches.skipped_share),
                outside_parameters=len(loop.outside),
                inexact=self.attempt.inexact,
                lost_local=self.attempt.state.is_lost,
            ),
        )

    def _save_update(self, loop: StepLoop, result: Result) -> Result:
        layout, state = self.learner.layout, self.attempt.state.of_steps()
        if self.assignment.terms:
            result = save_masked(self.attempt, result, Trained(layout, loop.base, loop.update()))
        else:
            pipeline = UpdatePipeline(self.assignment.recipe, layout, loop.base)
            chunks, state = pipeline.encode(loop.update(), state)
            result = result.model_copy(update={"sha256": self.folder.save_update(chunks)})
        assert result.sha256
        # Ahead of the result, so that no update can be sent without it.
        self.attempt.state.stage(result.sha256, state, self.learner)
        return result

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

    def _resume(
        self, form: CheckpointFormat, dataset: Dataset
    ) -> tuple[StepLoop, SpooledCheckpoint | None]:
        """Only a checkpoint that is damaged, or whose samples have been replaced, is deleted."""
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
        self.attempt.cache_front(self.learner, len(dataset) if pins is None else pins.count)
        return self._loop_maker()(
            self.learner,
            self.assignment.recipe,
            self.work.device,
            self.assignment.round,
            self.attempt.whole_model,
            dataset,
            pins,
            min_samples=self.work.min_samples,
        )

    def _loop_maker(self) -> Callable[..., StepLoop]:
        return partial(StepLoop, secret=self.attempt.secret)

    def _training_data(self) -> Dataset:
        dataset = self.dataset = self.attempt.dataset(self.learner.task)
        if not len(dataset):
            raise NoSamplesError(f"there are no samples in {self.work.source.data}")
        return dataset


class _PrivateTraining(_Training):
    """Checkpoints are sealed, so only the update is charged for."""

    def _sealing_secret(self) -> bytes:
        """It follows from the noise, so that new noise cannot go on from steps under the old."""
        begun = bool(self.folder.checkpoints())
        self._spending = Spending.on_training(self.work, len(self.dataset), resuming=begun)
        return self._spending.key

    def _score(self, loop: StepLoop) -> Scored:
        return None, None

    def _loop_maker(self) -> Callable[..., StepLoop]:
        return partial(PrivateLoop, secret=self._spending.key, charge=self._spending.draw.charge)

    def _save_update(self, loop: StepLoop, result: Result) -> Result:
        changed = weights.read_weights(self.learner.model, checkpointed(self.learner.layout))
        spent = self._spending.release(array.tobytes() for array in changed.values())
        if trouble := result.concerns.data:  # It is not noised, so only the owner is told.
            log.warning("%s: %s", self.assignment.recipe.task, trouble.sentence())
        concerns = result.concerns.model_copy(update={"data": None})
        changes = {"skipped_samples": 0, "concerns": concerns, "spent": spent}
        return super()._save_update(loop, result.model_copy(update=changes))


def _pass_over(checkpoint: SpooledCheckpoint, error: Exception) -> None:
    log.warning("Cannot go on from checkpoint %s: %s", checkpoint.path, detail_of(error))


def _drop(checkpoint: SpooledCheckpoint, error: Exception) -> None:
    log.warning("Dropping checkpoint %s: %s", checkpoint.path, detail_of(error))
    checkpoint.path.unlink(missing_ok=True)
