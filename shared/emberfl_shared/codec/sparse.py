"""The sparse difference: for each tensor a few products, and single values that move by steps.

Both sides hold the base, so it has no table of names and shapes, which would outweigh a small
model's change. Differences that are laid end to end make a chain.
"""

import math
import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from emberfl_shared.codec import blas
from emberfl_shared.codec.records import RecordReader, RecordWriter
from emberfl_shared.errors import BadBlobError
from emberfl_shared.tensors import Array, Tensors, is_float, packed, raw_bytes

MAGIC = b"EMBD"
MOST_STEPS = 1 << 30
# With these, every sum of products is a whole number under 2 ** 24, which float32 holds exactly.
# So any machine gets the same bits, in whatever order it adds.
MOST_RANK, LARGEST_WEIGHT, LARGEST_FACTOR = 32, 255, 45
MEAN, VARIANCE = "running_mean", "running_var"
# A variance moves by a 32nd of a doubling, and a mean by a 32nd of the standard deviation.
VARIANCE_STEP_BITS = 1 << 18
STATISTIC_STEP = np.float32(1 / 32)
_LEAST_VARIANCE = np.float32(1e-5)  # what BatchNorm adds before it divides
_LARGEST_BITS = 0x7F7FFFFF

_LENGTH = struct.Struct("<Q")
_HEAD = struct.Struct("<fQ")  # the step, and how many numbers did not fit a byte
_ESCAPE = 255
_NONE = np.zeros(0, np.int64)


class Way(IntEnum):
    UNCHANGED = 0
    EXACT = 1
    STEPS = 2
    VARIANCE = 3
    MEAN = 4


class Factors(NamedTuple):
    """A sum of products of a column and a row. A tensor's first axis is the matrix's rows."""

    unit: np.float32
    weights: Array  # uint8, of each product
    left: Array  # int8, and a row for each product
    right: Array  # likewise

    def product(self) -> Array:
        blas.use_one_thread()
        left = self.left.T.astype(np.float32) * self.weights
        total: Array = (left @ self.right.astype(np.float32)).reshape(-1)
        total += 0  # Only the sign of a zero could differ between machines.
        total *= self.unit
        return total


class Change(NamedTuple):
    """Of one tensor."""

    way: Way
    places: Array = _NONE  # rising, in the flattened tensor
    steps: Array = _NONE  # none of them 0
    exact: Array | None = None
    factors: Factors | None = None


def variance_beside(name: str, model: Mapping[str, Array]) -> str | None:
    """If that tensor is a running mean, the name of its variance."""
    other = name.removesuffix(MEAN) + VARIANCE
    if not name.endswith(MEAN) or other not in model or model[other].shape != model[name].shape:
        return None
    return other if model[other].dtype == model[name].dtype == np.float32 else None


def matrix_shape(shape: Sequence[int]) -> tuple[int, int]:
    return math.prod(shape[:1]), math.prod(shape[1:])


def step_of_mean(variance: Array) -> Array:
    step: Array = np.sqrt(variance.reshape(-1) + _LEAST_VARIANCE) * STATISTIC_STEP
    return step


def moved(values: Array, change: Change, step: Array | np.float32) -> Array:
    """A flat tensor after the change, in at least float32. It takes only what IEEE 754 pins."""
    places, steps = change.places, change.steps
    total: Array = values.astype(np.float64 if values.itemsize == 8 else np.float32)
    if change.way is Way.VARIANCE:  # A float's bits rise as its logarithm does, and stop at zero.
        bits = total.view(np.int32)
        bits[places] = np.clip(bits[places] + steps * VARIANCE_STEP_BITS, 0, _LARGEST_BITS)
        return total
    if change.factors:
        total += change.factors.product()
    total[places] += steps.astype(np.float32) * (np.take(step, places) if step.ndim else step)
    return total


def encode(changes: Mapping[str, Change], step: np.float32, base: Mapping[str, Array]) -> bytes:
    ordered = [changes[name] for name in sorted(base)]
    steps = np.concatenate([_NONE, *(change.steps for change in ordered)])
    numbers = (
        np.array([change.places.size for change in ordered], np.int64),
        np.concatenate([_NONE, *(np.diff(change.places, prepend=-1) - 1 for change in ordered)]),
        2 * np.abs(steps) - 1 - (steps > 0),
    )
    large = np.concatenate([part[part >= _ESCAPE] for part in numbers]).astype("<u4")
    exact = (
        np.frombuffer(raw_bytes(array), np.uint8) ^ np.frombuffer(raw_bytes(base[name]), np.uint8)
        for name in sorted(base)
        if (array := changes[name].exact) is not None
    )
    factors = [change.factors for change in ordered if change.factors]
    records = (
        _HEAD.pack(step, large.size),
        bytes(change.way for change in ordered)
        + bytes(len(change.factors.weights) if change.factors else 0 for change in ordered),
        np.array([each.unit for each in factors], "<f4").tobytes()
        + b"".join(each.weights.tobytes() for each in factors),
        b"".join(np.hstack([each.left, each.right]).tobytes() for each in factors),
        large.view(np.uint8).reshape(-1, 4).T.tobytes(),
        *(np.minimum(part, _ESCAPE).astype(np.uint8).tobytes() for part in numbers),
        b"".join(part.tobytes() for part in exact),
    )
    body = b"".join(map(RecordWriter().record, records))
    return MAGIC + _LENGTH.pack(len(body)) + body


def decode(chunks: Iterable[bytes], base: Mapping[str, Array]) -> Iterator[tuple[str, Array]]:
    """Each tensor of one difference, by sorted name. An unchanged one is the base's own object."""
    reader = RecordReader(chunks)
    _length(reader)
    difference = _Difference(reader, base)
    reader.expect_end()
    return ((name, difference.tensor(name)) for name in sorted(base))


