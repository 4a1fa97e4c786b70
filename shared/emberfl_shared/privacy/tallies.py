"""A table of fixed size whose sum over devices lists all their keys, with the values added up.

It is an invertible Bloom lookup table (Goodrich and Mitzenmacher, 2011). Each entry is added to
four cells. A cell that holds one key alone shows it, and taking that out frees further cells.
"""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from emberfl_shared.privacy.sections import Vector, exact

_WAYS = 4
_CHECK_BYTES = 8
_COUNT_BITS = 32  # for the entries in one cell, and as room for the sum of their keys


@dataclass(frozen=True)
class Tally:
    name: str
    capacity: int  # distinct keys, among all devices
    key_bytes: int
    value_bits: int  # of a sum

    def section(self, entries: Mapping[bytes, int]) -> Vector:
        """No key may end in a zero byte, and no value be negative."""
        cells = [0] * (_WAYS * self._cells_a_way)
        for key, value in entries.items():
            marked = int.from_bytes(_digest(key)[:_CHECK_BYTES] + key, "little")
            entry = 1 | marked << _COUNT_BITS | value << self._value_shift
            for place in self._places(key):
                cells[place] += entry
        return exact(self.name, (self._value_shift + self.value_bits) // 8 + 1, cells)

    def entries(self, sums: Sequence[int]) -> dict[bytes, int] | None:
        """None if there are too many."""
        if len(sums) != _WAYS * self._cells_a_way:
            return None
        cells, found, unseen = list(sums), {}, list(range(len(sums)))
        while unseen:
            cell = cells[unseen.pop()]
            if (key := self._only_key(cell)) is not None and key not in found:
                found[key] = cell >> self._value_shift
                for place in self._places(key):
                    cells[place] -= cell
                    unseen.append(place)
        return None if any(cells) else found

    @property
    def _cells_a_way(self) -> int:
        return self.capacity * 3 // (2 * _WAYS)

    @property
    def _value_shift(self) -> int:
        return 2 * _COUNT_BITS + 8 * (_CHECK_BYTES + self.key_bytes)

    def _places(self, key: bytes) -> list[int]:
        drawn, size = _digest(key)[_CHECK_BYTES:], self._cells_a_way
        numbers = (int.from_bytes(drawn[4 * way : 4 * way + 4], "little") for way in range(_WAYS))
        return [way * size + number % size for way, number in enumerate(numbers)]

    def _only_key(self, cell: int) -> bytes | None:
        keys, count = divmod(cell % (1 << self._value_shift), 1 << _COUNT_BITS)
        if not count or keys % count:
            return None
        marked = (keys // count).to_bytes(self._value_shift // 8, "little")
        key = marked[_CHECK_BYTES:].rstrip(b"\0")
        return key if _digest(key)[:_CHECK_BYTES] == marked[:_CHECK_BYTES] else None


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()
