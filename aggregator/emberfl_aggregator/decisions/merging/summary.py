"""A few numbers that stand for an update, taken once when it arrives."""

import math
from collections.abc import Iterator, Mapping

import numpy as np

from emberfl_aggregator.decisions.merging.averaging import Update
from emberfl_shared.fields import Message
from emberfl_shared.tensors import Array, is_float
from emberfl_shared.wire.layout import Layout

_BLOCK = 1 << 16


class Summary(Message):
    """Of the change from the model that the device was given."""

    norm: float  # over parameters
    buffer_norm: float


class Summariser:
    def __init__(self, layout: Layout, base: Mapping[str, Array]) -> None:
        self._layout, self._base = layout, base
        self._squares = {True: 0.0, False: 0.0}  # by whether the tensors are trained

    def watch(self, update: Update) -> Iterator[tuple[str, Array]]:
        """Passes the update on, so that it is decoded once for this and for screening."""
        for name, tensor in update:
            yield name, tensor
            if is_float(tensor) and tensor.size:
                self._add(name, tensor.reshape(-1), self._base[name].reshape(-1))

    def summary(self) -> Summary:
        return Summary(
            norm=math.sqrt(self._squares[True]),
            buffer_norm=math.sqrt(self._squares[False]),
        )

    def _add(self, name: str, values: Array, base: Array) -> None:
        trained = self._layout[name].traits.trained
        scratch = np.empty(min(values.size, _BLOCK), np.float32)  # as in `averaging`
        for start in range(0, values.size, _BLOCK):
            part = slice(start, start + _BLOCK)
            self._squares[trained] += _squared_change(values[part], base[part], scratch)


def _squared_change(values: Array, base: Array, scratch: Array) -> float:
    with np.errstate(invalid="ignore", over="ignore"):
        block = np.subtract(values, base, out=scratch[: values.size], dtype=np.float32)
        squares = float(np.einsum("i,i", block, block))
    if 1e-20 < squares < 1e30:  # Then float32 is good enough, and no mask is among them.
        return squares
    return float(np.square(change(values, base)).sum(dtype=np.float64))


def change(values: Array, base: Array, dtype: type = np.float32) -> Array:
    """`values - base`, and 0 where the base holds a mask's infinity or huge constant."""
    with np.errstate(invalid="ignore", over="ignore"):
        difference: Array = np.subtract(
            values.astype(dtype, copy=False), base.astype(dtype, copy=False)
        )
        difference = np.asarray(difference)
        if difference.size and not -1e16 < difference.min() <= difference.max() < 1e16:
            difference[~(np.abs(difference) < 1e16)] = 0
    return difference
