"""Averaging rules that need every update at once. They read them from a file, a block at a time."""

from collections.abc import Callable, Iterable, Iterator
from typing import BinaryIO

import numpy as np

from emberfl_aggregator import plugins
from emberfl_shared.job_spec import JobSpec
from emberfl_shared.tensors import Array

BLOCK_BYTES = 4 << 20


class Stack:
    """A round's models as the rows of one matrix: each has its float tensors laid end to end."""

    def __init__(self, scratch: BinaryIO, dtype: type) -> None:
        self.weights: list[float] = []
        self.dtype: np.dtype[np.generic] = np.dtype(dtype)
        self.columns = 0
        self._file = scratch

    def add(self, weight: float, tensors: Iterable[Array]) -> None:
        written = sum(self._file.write(np.asarray(t, self.dtype, "C").tobytes()) for t in tensors)
        self.columns = written // self.dtype.itemsize
        self.weights.append(weight)

    def blocks(self) -> Iterator[Array]:
        """The matrix from left to right, in pieces with one row for each update."""
        rows, size = len(self.weights), self.dtype.itemsize
        width = max(256, BLOCK_BYTES // (rows * size))
        for start in range(0, self.columns, width):
            block = np.empty((rows, min(width, self.columns - start)), self.dtype)
            for row in range(rows):
                self._file.seek((row * self.columns + start) * size)
                block[row] = np.frombuffer(self._file.read(block[row].nbytes), self.dtype)
            yield block


# A rule yields the new model's values in the order of the columns, in pieces of any length.
Rule = Callable[[Stack, JobSpec], Iterable[Array]]


def rule_named(name: str) -> Rule | None:
    """None for the mean, which streams and needs no stack."""
    return plugins.named("averaging", name, _RULES)


def median(stack: Stack, _spec: JobSpec) -> Iterator[Array]:
    rows = len(stack.weights)
    return _middle_mean(stack, (rows - 1) // 2)


def trimmed_mean(stack: Stack, spec: JobSpec) -> Iterator[Array]:
    return _middle_mean(stack, int(spec.trim * len(stack.weights)))


def multi_krum(stack: Stack, spec: JobSpec) -> Iterator[Array]:
    """The weighted mean of the n - f updates nearest to their n - f - 2 nearest neighbours."""
    rows = len(stack.weights)
    products = np.zeros((rows, rows))
    for block in stack.blocks():
        with np.errstate(invalid="ignore"):
            centred = np.nan_to_num(block.astype(np.float64) - block[0], posinf=0, neginf=0)
        products += centred @ centred.T
    squares = np.diag(products)
    distances = np.sort(squares[:, None] + squares - 2 * products, axis=1)
    scores = distances[:, 1 : 1 + max(1, rows - spec.bad_devices - 2)].sum(axis=1)
    kept = np.sort(np.argsort(scores, kind="stable")[: max(1, rows - spec.bad_devices)])
    weights = np.array(stack.weights)[kept]
    for block in stack.blocks():
        yield np.average(block[kept].astype(np.float64), axis=0, weights=weights)


def _middle_mean(stack: Stack, cut: int) -> Iterator[Array]:
    for block in stack.blocks():
        yield np.sort(block, axis=0)[cut : len(block) - cut].mean(axis=0, dtype=np.float64)


_RULES: dict[str, Rule | None] = {
    "mean": None,
    "median": median,
    "trimmed_mean": trimmed_mean,
    "multi_krum": multi_krum,
}
