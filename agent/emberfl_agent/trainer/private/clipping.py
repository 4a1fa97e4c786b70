"""Sums samples' gradients, each scaled down to a norm of at most the job's clipping norm.

A sample's gradient is that of the loss of a batch which holds that sample alone.
"""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from emberfl_agent.trainer.failures import kind_of
from emberfl_agent.trainer.private import one_pass

Loss = Callable[[Any], Tensor]


def total_for(parameter: Tensor, start: Tensor) -> Tensor:
    """To sum its gradients in. Halves would round away more than a sample adds."""
    dtype = torch.promote_types(parameter.dtype, torch.float32)
    return start.view(parameter.shape).to(parameter.device, dtype)


def add_in_one_pass(
    totals: Sequence[Tensor],
    loss: Loss,
    batches: Sequence[Any],
    parameters: Sequence[Tensor],
    most: float,
) -> bool:
    """False if that cannot be done, and then nothing was added."""
    if len(batches) == 1:  # Its views of the parameters could be written through.
        return False
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "There is a performance drop")
            gradients = one_pass.gradients_of(loss, batches, parameters)
    except Exception as error:  # If it is the task's own fault, it comes again one by one.
        if kind_of(error) in ("out_of_memory", "nondeterministic"):
            raise
        return False
    if not gradients:
        return False
    norms = torch.stack([each.squared_norms() for each in gradients.values()]).sum(0).sqrt()
    if not norms.isfinite().all():  # NaN times a weight of 0 would still spoil the sum.
        return False
    weights = (most / norms).clamp(max=1)
    for position, each in gradients.items():
        each.add_weighted(totals[position], weights.to(totals[position].dtype))
    return True


def add_one_by_one(
    totals: Sequence[Tensor],
    loss: Loss,
    batches: Sequence[Any],
    parameters: Sequence[Tensor],
    most: float,
) -> int:
    """For any model. Returns how many samples added nothing, for lack of a finite gradient."""
    left_out = 0
    for batch in batches:
        if not (value := loss(batch)).requires_grad:  # such as a 0 for a sample without a label
            continue
        found = torch.autograd.grad(value, parameters, allow_unused=True)
        used = [
            (t, g.to_dense().to(t.dtype))
            for t, g in zip(totals, found, strict=True)
            if g is not None
        ]
        norm = sum(float(torch.linalg.vector_norm(gradient)) ** 2 for _, gradient in used) ** 0.5
        if not norm < float("inf"):
            left_out += 1
            continue
        for total, gradient in used:
            total.add_(gradient, alpha=most / max(norm, most))
    return left_out