def decode_chain(content: bytes, base: Tensors) -> Tensors:
    rest = memoryview(content)
    while rest:
        end = len(MAGIC) + _LENGTH.size + _length(RecordReader([bytes(rest[:64])]))
        base, rest = dict(decode([bytes(rest[:end])], base)), rest[end:]
    return base


def _length(reader: RecordReader) -> int:
    if reader.take(len(MAGIC)) != MAGIC:
        raise BadBlobError("these bytes are not a sparse difference")
    return int(_LENGTH.unpack(reader.take(_LENGTH.size))[0])


class _Difference:
    """Read and checked as a whole. The base bounds each size before anything is allocated."""

    def __init__(self, reader: RecordReader, base: Mapping[str, Array]) -> None:
        self._reader, self._base = reader, base
        names = sorted(base)
        sizes = np.array([base[name].size for name in names], np.int64)
        step, large = _HEAD.unpack(reader.record(_HEAD.size))
        _require(0 < step < np.inf, "its step is not a positive number")
        _require(large <= len(names) + 2 * sizes.sum(), "it holds too many numbers")
        self._step = np.float32(step)
        ways, ranks = self._bytes(2 * len(names)).reshape(2, -1).tolist()
        self._ways = {name: self._checked(name, way) for name, way in zip(names, ways, strict=True)}
        self._factors = self._read_factors({n: r for n, r in zip(names, ranks, strict=True) if r})
        self._large = self._bytes(4 * large).reshape(4, -1).T.copy().view("<u4").reshape(-1)
        counts = self._numbers(len(names))
        _require(bool((counts <= sizes).all()), "it moves more values than a tensor has")
        gaps, steps = (self._numbers(int(counts.sum())) for _ in range(2))
        _require(not self._large.size, "it holds too many numbers")
        self._gaps, self._steps = _cut(gaps, names, counts), _cut(steps, names, counts)
        lengths = [base[name].nbytes * (self._ways[name] is Way.EXACT) for name in names]
        self._exact = _cut(self._bytes(sum(lengths)), names, lengths)

    def tensor(self, name: str) -> Array:
        way = self._ways[name]
        if way is Way.UNCHANGED:
            return self._base[name]
        base = packed(self._base[name])
        if way is Way.EXACT:
            raw = base.reshape(-1).view(np.uint8) ^ self._exact[name]
            _require(base.dtype != np.bool_ or raw.max(initial=0) < 2, f"{name!r} holds no bools")
            return np.ndarray(base.shape, base.dtype, raw)
        places = np.cumsum(self._gaps[name].astype(np.int64) + 1) - 1
        _require(not places.size or places[-1] < base.size, f"it runs past the end of {name!r}")
        coded = self._steps[name].astype(np.int64)
        steps = ((coded >> 1) + 1) * (1 - 2 * (coded & 1))
        change = Change(way, places, steps, factors=self._factors.get(name))
        variance = way is Way.MEAN and variance_beside(name, self._base)
        with np.errstate(all="ignore"):  # A forged one can overflow; its reader checks values.
            step = step_of_mean(self.tensor(variance)) if variance else self._step
            total = moved(base.reshape(-1), change, step)
            return total.astype(base.dtype, copy=False).reshape(base.shape)

    def _read_factors(self, ranks: dict[str, int]) -> dict[str, Factors]:
        sides = {name: matrix_shape(self._base[name].shape) for name in ranks}
        for name, rank in ranks.items():
            _require(rank <= min(MOST_RANK, *sides[name]), f"{name!r} has too many products")
        names, counts = list(ranks), list(ranks.values())
        scales = self._bytes(4 * len(ranks) + sum(counts))
        units = scales[: 4 * len(ranks)].view("<f4")
        weights = _cut(scales[4 * len(ranks) :], names, counts)
        lengths = [rank * sum(sides[name]) for name, rank in ranks.items()]
        values = _cut(self._bytes(sum(lengths)).view(np.int8), names, lengths)
        factors = {}
        for unit, (name, rank) in zip(units, ranks.items(), strict=True):
            left, right = np.split(values[name].reshape(rank, -1), [sides[name][0]], axis=1)
            factors[name] = Factors(unit, weights[name], left, right)
        return factors

    def _checked(self, name: str, way: int) -> Way:
        if way == Way.MEAN:
            suits = variance_beside(name, self._base) is not None
        elif way == Way.VARIANCE:
            suits = self._base[name].dtype == np.float32
        else:
            suits = way in (Way.UNCHANGED, Way.EXACT) or (
                way == Way.STEPS and is_float(self._base[name])
            )
        _require(suits, f"{name!r} changes in a way that it cannot")
        return Way(way)

    def _bytes(self, count: int) -> Array:
        return np.frombuffer(self._reader.record(count), np.uint8)

    def _numbers(self, count: int) -> Array:
        numbers = self._bytes(count).astype(np.uint32)
        escaped = np.flatnonzero(numbers == _ESCAPE)
        _require(escaped.size <= self._large.size, "it lacks some numbers")
        numbers[escaped], self._large = np.split(self._large, [escaped.size])
        return numbers


def _cut(joined: Array, names: Sequence[str], lengths: Sequence[int] | Array) -> Tensors:
    return dict(zip(names, np.split(joined, np.cumsum(lengths, dtype=np.int64)), strict=False))


def _require(holds: bool, otherwise: str) -> None:
    if not holds:
        raise BadBlobError(f"the sparse difference is damaged: {otherwise}")
