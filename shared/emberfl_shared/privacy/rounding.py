"""A device's weighted change as integers on the round's grid, and the mean from their sum.

Nothing is clipped. A device whose change would not fit lowers its own weight for that tensor, and
that weight is summed too, so the result is always a weighted mean of the devices' tensors.
"""

import hashlib
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from emberfl_shared.errors import EmberError
from emberfl_shared.privacy.grid import Ranges, largest_value
from emberfl_shared.privacy.sections import KeyStream, Vector, exact, integers
from emberfl_shared.tensors import Array, Tensors, finfo, is_float, packed, raw_bytes
from emberfl_shared.wire.layout import Layout, TensorSpec, sent
from emberfl_shared.wire.masking import Scale, Section

EQUAL_WEIGHT = 1024  # like a number of samples, so that one first grid suits both weightings
MAX_MAGNITUDE = 1e15  # as for an update in the clear
SIZES = "sizes"  # for each tensor: the weight, and the weighted change's peak and root mean square
_SIZE_BYTES, _SIZE_UNIT, _LARGEST_SIZE = 16, 2.0**-40, 2.0**70
_BLOCK_VALUES = 1 << 14


class DivergedError(EmberError):
    pass


@dataclass(frozen=True)
class _Place:
    """Of one tensor in a vector."""

    name: str
    spec: TensorSpec
    bits: int
    step: float
    start: int
    count: int

    def within(self, vector: Vector, sections: Mapping[int, Section]) -> Array:
        words = vector[sections[self.bits]].view(f"<i{self.bits // 8}")
        return words[self.start : self.start + self.count]


