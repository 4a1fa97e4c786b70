"""One device's steps in one round. It knows nothing of sockets, files or threads."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from emberfl_agent.task import Dataset, Task
from emberfl_agent.trainer import state_tree, weights
from emberfl_agent.trainer.failures import WorkError
from emberfl_agent.trainer.loading import load_task, make_task
from emberfl_agent.trainer.optimizing import Proximal, optimizer_for
from emberfl_agent.trainer.placement import CPU, moved
from emberfl_agent.trainer.samples import Batches, Pins
from emberfl_agent.trainer.seeding import seed_everything
from emberfl_shared import codec
from emberfl_shared.errors import EmberError
from emberfl_shared.layout import Layout, changing, with_roles
from emberfl_shared.protocol import Recipe
from emberfl_shared.tensors import Array, Tensors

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

    def __init__(self, task: Task, seed: int, device: torch.device = CPU) -> None:
        seed_everything(seed, "model")
        self.task, self.device = task, device
        self.model = task.model()
        if not isinstance(self.model, nn.Module):
            raise EmberError(f"model() must return a torch.nn.Module, not {type(self.model)}")
        self.layout: Layout = weights.layout_of(self.model)
        if device != CPU and weights.layout_of(self.model.to(device)) != self.layout:
            raise EmberError(f"the model's tensors stop sharing memory when moved to {device}")

    @classmethod
    def of(cls, source: str, recipe: Recipe, device: torch.device = CPU) -> "Learner":
        task_class = load_task(source)
        seed_everything(recipe.seed, "task")
        return cls(make_task(task_class, recipe, str(device)), recipe.seed, device)

    def batch_of(self, samples: list[Any]) -> Any:
        batch = self.task.collate(samples)
        return batch if self.device == CPU else moved(batch, self.device)

    def load(self, tensors: Tensors) -> None:
        weights.load_weights(self.model, self.layout, tensors)

    def capture(self, arrays: dict[str, Array]) -> Any:
        """Copy the model's and the task's state into `arrays`; returns what `restore` needs."""
        for name, array in weights.read_weights(self.model, changing(self.layout)).items():
            arrays[WEIGHTS + name] = array.copy(order="K")
        unlisted = {name: b for name, b in self.model.named_buffers() if name not in self.layout}
        return state_tree.flatten((unlisted, self.task.state_dict()), arrays, OTHER)

    def restore(self, tree: Any, arrays: Tensors) -> None:
        self.load({name: arrays[WEIGHTS + name] for name in changing(self.layout)})
        unlisted, task_state = state_tree.unflatten(tree, arrays, self.device)
        for name, buffer in unlisted.items():
            owner, _, attribute = name.rpartition(".")
            setattr(self.model.get_submodule(owner), attribute, buffer.to(self.device))
        self.task.load_state_dict(task_state)


class StepLoop:
    """Trains `learner` from `base`, the round's model, whose frozen tensors may be among them."""

    def __init__(
        self,
        learner: Learner,
        recipe: Recipe,
        device: str,
        round_number: int,
        base: Tensors,
        dataset: Dataset,
        pins: Pins | None = None,
    ) -> None:
        self.learner, self.recipe = learner, recipe
        self.steps_done = 0
        self._loss_sum = 0.0
        self._key = (recipe.seed, device, round_number)
        self._parameters = list(learner.model.parameters())
        self.base = {name: base[name] for name in changing(learner.layout)}
        self.batches = Batches(learner.task, dataset, recipe, self._key, pins)
        learner.load(base)
        self._proximal = Proximal(learner.model, recipe.proximal_mu)
        seed_everything(*self._key, "optimizer")
        self._optimizer = optimizer_for(learner.task, learner.model, recipe.steps)
        weights.enter_training_mode(learner.model)

    @property
    def finished(self) -> bool:
        return self.steps_done >= self.recipe.steps

    @property
    def mean_loss(self) -> float | None:
        return self._loss_sum / self.steps_done if self.steps_done else None

    def step(self) -> list[Any]:
        """Returns the samples that it used."""
        seed_everything(*self._key, self.steps_done)
        samples = self.batches.at(self.steps_done)
        batch = self.learner.batch_of(samples)
        for parameter in self._parameters:
            parameter.grad = None
        loss = self.learner.task.loss(self.learner.model, batch)
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
            raise EmberError("loss() must return a tensor holding one number, the batch's mean")
        value = loss.item()
        if not math.isfinite(value):
            raise WorkError("diverged", f"the loss is {value} at step {self.steps_done + 1}")
        loss.backward()  # type: ignore[no-untyped-call]
        self._proximal.add_to_gradients()
        self._optimizer.step()
        self._loss_sum += value
        self.steps_done += 1
        return samples

    def snapshot(self) -> Snapshot:
        if not self.steps_done:  # Building the loop again gives this state.
            return Snapshot(0, 0.0, {}, {})
        arrays: dict[str, Array] = {}
        tree = {
            "learner": self.learner.capture(arrays),
            "optimizer": state_tree.flatten(self._optimizer.state_dict(), arrays, OPTIMIZER),
        }
        return Snapshot(self.steps_done, self._loss_sum, tree, arrays)

    def restore(self, snapshot: Snapshot) -> None:
        """For a new loop that was built with the same pins. Discard the loop if this raises."""
        if snapshot.step:
            self.learner.restore(snapshot.tree["learner"], snapshot.arrays)
            device = self.learner.device
            state = state_tree.unflatten(snapshot.tree["optimizer"], snapshot.arrays, device)
            self._optimizer.load_state_dict(state)
        self.steps_done, self._loss_sum = snapshot.step, snapshot.loss_sum

    def update(self) -> Iterator[bytes]:
        layout = self.learner.layout
        trained = weights.read_weights(self.learner.model, changing(layout))
        for name, array in trained.items():
            # A mask may hold -inf from the start.
            if not np.isfinite(array).all() and np.isfinite(self.base[name]).all():
                raise WorkError("diverged", f"{name} holds NaN or infinite values")
        lossy = with_roles(layout, "parameter") if self.recipe.compression == "int8" else {}
        return codec.encode(trained, self.base, quantise=lossy.keys())
