"""Turns cells into a model's input, by the job's [params] alone. Needs no torch."""

import re
import zlib
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from emberfl_agent.tasks.params import TableParams, folded

MAX_WORDS = 32  # of a cell
Floats = NDArray[np.float32]
Codes = NDArray[np.int32]


class Encoding:
    """An input is the scaled numbers, and then a 1 for each category and word that is there.

    Rows are kept as numbers and codes, which are the places of those ones.
    """

    def __init__(self, params: TableParams) -> None:
        self._params = params
        self._centres, self._spreads = np.reshape(list(params.numbers.values()), (-1, 2)).T
        # Each column of categories has one more place, for the values that are not listed.
        sizes = [
            *(len(values) + 1 for values in params.categories.values()),
            *params.words.values(),
        ]
        *self._starts, self.width = np.cumsum([len(params.numbers), *sizes]).tolist()

    def scaled(self, values: NDArray[np.float64]) -> Floats:
        """asinh is nearly linear around the centre, and tames a long tail as a logarithm does."""
        with np.errstate(over="ignore"):
            scaled = np.arcsinh((values - self._centres) / self._spreads)
        return np.asarray(np.nan_to_num(scaled, posinf=0, neginf=0), np.float32)

    def codes(self, columns: Sequence[Sequence[str]], rows: int) -> Codes:
        """`columns` has the cells of the categories and then of the words."""
        parts = [np.zeros((rows, 0), np.int32)]
        kinds: list[list[str] | int] = [
            *self._params.categories.values(),
            *self._params.words.values(),
        ]
        for cells, kind, start in zip(columns, kinds, self._starts, strict=True):
            if isinstance(kind, list):
                places = {folded(value): place for place, value in enumerate(kind)}
                coded = {cell: [start + places.get(folded(cell), len(kind))] for cell in set(cells)}
            else:
                coded = {cell: self._words(cell, start, kind) for cell in set(cells)}
            parts.append(np.array([coded[cell] for cell in cells], np.int32))
        return np.hstack(parts)

    def input(self, numbers: Floats, codes: Codes) -> Floats:
        vector = np.zeros(self.width + 1, np.float32)
        vector[: len(numbers)] = numbers
        vector[codes] = 1
        return vector[:-1]

    def _words(self, cell: str, start: int, buckets: int) -> list[int]:
        words = re.findall(r"\w+", folded(cell))[:MAX_WORDS]
        places = [start + zlib.crc32(word.encode()) % buckets for word in words]
        return places + [self.width] * (MAX_WORDS - len(places))  # `input` cuts that place off.
