"""What one step does with its samples. The loop around it seeds, counts and saves."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from numbers import Real
from typing import Any

import torch
from torch import nn

from emberfl_agent.task import Task
from emberfl_agent.trainer import hooks, unsupported
from emberfl_agent.trainer.failures import WorkError
from emberfl_agent.trainer.optimizing import OwnOptimizers, Resumable, optimizer_for
from emberfl_shared.errors import EmberError
from emberfl_shared.wire.protocol import Recipe

Collate = Callable[[list[Any]], Any]


class Step(ABC):
    """Beside the model and the task, only `optimizer` may carry anything to the next step."""

    optimizer: Resumable

    def __init__(self, task: Task, model: nn.Module, batch_of: Collate) -> None:
        self.task, self.model, self.batch_of = task, model, batch_of

    @abstractmethod
    def take(self, samples: list[Any], number: int) -> float:
        """Returns the mean loss. The first step has the number 1."""


class LossStep(Step):
    """Descends the task's `loss`, with the job's accumulation and clipping."""

    def __init__(
        self, task: Task, model: nn.Module, batch_of: Collate, recipe: Recipe, steps: int
    ) -> None:
        super().__init__(task, model, batch_of)
        self.recipe = recipe
        self.optimizer = self.descent = optimizer_for(task, model, recipe, steps)
        self.parameters = [*model.parameters(), *self.optimizer.outside()]
        # torch's own would walk through every module at every step, to do what `take` does.
        self._model_clears = type(model).zero_grad is not nn.Module.zero_grad

    def take(self, samples: list[Any], number: int) -> float:
        self.descent.zero_grad()
        if self._model_clears:
            self.model.zero_grad()
        for parameter in self.parameters:  # Zeros would not be as a resumed loop finds them.
            parameter.grad = None
        loss = self.find_gradients(samples, number)
        if self.recipe.max_grad_norm is not None:
            clip(self.parameters, self.recipe.max_grad_norm)
        self.descent.step()
        return loss

    def find_gradients(self, samples: list[Any], number: int) -> float:
        """Leaves those of the samples' mean loss in the parameters, and returns that loss."""
        count = len(samples)
        if count <= self.recipe.batch_size:
            return self._add_gradients(samples, 1, number)
        # Evenly, as BatchNorm could not take a single sample that is left over.
        parts = math.ceil(count / self.recipe.batch_size)
        batches = (samples[count * n // parts : count * (n + 1) // parts] for n in range(parts))
        return sum(self._add_gradients(batch, len(batch) / count, number) for batch in batches)

    def _add_gradients(self, samples: list[Any], share: float, number: int) -> float:
        loss = checked_loss(self.task.loss(self.model, self.batch_of(samples)))
        value = finite(loss.item(), number)
        try:
            (loss if share == 1 else loss * share).backward()  # type: ignore[no-untyped-call]
        except RuntimeError as error:
            unsupported.explain_backward(error)
            raise
        return value * share


class OwnStep(Step):
    """The task's `train_step`."""

    def __init__(
        self, task: Task, model: nn.Module, batch_of: Collate, recipe: Recipe, steps: int
    ) -> None:
        super().__init__(task, model, batch_of)
        unsupported.check_recipe_for_train_step(recipe)
        self.optimizer = self._optimizers = OwnOptimizers(task, model, steps)

    def take(self, samples: list[Any], number: int) -> float:
        loss: Any = self.task.train_step(self.model, self.batch_of(samples), self._optimizers.given)
        if isinstance(loss, torch.Tensor) and loss.numel() == 1:
            loss = loss.item()
        if not isinstance(loss, Real):
            raise EmberError(
                f"train_step() must return the batch's loss as one number, not a "
                f"{type(loss).__name__}. Of several losses, return their sum"
            )
        self._optimizers.end_step()
        return finite(float(loss), number)


def step_for(task: Task, model: nn.Module, batch_of: Collate, recipe: Recipe, steps: int) -> Step:
    kind = OwnStep if hooks.uses(type(task), "train_step") else LossStep
    return kind(task, model, batch_of, recipe, steps)


def checked_loss(loss: object) -> torch.Tensor:
    if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
        raise EmberError(
            "loss() must return a tensor holding one number, the batch's mean. Other figures "
            f"come from metrics(), and backward passes go in {unsupported.TRAIN_STEP}"
        )
    return loss


def finite(loss: float, number: int) -> float:
    if not math.isfinite(loss):
        raise WorkError("diverged", f"the loss is {loss} at step {number}")
    return loss


def clip(parameters: list[torch.Tensor], most: float) -> None:
    """As torch's `clip_grad_norm_`, which fails on sparse gradients."""
    gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
    if gradients:
        values = (each.coalesce().values() if each.is_sparse else each for each in gradients)
        norm = torch.linalg.vector_norm(torch.stack([torch.linalg.vector_norm(v) for v in values]))
        factor = (most / (norm + 1e-6)).clamp(max=1.0)
        for gradient in gradients:
            gradient.mul_(factor)
