"""`compression = "sparse"`: only the bulk of a change travels, and the rest is carried over.

Devices and the aggregator do the same. They add what they left out last time, send each layer's
strongest products and then the largest single values, and keep the remainder (error feedback).
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

import numpy as np

from emberfl_shared.codec import sparse
from emberfl_shared.codec.sparse import Change, Way
from emberfl_shared.tensors import Array, Tensors, is_float, layout_bytes, packed, raw_bytes
from emberfl_shared.updates import low_rank
from emberfl_shared.updates.step import TensorStream, Update, UpdateStep
from emberfl_shared.wire.layout import Layout, kept, sent, trained

BITS = 0.53  # for each trained value, which is a 60th of a float32
FEWEST_BITS = 2048  # in all. Fewer would save less than the headers of one request take.
FOR_SINGLES = 0.18  # the least share of a layer's bits that goes to single values
SINGLE_BITS = 9  # that one of them takes, with its place
STEP = 1.6  # times the threshold. Nearer 2 is noisier, and nearer 1 lags further behind.
# A thin tensor beside a frozen network, as in LoRA or a new head, has no values to spare.
ADAPTER_SIDE, ADAPTER_SHARE = 64, 0.5  # its short side at most; the share of it that is sent
FINEST = 1 / 8  # of the median value that is sent. More precision is not worth its bits.
_ABSURD = 1e20
_SAMPLED_ABOVE, _STRIDE = 1 << 17, 37  # A prime, so that it falls on every row and column.


class Sparse(UpdateStep):
    def on_device(self, update: Update, state: Tensors) -> tuple[Update, Tensors]:
        parameters, thin = trained(self.layout), adapters(self.layout)
        content, remainder = difference(update.tensors, self._sent(), parameters, state, thin)
        return replace(update, encoded=content), remainder

    def decode(self, chunks: Iterable[bytes]) -> TensorStream:
        return sparse.decode(chunks, self._sent())

    def _sent(self) -> Tensors:
        return {name: self.base[name] for name in sent(self.layout)}


def adapters(layout: Layout) -> set[str]:
    parameters = trained(layout)
    if layout_bytes(kept(layout)) <= layout_bytes(parameters):
        return set()
    sides = {name: sparse.matrix_shape(spec.shape) for name, spec in parameters.items()}
    return {name for name, shape in sides.items() if min(shape) <= ADAPTER_SIDE}


def difference(
    model: Mapping[str, Array],
    base: Mapping[str, Array],
    parameters: Collection[str],
    remainder: Mapping[str, Array],
    thin: Collection[str] = (),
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
    changes, step = _take_most(left, base, thin)
    for name, change in changes.items():
        if old[name].itemsize < 4:  # Such a type drops part of what it is sent.
            reached = sparse.moved(old[name], change, step)
            left[name] += _minus(reached, reached.astype(old[name].dtype))
    for mean in base:
        variance = sparse.variance_beside(mean, base)
        if variance and mean not in parameters and variance not in parameters:
            for name, change, rest in _statistics(mean, variance, new, old, remainder):
                changes[name], left[name] = change, rest
    for name in base.keys() - changes.keys():
        is_same = bytes(raw_bytes(new[name])) == bytes(raw_bytes(old[name]))
        changes[name] = Change(Way.UNCHANGED) if is_same else Change(Way.EXACT, exact=new[name])
    halved = {name: _halved(left.pop(name)) for name in sorted(left)}
    return sparse.encode(changes, step, base), halved


def _halved(remainder: Array) -> Array:
    """It is written out each round, and its high two bytes hold it to a 256th."""
    bits = remainder.view(np.uint32)
    bits += 1 << 15
    bits >>= 16
    return bits.astype(np.uint16)


def restored(remainder: Array) -> Array:
    """Its values, flattened."""
    values: Array = np.left_shift(remainder, 16, dtype=np.uint32).view(np.float32)
    return values


def _minus(values: Array, base: Array) -> Array:
    working = np.float64 if base.itemsize == 8 else np.float32
    change: Array = values.astype(working, copy=False) - base.astype(working, copy=False)
    return change.astype(np.float32, copy=False)


def _owed(values: Array, base: Array, remainder: Array | None) -> Array | None:
    """None if it is not finite."""
    with np.errstate(all="ignore"):
        owed = _minus(values, base)
        if remainder is not None:
            owed += restored(remainder)
        return owed if -_ABSURD < owed.min(initial=0) <= owed.max(initial=0) < _ABSURD else None


def _take_most(
    owed: Tensors, base: Mapping[str, Array], thin: Collection[str]
) -> tuple[dict[str, Change], np.float32]:
    """Products first, and then the largest single values. `owed` is left with the rest."""
    bits = max(BITS, FEWEST_BITS / max(sum(part.size for part in owed.values()), 1))
    factors, singles = {}, 0.0
    for name, part in owed.items():
        if name in thin:
            singles += ADAPTER_SHARE * part.size
            continue
        rows, columns = sparse.matrix_shape(base[name].shape)
        room, each = bits * part.size, low_rank.BITS * max(rows + columns, 1)
        rank = min(int((1 - FOR_SINGLES) * room / each), rows - 1, columns - 1, sparse.MOST_RANK)
        if rank > 0 and (found := low_rank.factors_of(part.reshape(rows, columns), rank)):
            factors[name] = found
            part -= found.product()
        # A layer so large has values to spare, so it does not use up its room.
        spent = (1 - FOR_SINGLES) * room if rank == sparse.MOST_RANK else max(rank, 0) * each
        singles += (room - spent) / SINGLE_BITS
    (threshold, step), changes = _threshold_and_step(list(owed.values()), singles), {}
    for name, part in owed.items():
        places = np.flatnonzero(np.abs(part) >= threshold)
        steps = _whole(part[places], step)
        part[places] -= steps.astype(np.float32) * step
        way = Way.STEPS if places.size or name in factors else Way.UNCHANGED
        changes[name] = Change(way, places, steps, factors=factors.get(name))
    return changes, step


def _threshold_and_step(owed: list[Array], count: float) -> tuple[np.float32, np.float32]:
    """About `count` of the values reach the threshold, and each of those rounds to a step."""
    for stride in (_STRIDE, 1) if sum(part.size for part in owed) > _SAMPLED_ABOVE else (1,):
        sample = np.abs(np.concatenate([np.zeros(0, np.float32), *(p[::stride] for p in owed)]))
        if (sample := sample[sample > 0]).size > count / stride:
            break
    if not sample.size:
        return np.float32(1), np.float32(1)
    unsent = max(sample.size - 1 - int(count / stride), 0)
    largest = np.partition(sample, unsent)[unsent:]
    finest = max(FINEST * float(np.median(largest)), float(np.finfo(np.float32).tiny))
    threshold = max(float(largest[0]) if unsent else 0, finest)
    return np.float32(threshold), np.float32(np.clip(largest.max(), threshold, STEP * threshold))


def _whole(change: Array, step: Array | np.float32 | int) -> Array:
    steps: Array = np.rint(change.astype(np.float64) / step)
    return np.clip(steps, -sparse.MOST_STEPS, sparse.MOST_STEPS).astype(np.int64)


def _statistics(
    mean: str, variance: str, new: Tensors, old: Tensors, remainder: Mapping[str, Array]
) -> Iterable[tuple[str, Change, Array]]:
    """Nothing if they are unsound: they then travel as they are, to be refused."""
    both = np.stack([held[name] for name in (variance, mean) for held in (new, old)])
    if not (np.abs(both) < _ABSURD).all() or np.signbit(both[:2]).any():
        return
    step: Array | np.float32 = np.float32(0)
    for name, way in ((variance, Way.VARIANCE), (mean, Way.MEAN)):
        wanted = new[name]
        if name in remainder:
            # A statistic may shrink a thousandfold in a round, which outdates its remainder.
            most = wanted * sparse.STATISTIC_STEP if way is Way.VARIANCE else step
            wanted = wanted + np.clip(restored(remainder[name]), -most, most)
        if way is Way.VARIANCE:
            bits = wanted.view(np.int32).astype(np.int64) - old[name].view(np.int32)
            steps = _whole(bits, sparse.VARIANCE_STEP_BITS)
        else:
            steps = _whole(wanted - old[name], step)
        change = Change(way, np.flatnonzero(steps), steps[steps != 0])
        reached = sparse.moved(old[name], change, step)
        yield name, change, wanted - reached
        if way is Way.VARIANCE:
            step = sparse.step_of_mean(reached)
