"""`compression = "sparse"`: a change travels as its largest values, and the rest is carried over.

Devices and the aggregator do the same: add what they left out last time, send the largest share
as whole steps of one size, and keep the remainder (error feedback).
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

import ml_dtypes
import numpy as np

from emberfl_shared.codec import sparse
from emberfl_shared.codec.sparse import Change, Way
from emberfl_shared.tensors import Array, Tensors, is_float, packed, raw_bytes
from emberfl_shared.updates.step import TensorStream, Update, UpdateStep
from emberfl_shared.wire.layout import sent, trained

SHARE = 0.05  # of the trained values
FEWEST_VALUES = 256  # Fewer would save less than the headers of one request take.
STEP = 1.3  # times the threshold: about the mean of the values that move by one step
FINEST = 1 / 8  # of the median value that is sent. More precision is not worth its bits.
_SAMPLED_ABOVE, _STRIDE = 1 << 17, 37  # A prime, so that it falls on every row and column.


class Sparse(UpdateStep):
    def on_device(self, update: Update, state: Tensors) -> tuple[Update, Tensors]:
        content, remainder = difference(update.tensors, self._sent(), trained(self.layout), state)
        return replace(update, encoded=content), remainder

    def decode(self, chunks: Iterable[bytes]) -> TensorStream:
        return sparse.decode(chunks, self._sent())

    def _sent(self) -> Tensors:
        return {name: self.base[name] for name in sent(self.layout)}


def difference(
    model: Mapping[str, Array],
    base: Mapping[str, Array],
    parameters: Collection[str],
    remainder: Mapping[str, Array],
) -> tuple[bytes, Tensors]:
    """What takes `base` most of the way to `model` plus `remainder`, and the new remainder.

    Buffers have no say in the step's size. BatchNorm's have steps of their own, and others are
    exact, as is a tensor that holds an infinity.
    """
    old = {name: packed(array).reshape(-1) for name, array in base.items()}
    new = {name: packed(model[name]).reshape(-1) for name in base}
    floats = (name for name in sorted(base) if name in parameters and is_float(old[name]))
    owing = ((name, _owed(new[name], old[name], remainder.get(name))) for name in floats)
    left = {name: owed for name, owed in owing if owed is not None}
    threshold = _threshold(list(left.values()))
    step = np.float32(STEP * threshold)
    changes = {}
    for name, owed in left.items():
        places = np.flatnonzero(np.abs(owed) >= threshold)
        before, steps = old[name][places], _whole(owed[places], step)
        owed[places] -= _minus(sparse.moved(Way.STEPS, before, steps, step), before)
        changes[name] = Change(Way.STEPS, places, steps) if places.size else Change(Way.UNCHANGED)
    for mean in base:
        variance = sparse.variance_beside(mean, base)
        if variance and mean not in parameters and variance not in parameters:
            for name, change, rest in _statistics(mean, variance, new, old, remainder):
                changes[name], left[name] = change, rest
    for name in base.keys() - changes.keys():
        is_same = bytes(raw_bytes(new[name])) == bytes(raw_bytes(old[name]))
        changes[name] = Change(Way.UNCHANGED) if is_same else Change(Way.EXACT, exact=new[name])
    # It is written out each round, and two bytes hold it to a 256th of a step.
    kept = {name: left.pop(name).astype(ml_dtypes.bfloat16) for name in sorted(left)}
    return sparse.encode(changes, step, base), kept


def _minus(values: Array, base: Array) -> Array:
    working = np.float64 if base.itemsize == 8 else np.float32
    change: Array = values.astype(working, copy=False) - base.astype(working, copy=False)
    return change.astype(np.float32, copy=False)


def _owed(values: Array, base: Array, remainder: Array | None) -> Array | None:
    """None if it is not finite."""
    with np.errstate(all="ignore"):
        owed = _minus(values, base)
        if remainder is not None:
            owed += remainder.astype(np.float32)
        return owed if -1e30 < owed.min(initial=0) <= owed.max(initial=0) < 1e30 else None


def _threshold(owed: list[Array]) -> np.float32:
    size = sum(part.size for part in owed)
    for stride in (_STRIDE, 1) if size > _SAMPLED_ABOVE else (1,):
        sample = np.abs(np.concatenate([np.zeros(0, np.float32), *(p[::stride] for p in owed)]))
        if (sample := sample[sample > 0]).size >= FEWEST_VALUES:
            break
    if not sample.size:
        return np.float32(1)
    unsent = max(sample.size - int(max(SHARE * size, FEWEST_VALUES) / stride), 0)
    largest = np.partition(sample, unsent)[unsent:]
    finest = FINEST * float(np.median(largest))
    return np.float32(max(float(largest[0]), finest, float(np.finfo(np.float32).tiny)))


def _whole(change: Array, step: Array | np.float32 | int) -> Array:
    steps: Array = np.rint(change.astype(np.float64) / step)
    return np.clip(steps, -sparse.MOST_STEPS, sparse.MOST_STEPS).astype(np.int64)


def _statistics(
    mean: str, variance: str, new: Tensors, old: Tensors, remainder: Mapping[str, Array]
) -> Iterable[tuple[str, Change, Array]]:
    """Nothing if they are unsound: they then travel as they are, to be refused."""
    both = np.stack([held[name] for name in (variance, mean) for held in (new, old)])
    if not (np.abs(both) < 1e30).all() or np.signbit(both[:2]).any():
        return
    step: Array | np.float32 = np.float32(0)
    for name, way in ((variance, Way.VARIANCE), (mean, Way.MEAN)):
        wanted = new[name]
        if name in remainder:
            # A statistic may shrink a thousandfold in a round, which outdates its remainder.
            most = wanted * sparse.STATISTIC_STEP if way is Way.VARIANCE else step
            wanted = wanted + np.clip(remainder[name].astype(np.float32), -most, most)
        if way is Way.VARIANCE:
            bits = wanted.view(np.int32).astype(np.int64) - old[name].view(np.int32)
            steps = _whole(bits, sparse.VARIANCE_STEP_BITS)
        else:
            steps = _whole(wanted - old[name], step)
        reached, places = sparse.moved(way, old[name], steps, step), np.flatnonzero(steps)
        yield name, Change(way, places, steps[places]), wanted - reached
        if way is Way.VARIANCE:
            step = sparse.step_of_mean(reached)
