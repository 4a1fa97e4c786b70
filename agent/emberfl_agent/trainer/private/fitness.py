"""Refuses a task in which one sample could count for more than its own clipped gradient."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from emberfl_agent.group_norm import BatchNorm
from emberfl_agent.task import Task
from emberfl_agent.trainer import hooks, weights
from emberfl_agent.trainer.failures import WorkError, kind_of
from emberfl_agent.trainer.seeding import seed_everything

PROBED_SAMPLES = 16
_REFUSED_HOOKS = {
    "train_step": "takes its own gradients, which cannot be clipped; use loss() alone",
    "sample_weights": "draws some samples more often than the budget allows; weigh the losses",
}


def require_fit(task: Task, model: nn.Module) -> None:
    """As far as can be told without data."""
    for hook, why in _REFUSED_HOOKS.items():
        if hooks.uses(type(task), hook):
            raise unfit(f"{hook}() {why}")
    if task.state_dict():
        raise unfit("state_dict() could carry one sample over to others; use a scheduler")
    frozen = set(weights.frozen_modules(model))
    for name, module in model.named_modules():
        is_fixed = module in frozen and getattr(module, "running_mean", None) is not None
        if isinstance(module, BatchNorm) and not is_fixed:
            raise WorkError(
                "private_batch_norm",
                f"{name} is a BatchNorm, which mixes samples, so epsilon cannot protect them. "
                "Freeze it, or pass the model through emberfl_agent.group_norm.without_batch_norm",
            )
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None:
            raise unfit(f"{name} rescales the rows that samples use; leave out its max_norm")
    if any(parameter.is_complex() for parameter in model.parameters()):
        raise unfit("noise is made for real parameters; keep complex ones as pairs of those")


def unfit(why: str) -> WorkError:
    return WorkError("private_task", f"epsilon cannot protect this task's samples: {why}")


def require_own_losses(
    model: nn.Module, loss_of: Callable[[list[Any]], torch.Tensor], samples: Sequence[Any]
) -> None:
    """Each sample is only ever shown alone, which would quietly change a loss that mixes them."""

    def value(*some: Any, seed: int = 0) -> float:
        seed_everything("probe", seed)
        return loss_of(list(some)).item()

    def together_and_apart() -> tuple[float, list[float]]:
        return value(*samples), [value(sample) for sample in samples]

    on_gpu = any(parameter.is_cuda for parameter in model.parameters())
    tolerance = 3e-2 if on_gpu or any(p.element_size() < 4 for p in model.parameters()) else 1e-3
    first = value(samples[0])
    together, apart = together_and_apart()
    if any(_differ(first, again, 1e-4 * on_gpu) for again in (apart[0], value(samples[0]))):
        raise unfit("a sample's loss depends on the samples before it; keep no state between them")
    learns_nothing = not any(abs(each) > 1e-6 for each in apart) and abs(together) > 1e-4
    try:
        model.eval()  # Dropout would differ between a batch and its samples.
        together, apart = together_and_apart()
        mixes = together == value(*samples, seed=1) and _differ(
            together, sum(apart) / len(apart), tolerance
        )
    except Exception as error:  # Some models give a loss only while they train.
        if kind_of(error) != "task_error":
            raise
        mixes = False
    finally:
        weights.enter_training_mode(model)
    if mixes or learns_nothing:
        raise WorkError(
            "private_loss",
            "under epsilon, loss() must be the mean of each sample's own loss. Pairs of samples, a "
            "sum, and dividing by a batch's tokens or class weights are not. For the last three, "
            'use reduction="none", make one number for each sample, and return their mean',
        )


def _differ(one: float, other: float, tolerance: float) -> bool:
    is_close = math.isclose(one, other, rel_tol=tolerance, abs_tol=tolerance / 100)
    return math.isfinite(one + other) and not is_close
