"""One try at an assignment, with what every kind of round may need: model, data and scores."""

import weakref
from collections.abc import Callable

import torch

from emberfl_agent.storage.front_store import FrontStore
from emberfl_agent.storage.spool import Spool
from emberfl_agent.task import Dataset, Task
from emberfl_agent.trainer import hooks, unpacking, weights
from emberfl_agent.trainer.control import Control
from emberfl_agent.trainer.failures import WorkError, reading_data
from emberfl_agent.trainer.front.caching import FrontCache
from emberfl_agent.trainer.lasting_state import LastingState
from emberfl_agent.trainer.loading import context_of, digest_of
from emberfl_agent.trainer.loop import Learner
from emberfl_agent.trainer.models import read_models
from emberfl_agent.trainer.private import fitness
from emberfl_agent.trainer.scoring.evaluation import check_labels, evaluate
from emberfl_agent.trainer.seeding import Key, secret_for, seed_for_data
from emberfl_agent.trainer.unsupported import checked_dataset
from emberfl_agent.trainer_messages import Report, Work
from emberfl_shared.wire.confusion import Confusion
from emberfl_shared.wire.layout import averaged, checkpointed, having, kept, layout_sha256, local
from emberfl_shared.wire.protocol import Evaluation


class Attempt:
    """Task and model are built anew each time, so that no earlier work can leave a trace."""

    def __init__(
        self,
        work: Work,
        control: Control,
        send: Callable[[Report], None],
        device: torch.device,
        *,
        inexact: bool,
    ) -> None:
        self.work, self.control, self.send, self.device = work, control, send, device
        self.assignment, self.recipe = work.assignment, work.assignment.recipe
        self.inexact = inexact
        spool = Spool(work.spool)
        self.folder = spool.work(self.assignment.id)
        hashes = (self.assignment.model, self.assignment.frozen, self.assignment.local_start)
        self.base, self.frozen, local_start = read_models(spool, work.packed, hashes)
        self.state = LastingState(work, local_start)
        self.whole_model = {**self.base, **self.frozen, **self.state.local}
        self.secret = secret_for(self.assignment, bytes.fromhex(work.sealing_secret))

    def new_learner(self, shapes_from: Callable[[Task], Dataset]) -> Learner:
        """With the weights that the seed gives. Only a lazy model calls `shapes_from`."""

        def data(task: Task) -> Dataset:
            self.require_data_folder()
            return shapes_from(task)

        context = context_of(self.assignment, self.work.device)
        learner = Learner.of(self.work.source.task, self.recipe, self.device, data, context)
        task = learner.task
        if self.assignment.task_version not in (None, str(task.version)):
            raise WorkError(
                "task_version",
                f"the job needs version {self.assignment.task_version} of {task.name}, "
                f"and this device has version {task.version}",
            )
        if self.recipe.privacy.epsilon:
            fitness.require_fit(task, learner.model)
        return learner

    def loaded_learner(self, shapes_from: Callable[[Task], Dataset]) -> Learner:
        """With the round's model."""
        learner = self.new_learner(shapes_from)
        weights.require_fit(averaged(learner.layout), self.base, "changing")
        weights.require_fit(kept(learner.layout), self.frozen, "frozen")
        weights.require_fit(local(learner.layout), self.state.local, "local")
        self.require_same_layout(learner)
        learner.begin(self.whole_model)
        unpacking.stand_in(self.work, learner)
        if self.work.front_megabytes and hooks.has_fixed_inputs(learner.task):
            store = FrontStore(self.work.spool, self.assignment.job, self.work.front_megabytes)
            made_by = (self.assignment.frozen, digest_of(self.work.source.task), self.recipe.params)
            learner.front = FrontCache(learner.model, store, made_by)
            weakref.finalize(learner, learner.front.close)
            if store.path.exists():  # Scoring alone would not repay filling it.
                learner.front.serve(1)
        return learner

    def cache_front(self, learner: Learner, samples: int) -> None:
        """Samples take longer one by one, so only if the job is to use each of them twice."""
        recipe = self.recipe
        in_a_round = recipe.steps_for(samples) * recipe.batch_size * recipe.accumulate
        pays = self.work.watch or in_a_round * (self.assignment.rounds or 1) >= 2 * samples
        if learner.front:
            learner.front.serve(samples if pays else 0)

    def require_same_layout(self, learner: Learner) -> None:
        if self.assignment.layout_sha256 not in (None, layout_sha256(learner.layout)):
            ties = [name for name, spec in learner.layout.items() if spec.tied_to]
            buffers = having(learner.layout, lambda role: role.averaged and not role.trained)
            raise WorkError(
                "model_mismatch",
                "the job's model ties other tensors, or has other ones as buffers; here the tied "
                f"ones are {ties} and the buffers {list(buffers)}",
            )

    def require_data_folder(self) -> None:
        if not self.work.source.data.exists():
            raise WorkError("missing_data", f"{self.work.source.data} does not exist")

    def dataset(self, task: Task) -> Dataset:
        seed_for_data(self.recipe.seed, self.work.device)
        with reading_data():
            return checked_dataset(task.dataset(self.work.source.data))

    def validation_dataset(self, task: Task) -> Dataset | None:
        seed_for_data(self.recipe.seed, self.work.device)
        with reading_data():
            held_out = task.validation_dataset(self.work.source.data)
            return None if held_out is None else checked_dataset(held_out, "validation_dataset")

    def score(self, learner: Learner) -> Evaluation | None:
        dataset = self.samples_to_score(learner)
        return None if dataset is None else self.score_on(learner, dataset)

    def samples_to_score(self, learner: Learner) -> Dataset | None:
        at_most = self.assignment.evaluation_samples
        # Only `noised_accuracy` may report under epsilon.
        if at_most == 0 or self.state.is_untrained or self.recipe.privacy.epsilon:
            return None
        views = weights.read_weights(learner.model, checkpointed(learner.layout))
        before = {name: array.copy() for name, array in views.items()}
        dataset = self.validation_dataset(learner.task)
        learner.require_unchanged(before, "validation_dataset()")
        return dataset

    def score_on(self, learner: Learner, dataset: Dataset) -> Evaluation | None:
        at_most = self.assignment.evaluation_samples
        draws = (self.secret, "evaluation", len(dataset), str(at_most)) if self.secret else None
        stop = self.control.raise_if_stopped
        return evaluate(learner, dataset, self.recipe, at_most, stop, draws=draws)

    def check_labels(self, learner: Learner, dataset: Dataset) -> Confusion | None:
        at_most, floor = self.assignment.label_check_samples, self.work.min_samples
        # Local tensors learn the device's own labels, right or wrong, so a check proves nothing.
        if min(at_most, len(dataset)) < floor or self.state.local or self.recipe.privacy.epsilon:
            return None
        key: Key = (self.recipe.seed, self.work.device, self.assignment.round, "labels")
        if self.secret is not None:
            key = (self.secret, "labels", len(dataset), at_most)
        stop = self.control.raise_if_stopped
        cells = check_labels(learner, dataset, self.recipe, at_most, key, stop)
        # Some of the files may have been deleted.
        return cells if cells and sum(count for *_, count in cells) >= floor else None
