"""One device's steps in one round. It knows nothing of sockets, files or threads."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from emberfl_agent.group_norm import without_batch_norm
from emberfl_agent.task import Context, Dataset, Task
from emberfl_agent.trainer import lazy, lost_changes, state_tree, unsupported, weights
from emberfl_agent.trainer.failures import WorkError
from emberfl_agent.trainer.front.caching import FrontCache
from emberfl_agent.trainer.loading import load_task, make_task
from emberfl_agent.trainer.placement import CPU, moved
from emberfl_agent.trainer.samples import Batches, Pins, first_samples
from emberfl_agent.trainer.seeding import Key, seed_everything
from emberfl_agent.trainer.steps import Step, step_for
from emberfl_shared.errors import EmberError
from emberfl_shared.tensors import Array, Tensors
from emberfl_shared.wire.layout import Layout, averaged, checkpointed, having, sent
from emberfl_shared.wire.protocol import Recipe

# What the names of a snapshot's arrays begin with.
WEIGHTS, OPTIMIZER, OTHER = "weights/", "optimizer/", "other/"


@dataclass(frozen=True)
class Snapshot:
    """A copy of all that steps change."""

    step: int
    loss_sum: float
    tree: dict[str, Any]  # JSON that refers to `arrays`
    arrays: Tensors


class Learner:
    """A task and its model, which is the same on every device that has the same seed."""

    def __init__(
        self,
        task: Task,
        seed: int,
        device: torch.device = CPU,
        give_shapes: Callable[[nn.Module], None] | None = None,
        *,
        private: bool = False,
    ) -> None:
        seed_everything(seed, "model")
        self.task, self.device = task, device
        self.model = task.model()
        if not isinstance(self.model, nn.Module):
            raise EmberError(
                f"model() must return a torch.nn.Module, not {type(self.model)}. Several go in one "
                "torch.nn.ModuleDict"
            )
        if private and type(task).model.__module__.startswith("emberfl_agent.tasks."):
            without_batch_norm(self.model)
        if give_shapes is not None and lazy.may_be_lazy(self.model):
            give_shapes(self.model)
        lazy.require_shapes(self.model, "there is no data to run it on")
        self.layout: Layout = weights.layout_of(self.model, task.local_tensors)
        if (
            device != CPU
            and weights.layout_of(self.model.to(device), task.local_tensors) != self.layout
        ):
            raise EmberError(f"the model's tensors stop sharing memory when moved to {device}")
        self.given: Tensors = {}
        self.front: FrontCache | None = None  # Whoever has a spool may set it.
        self._frozen: Tensors = {}

    @classmethod
    def of(
        cls,
        source: str,
        recipe: Recipe,
        device: torch.device = CPU,
        data: Callable[[Task], Dataset] | None = None,
        context: Context = Task.context,
    ) -> "Learner":
        """`data` is called only if the model is lazy, with a task that is then thrown away."""

        def new_task(on: torch.device) -> Task:
            task_class = load_task(source)
            seed_everything(recipe.seed, "task")
            return make_task(task_class, recipe, str(on), context)

        def give_shapes(model: nn.Module) -> None:
            assert data is not None
            task = new_task(CPU)
            copy = task.model().train()
            batch = task.collate(first_samples(data(task), recipe.batch_size))

            def run_copy() -> None:
                task.loss(copy, batch)
                seed_everything(recipe.seed, "shapes")  # The data may have decided some draws.

            lazy.take_shapes(model, copy, run_copy)

        private = recipe.privacy.epsilon is not None
        return cls(
            new_task(device), recipe.seed, device, give_shapes if data else None, private=private
        )

    def batch_of(self, samples: list[Any]) -> Any:
        try:
            batch = self.task.collate(samples)
        except (RuntimeError, TypeError) as error:
            unsupported.explain_collate(error)
            raise
        return batch if self.device == CPU else moved(batch, self.device)

    def load(self, tensors: Tensors) -> None:
        weights.load_weights(self.model, self.layout, tensors)

    def begin(self, given: Tensors) -> None:
        """Load the round's model. Hooks that run after this cannot change it unnoticed."""
        self.load(given)
        self.given = given
        frozen = having(self.layout, lambda role: not role.checkpointed)
        self._frozen = {name: given[name] for name in frozen if name in given}

    def require_unchanged(self, expected: Tensors, hooks: str) -> None:
        state = lost_changes.checked_state(self.model, self.layout)
        lost_changes.require_same(state, expected, lost_changes.BEFORE_STEPS.format(hooks=hooks))

    def frozen_check(self) -> Callable[[], None]:
        """The slow part of the check is returned, and may run in another thread."""
        state = lost_changes.checked_state(self.model, self.layout)
        return partial(lost_changes.require_same, state, self._frozen, lost_changes.FROZEN)

    def capture(self, arrays: dict[str, Array]) -> Any:
        """Copy the model's and the task's state into `arrays`; returns what `restore` needs."""
        for name, array in weights.read_weights(self.model, checkpointed(self.layout)).items():
            arrays[WEIGHTS + name] = array.copy(order="K")
        unlisted = {name: b for name, b in self.model.named_buffers() if name not in self.layout}
        return state_tree.flatten((unlisted, self.task.state_dict()), arrays, OTHER)

    def restore(self, tree: Any, arrays: Tensors) -> None:
        self.load({name: arrays[WEIGHTS + name] for name in checkpointed(self.layout)})
        unlisted, task_state = state_tree.unflatten(tree, arrays, self.device)
        for name, buffer in unlisted.items():
            owner, _, attribute = name.rpartition(".")
            setattr(self.model.get_submodule(owner), attribute, buffer.to(self.device))
        self.task.load_state_dict(task_state)


