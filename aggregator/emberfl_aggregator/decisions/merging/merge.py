"""A round's updates are screened, brought up to date, averaged and stepped, in that order.

Each update is read once, a tensor at a time, so memory is that of a few models.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import BinaryIO

import numpy as np

from emberfl_aggregator.decisions.masking import SpoiledSumError
from emberfl_aggregator.decisions.merging import guard, robust, screening, server_step
from emberfl_aggregator.decisions.merging.averaging import Update, average
from emberfl_aggregator.decisions.merging.summary import Summariser, Summary, change
from emberfl_shared.errors import EmberError
from emberfl_shared.job_spec import JobSpec
from emberfl_shared.tensors import Array, Tensors, is_float
from emberfl_shared.wire.layout import Layout, having, trained

Scratch = Callable[[], AbstractContextManager[BinaryIO]]


@dataclass(frozen=True)
class Contribution:
    samples: int
    staleness: int  # rounds since the one that it was made for
    summary: Summary
    base: Callable[[], Tensors]  # the model that it was made from
    tensors: Callable[[], Update]
    devices: int = 1  # that a site's update is the mean of


@dataclass(frozen=True)
class MergeState:
    """What one round's merge leaves for the next."""

    optimizer: Tensors = field(default_factory=dict)
    typical_norm: float | None = None


@dataclass(frozen=True)
class Merged:
    model: Tensors
    state: MergeState
    left_out: dict[int, str]  # why, by position among the contributions


def merge(
    spec: JobSpec,
    layout: Layout,
    current: Tensors,
    contributions: Sequence[Contribution],
    state: MergeState,
    scratch: Scratch,
) -> Merged:
    left_out = absurd(layout, current, contributions, state) if spec.guard else {}
    kept = [update for n, update in enumerate(contributions) if n not in left_out]
    if not kept:
        return Merged(current, state, left_out)
    weighted = [(_weight(spec, update), _adjusted(layout, current, update)) for update in kept]
    mean = _combined(spec, current, weighted, scratch)
    model, optimizer = server_step.step(spec, current, mean, trained(layout), state.optimizer)
    typical = guard.typical_norm([update.summary.norm for update in kept], None)
    return Merged(model, MergeState(optimizer, typical), left_out)


def merge_sum(
    spec: JobSpec, layout: Layout, current: Tensors, mean: Tensors, state: MergeState
) -> Merged:
    """Under masks only the mean is known, so it is judged in place of the updates."""
    summariser = Summariser(layout, current)
    if fault := screening.fault_in_tensors(summariser.watch(mean.items()), current):
        raise SpoiledSumError(f"its sum is absurd, as {fault}")
    norm = summariser.summary().norm
    if norm > guard.sum_limit(state.typical_norm, 0):  # Most rounds need not measure the model.
        size = _size(current, trained(layout))
        if norm > guard.sum_limit(state.typical_norm, size):
            raise SpoiledSumError(
                f"its sum is absurd, as it would change the model by {norm / max(size, 1):.2g} "
                "times its own size; look for a device with broken data, or lower learning_rate"
            )
    model, optimizer = server_step.step(spec, current, mean, trained(layout), state.optimizer)
    return Merged(model, MergeState(optimizer, norm), {})


def absurd(
    layout: Layout, current: Tensors, contributions: Sequence[Contribution], state: MergeState
) -> dict[int, str]:
    norms = [update.summary.norm for update in contributions]
    buffer_norms = [update.summary.buffer_norm for update in contributions]
    buffers = having(layout, lambda role: role.averaged and not role.trained)
    checks = (
        ("buffers", buffers, buffer_norms, None, guard.buffer_limit),
        ("parameters", trained(layout), norms, state.typical_norm, guard.parameter_limit),
    )
    found: dict[int, str] = {}
    for what, names, sizes, previous, limit_for in checks:
        typical = guard.typical_norm(sizes, previous)
        if max(sizes) > limit_for(typical, 0):  # Most rounds need not measure the model.
            limit = limit_for(typical, _size(current, names))
            found |= {
                n: f"{guard.LEFT_OUT} its {what} changed {size / typical:.2g} times as much as is "
                "usual, and by far more than their own size"
                for n, size in enumerate(sizes)
                if size > limit
            }
    return found


def _size(model: Tensors, names: Iterable[str]) -> float:
    floats = (model[name] for name in names if is_float(model[name]))
    return math.hypot(*(np.linalg.norm(change(t, np.zeros((), t.dtype))) for t in floats))


def _weight(spec: JobSpec, update: Contribution) -> float:
    """Lateness lowers an update's share and not the step, or a round of late ones would crawl."""
    devices = update.devices if spec.averaging == "mean" else 1  # A liar could claim any number.
    share = update.samples if spec.weighting == "samples" else devices
    return share / math.sqrt(1 + update.staleness)


def _adjusted(
    layout: Layout, current: Tensors, update: Contribution
) -> Iterator[tuple[str, Array]]:
    """The update as if it had been made from the current model."""
    base = update.base()
    for name, tensor in update.tensors():
        if update.staleness and is_float(tensor) and layout[name].traits.trained:
            moved = current[name].astype(np.float64) + change(tensor, base[name], np.float64)
            tensor = np.asarray(moved).astype(tensor.dtype)
        yield name, tensor


def _combined(
    spec: JobSpec, current: Tensors, weighted: Sequence[tuple[float, Update]], scratch: Scratch
) -> Tensors:
    rule = robust.rule_named(spec.averaging)
    if rule is None:
        return average(weighted)
    floats = sorted(name for name, tensor in current.items() if is_float(tensor))
    wide = any(current[name].itemsize > 4 for name in floats)
    with scratch() as file:
        stack = robust.Stack(file, np.float64 if wide else np.float32)

        def others(weight: float, update: Update) -> Update:
            tensors = dict(update)
            stack.add(weight, (tensors.pop(name) for name in floats))
            return tensors.items()

        model = average((weight, others(weight, update)) for weight, update in weighted)
        values = _run(spec, rule, stack)
    start = 0
    for name in floats:
        piece = values[start : (start := start + current[name].size)]
        model[name] = piece.reshape(current[name].shape).astype(current[name].dtype)
    return model


def _run(spec: JobSpec, rule: robust.Rule, stack: robust.Stack) -> Array:
    try:
        values = np.concatenate([np.asarray(p, stack.dtype).ravel() for p in rule(stack, spec)])
    except OSError:
        raise
    except Exception as error:
        raise EmberError(f"the averaging rule {spec.averaging!r} failed: {error!r}") from error
    if values.size != stack.columns or np.isnan(values).any():
        raise EmberError(
            f"the averaging rule {spec.averaging!r} must give {stack.columns:,} values, none of "
            f"them NaN; it gave {values.size:,}"
        )
    return values
