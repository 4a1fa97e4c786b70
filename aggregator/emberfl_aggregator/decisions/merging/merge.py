"""A round's updates are judged, bounded, brought up to date, averaged and stepped, in that order.

Each update is read once, a tensor at a time, so memory is that of a few models.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import BinaryIO

import numpy as np

from emberfl_aggregator.decisions.merging import guard, robust, server_step, suspicion
from emberfl_aggregator.decisions.merging.averaging import Update, average
from emberfl_aggregator.decisions.merging.summary import Summary, change
from emberfl_shared.errors import EmberError
from emberfl_shared.job_spec import JobSpec
from emberfl_shared.layout import Layout, with_roles
from emberfl_shared.tensors import Array, Tensors, is_float

Scratch = Callable[[], AbstractContextManager[BinaryIO]]


@dataclass(frozen=True)
class Contribution:
    samples: int
    loss: float | None
    staleness: int  # rounds since the one that it was made for
    summary: Summary
    trusted: bool  # The operator has vouched for its device's labels.
    base: Callable[[], Tensors]  # the model that it was made from
    tensors: Callable[[], Update]


@dataclass(frozen=True)
class Memory:
    """What one round's merge leaves for the next."""

    optimizer: Tensors = field(default_factory=dict)
    typical_norm: float | None = None


@dataclass(frozen=True)
class Merged:
    model: Tensors
    memory: Memory
    remarks: dict[int, str]  # for the operator, by position among the contributions
    verdicts: dict[int, str | None]  # of those that were judged: the evidence against each


def merge(
    spec: JobSpec,
    layout: Layout,
    current: Tensors,
    contributions: Sequence[Contribution],
    memory: Memory,
    scratch: Scratch,
) -> Merged:
    verdicts = _judge(spec, contributions) if spec.quarantines else {}
    remarks = {n: f"left out: {why}" for n, why in verdicts.items() if why}
    kept = {n: update for n, update in enumerate(contributions) if n not in remarks}
    if not kept:
        return Merged(current, memory, remarks, verdicts)
    summaries = [update.summary for update in kept.values()]
    parameters, is_pair = with_roles(layout, "parameter"), len(kept) == 2
    sizes, previous = [summary.norm for summary in summaries], memory.typical_norm
    if is_pair and not previous:
        previous = guard.first_vote(sizes, _size(current, parameters))
    typical = guard.typical_norm(sizes, previous)
    typical_buffers = guard.typical_norm([summary.buffer_norm for summary in summaries], None)
    claimed = [_weight(spec, update) for update in kept.values()]
    counts = guard.capped_samples(claimed) if spec.guard else claimed

    weighted, norms = [], []
    for (n, update), count, claim in zip(kept.items(), counts, claimed, strict=True):
        shrink = shrink_buffers = 1.0
        if spec.guard:
            shrink = guard.shrinking(update.summary.norm, typical, guard.NORM_FACTOR)
            buffer_norm = update.summary.buffer_norm
            shrink_buffers = guard.shrinking(buffer_norm, typical_buffers, guard.BUFFER_FACTOR)
        if remark := _remark(min(shrink, shrink_buffers), count, claim):
            remarks[n] = remark
        norms.append(shrink * update.summary.norm)
        # An update loses weight as it is shrunk, so that an absurd one counts for nothing.
        tensors = _adjusted(layout, current, update, shrink, shrink_buffers)
        weighted.append((count * shrink * shrink_buffers, tensors))

    mean = _combined(spec, current, weighted, scratch)
    model, optimizer = server_step.step(spec, current, mean, parameters, memory.optimizer)
    # Neither of two devices may move the standard that the other is held to.
    standard = guard.typical_norm(norms, typical if is_pair else None)
    return Merged(model, Memory(optimizer, standard), remarks, verdicts)


def _size(model: Tensors, names: Iterable[str]) -> float:
    floats = (model[name] for name in names if is_float(model[name]))
    return math.hypot(*(np.linalg.norm(change(t, np.zeros((), t.dtype))) for t in floats))


def _weight(spec: JobSpec, update: Contribution) -> int:
    return update.samples if spec.weighting == "samples" else 1


def _judge(spec: JobSpec, contributions: Sequence[Contribution]) -> dict[int, str | None]:
    found = suspicion.evidence(
        [
            suspicion.Sample(u.summary.direction(), u.loss, _weight(spec, u), u.staleness)
            for u in contributions
        ]
    )
    return {n: why for n, why in enumerate(found or ()) if not contributions[n].trusted}


def _remark(shrink: float, count: int, claim: int) -> str:
    remarks = []
    if shrink < 1:
        remarks.append(
            f"its change was far larger than the others', and was scaled by {shrink:.2g}"
        )
    if count < claim:
        remarks.append(f"its {claim:,} samples counted as {count:,}")
    return "; ".join(remarks)


def _adjusted(
    layout: Layout, current: Tensors, update: Contribution, shrink: float, shrink_buffers: float
) -> Iterator[tuple[str, Array]]:
    """The update as if it had been made from the current model, scaled as FedBuff scales it."""
    base = update.base()
    for name, tensor in update.tensors():
        if layout[name].role == "buffer":
            # A step from the current value towards the device's keeps a variance positive.
            origin, scale, as_it_is = current[name], shrink_buffers, shrink_buffers == 1
        else:
            origin, scale = base[name], shrink / math.sqrt(1 + update.staleness)
            as_it_is = scale == 1
        if is_float(tensor) and not as_it_is:
            moved = current[name].astype(np.float64) + scale * change(tensor, origin, np.float64)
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