class StepLoop:
    """Trains `learner` from `base`, the round's model, whose frozen tensors may be among them.

    Draws come from `secret`, or without one from the job's seed. A subclass may bring its own
    batches, with `_new_batches`, and its own step, with `_new_step`.
    """

    def __init__(
        self,
        learner: Learner,
        recipe: Recipe,
        device: str,
        round_number: int,
        base: Tensors,
        dataset: Dataset,
        pins: Pins | None = None,
        *,
        secret: bytes | None = None,
        min_samples: int = 0,
    ) -> None:
        self.learner, self.recipe = learner, recipe
        self.steps_done = 0
        self._loss_sum = 0.0
        self._key: Key = (recipe.seed, device, round_number) if secret is None else (secret,)
        self.base = {name: base[name] for name in averaged(learner.layout)}
        if learner.given is not base:
            learner.begin(base)
        self.batches = self._new_batches(dataset, pins, min_samples)
        self.steps = self.batches.steps
        learner.require_unchanged(base, "dataset() or sample_ids()")
        if pins is None:
            self.batches.require_enough(self.batches.planned(self.steps))
        if secret is not None:  # The same noise on other samples would cancel in a difference.
            self._key = (secret, self.batches.pins.digest())
        seed_everything(*self._key, "optimizer")
        self._step = self._new_step()
        self._optimizer = self._step.optimizer
        self.outside = self._optimizer.outside()
        weights.enter_training_mode(learner.model)

    def _new_batches(self, dataset: Dataset, pins: Pins | None, min_samples: int) -> Batches:
        return Batches(self.learner.task, dataset, self.recipe, self._key, pins, min_samples)

    def _new_step(self) -> Step:
        learner = self.learner
        return step_for(learner.task, learner.model, learner.batch_of, self.recipe, self.steps)

    @property
    def finished(self) -> bool:
        return self.steps_done >= self.steps

    @property
    def mean_loss(self) -> float | None:
        return self._loss_sum / self.steps_done if self.steps_done else None

    def step(self) -> list[Any]:
        """Returns the samples that it used."""
        seed_everything(*self._key, self.steps_done)
        samples = self.batches.at(self.steps_done)
        if self.steps_done + 1 < self.steps:
            self.batches.ahead.expect(partial(self.batches.first_choice, self.steps_done + 1))
        self._loss_sum += self._step.take(samples, self.steps_done + 1)
        self.steps_done += 1
        if self.finished:
            self.learner.frozen_check()()
        return samples

    def snapshot(self) -> Snapshot:
        if not self.steps_done:  # Building the loop again gives this state.
            return Snapshot(0, 0.0, {}, {})
        arrays: dict[str, Array] = {}
        tree = {
            "learner": self.learner.capture(arrays),
            "optimizer": state_tree.flatten(self._optimizer.state_dict(), arrays, OPTIMIZER),
            "outside": state_tree.flatten(self.outside, arrays, OTHER),
            "used": list(self.batches.used),
        }
        return Snapshot(self.steps_done, self._loss_sum, tree, arrays)

    def restore(self, snapshot: Snapshot) -> None:
        """For a new loop that was built with the same pins. Discard the loop if this raises."""
        if snapshot.step:
            self.learner.restore(snapshot.tree["learner"], snapshot.arrays)
            device = self.learner.device
            state = state_tree.unflatten(snapshot.tree["optimizer"], snapshot.arrays, device)
            self._optimizer.load_state_dict(state)
            # Older checkpoints lack these two.
            outside = state_tree.unflatten(snapshot.tree.get("outside"), snapshot.arrays, device)
            for parameter, saved in zip(self.outside, outside or (), strict=outside is not None):
                parameter.detach().copy_(saved)
            self.batches.used = set(snapshot.tree.get("used", self.batches.planned(snapshot.step)))
        self.steps_done, self._loss_sum = snapshot.step, snapshot.loss_sum

    def update(self) -> Tensors:
        """Views of the tensors that are sent."""
        self.batches.require_enough(self.batches.used)
        trained = weights.read_weights(self.learner.model, sent(self.learner.layout))
        for name, array in trained.items():
            # A mask may hold -inf from the start.
            if not np.isfinite(array).all() and np.isfinite(self.base[name]).all():
                raise WorkError("diverged", f"{name} holds NaN or infinite values")
        return trained