class Rounding:
    """For one layout on one grid."""

    def __init__(self, layout: Layout, grid: Sequence[Scale], most: int) -> None:
        specs = sorted(sent(layout).items())
        if len(specs) != len(grid):
            raise EmberError(f"the round's grid has {len(grid)} tensors, not {len(specs)}")
        self._most, self._places = most, []
        counts = Counter[int]()
        for (name, spec), (bits, step) in zip(specs, grid, strict=True):
            if count := math.prod(spec.shape) * (2 if spec.dtype == "complex64" else 1):
                self._places.append(_Place(name, spec, bits, step, counts[bits], count))
                counts[bits] += count
        self._by_bits = {
            bits: Section(name=f"tensors/{bits}", width=bits // 8, count=count)
            for bits, count in counts.items()
        }
        self._sizes = Section(name=SIZES, width=_SIZE_BYTES, count=3 * len(self._places))
        self.sections = [self._sizes, *self._by_bits.values()]

    def vector(self, base: Tensors, tensors: Tensors, weight: int) -> Vector:
        """The same update always gives the same integers, on any device."""
        vector = {section: np.empty(section.size, np.uint8) for section in self._by_bits.values()}
        digest = hashlib.sha256()
        for place in self._places:
            digest.update(raw_bytes(tensors[place.name]))
        sizes = []
        for number, place in enumerate(self._places):
            tensor, before = _flat(tensors[place.name]), _flat(base[place.name])
            full = weight if is_float(tensor) else EQUAL_WEIGHT
            peak, root_mean_square = _measure(place.name, tensor, before)
            bound = largest_value(place.bits, self._most) * place.step * (1 - 1e-9)
            used = _in_units(min(full, bound / peak) if peak else full)
            draws = KeyStream(digest.digest(), number)
            scale = used * _SIZE_UNIT / place.step
            _round(tensor, before, scale, draws, out=place.within(vector, self._by_bits))
            sizes += [used, _in_units(full * peak), _in_units(full * root_mean_square)]
        return exact(SIZES, _SIZE_BYTES, sizes) | vector

    def mean(self, total: Vector, base: Tensors, devices: int) -> Tensors:
        model = dict(base)
        weights = integers(self._sizes, total[self._sizes])[::3]
        for place, weight in zip(self._places, weights, strict=True):
            if weight > 0:
                unit = place.step / (weight * _SIZE_UNIT)
                before, sums = base[place.name], place.within(total, self._by_bits)
                moved = _moved(_flat(before), sums, unit)
                if not place.spec.traits.trained and is_float(moved):
                    # Rounding alone must not make a variance negative.
                    moved[(_flat(before) >= 0) & (moved < 0) & (moved >= -unit * devices)] = 0
                model[place.name] = moved.view(before.dtype).reshape(before.shape)
        return model

    def ranges(self, total: Vector, devices: int) -> Ranges:
        means = [size * _SIZE_UNIT / devices for size in integers(self._sizes, total[self._sizes])]
        return {place.name: means[3 * n + 1 : 3 * n + 3] for n, place in enumerate(self._places)}


def _flat(tensor: Array) -> Array:
    flat = packed(tensor).reshape(-1)
    return flat.view(np.float32) if flat.dtype.kind == "c" else flat


def _in_units(size: float) -> int:
    return int(min(size, _LARGEST_SIZE) / _SIZE_UNIT)


def _blocks(*arrays: Array) -> Iterator[tuple[Array, ...]]:
    for start in range(0, arrays[0].size, _BLOCK_VALUES):
        yield tuple(array[start : start + _BLOCK_VALUES] for array in arrays)


def _change(tensor: Array, base: Array) -> tuple[Array, Array]:
    """In float64, with the width of each value's blur.

    Values of few digits, times weights that differ, could be told apart again in an exact sum.
    So each is blurred, by less than its own type can show.
    """
    if tensor.dtype == np.bool_:
        return tensor.astype(np.float64), np.zeros(1)
    if not is_float(tensor):
        return (tensor.astype(np.int64) - base.astype(np.int64)).astype(np.float64), np.zeros(1)
    after, before = tensor.astype(np.float64), base.astype(np.float64)
    if not (finite := np.isfinite(before)).all():  # as in an attention mask
        after[~finite & (after == before)] = 0
        before[~finite] = 0
    change = np.subtract(after, before, out=before)
    blur = np.abs(after, out=after)
    blur *= float(finfo(tensor.dtype).eps) / 2
    return change, blur


def _measure(name: str, tensor: Array, base: Array) -> tuple[float, float]:
    peak = squares = 0.0
    for block, before in _blocks(tensor, base):
        change, blur = _change(block, before)
        largest = float(np.abs(change, out=change).max())
        if is_float(tensor) and not largest <= MAX_MAGNITUDE:
            raise DivergedError(f"tensor {name!r} holds NaN, or values beyond {MAX_MAGNITUDE:g}")
        peak = max(peak, largest + float(blur.max()) / 2)
        squares += float(np.square(change, out=change).sum())
    return peak, math.sqrt(squares / tensor.size)


def _round(tensor: Array, base: Array, scale: float, draws: KeyStream, out: Array) -> None:
    """Up or down at random, so that changes smaller than a step still count in the mean."""
    for block, before, rounded in _blocks(tensor, base, out):
        change, blur = _change(block, before)
        drawn = np.frombuffer(draws.take(bytes(4 * block.size)), "<u2").reshape(2, -1)
        for_blur, for_rounding = (drawn + 0.5) * 2.0**-16
        for_blur -= 0.5
        for_blur *= blur
        change += for_blur
        change *= scale
        change += for_rounding
        rounded[:] = np.floor(change, out=change)


def _moved(base: Array, sums: Array, unit: float) -> Array:
    """A flag is set if any device's is. An integer moves by the mean change, rounded."""
    if base.dtype == np.bool_:
        return sums > 0
    moved = np.empty_like(base)
    with np.errstate(all="ignore"):  # A forged sum can overflow; its reader checks the values.
        for before, block, out in _blocks(base, sums, moved):
            change = block * unit
            if not is_float(base):
                out[:] = before.astype(np.int64) + np.rint(change).astype(np.int64)
                continue
            start = before.astype(np.float64)
            if not (finite := np.isfinite(start)).all():
                start[~finite & (block != 0)] = 0
            out[:] = start + change
    return moved
