"""The encoded rows of a data folder. Only what has changed is encoded again. Needs no torch."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from emberfl_agent.tasks import csv_files, files
from emberfl_agent.tasks.csv_files import CsvFile
from emberfl_agent.tasks.params import TableParams
from emberfl_agent.tasks.table_encoding import Codes, Encoding, Floats
from emberfl_shared.errors import EmberError
from emberfl_shared.tables import Row

MAX_BYTES = 256 << 20
_NAME_BYTES = 200  # what the trainer spends on a row's id while it pins a round's samples


@dataclass(frozen=True)
class Block:
    file: str
    fingerprint: int  # of the cells that it was made from
    decimal: str | None
    ordinals: NDArray[np.int64]  # each row's place among the file's whole rows
    lots: NDArray[np.float64]  # a row is for validation if its lot is below the job's share
    labels: NDArray[np.int64]
    numbers: Floats
    codes: Codes

    @property
    def bytes(self) -> int:
        return self.numbers.nbytes + self.codes.nbytes + _NAME_BYTES * len(self.labels)


class RowReader:
    def __init__(self, data: Path, params: TableParams) -> None:
        self._data, self._params, self._encoding = data, params, Encoding(params)
        self._known: dict[str, tuple[files.File, Sequence[Block]]] = {}

    def read(self) -> tuple[list[Block], set[str]]:
        """The newest rows that fit into MAX_BYTES, and the files that are only for validation."""
        folder, found = csv_files.find(self._data)
        before, self._known, room = self._known, {}, MAX_BYTES
        for file in sorted(found, key=lambda file: file.version[1], reverse=True):
            seen, blocks = before.pop(file.name, (None, ()))
            if room <= 0:
                _too_old(folder / file.name)
                continue
            if seen != file:
                blocks = self._read_file(folder, file.name, blocks, room)
            self._known[file.name] = file, blocks
            room -= sum(block.bytes for block in blocks)
        blocks = [block for name in sorted(self._known) for block in self._known[name][1]]
        return blocks, csv_files.set_aside({block.file for block in blocks if len(block.labels)})

    def _read_file(self, folder: Path, name: str, old: Sequence[Block], room: int) -> deque[Block]:
        blocks: deque[Block] = deque()
        try:
            with csv_files.open_csv(folder / name, self._params.columns) as table:
                for block in self._blocks(table, name, old):
                    while room <= 0:
                        room += blocks.popleft().bytes
                        _too_old(table.path)
                    blocks.append(block)
                    room -= block.bytes
        except (EmberError, OSError, UnicodeError) as error:
            files.skipping(folder / name, "it cannot be read", error)
            return deque()
        return blocks

    def _blocks(self, table: CsvFile, name: str, old: Sequence[Block]) -> Iterator[Block]:
        unchanged, first = {block.fingerprint: block for block in old}, 0
        for rows in filter(None, table.blocks(self._params.columns)):
            fingerprint = hash((first, *table.columns, *(tuple(cells) for _, cells in rows)))
            block = unchanged.get(fingerprint) or self._encode(
                table, rows, name, first, fingerprint
            )
            table.decimal, first = block.decimal, first + len(rows)
            yield block

    def _encode(
        self, table: CsvFile, rows: list[Row], name: str, first: int, fingerprint: int
    ) -> Block:
        params = self._params
        values, usable = self._values(table, rows)
        written = table.texts(rows, params.label)
        classes = {label: params.class_of(label) for label in set(written)}
        for row, label in enumerate(written):
            if classes[label] is None:
                files.skipping(f"rows labelled {label!r} in {table.path}", "no class of the job")
                usable[row] = False
        texts = [table.texts(rows, column) for column in (*params.categories, *params.words)]
        ordinals = first + np.flatnonzero(usable)
        return Block(
            name,
            fingerprint,
            table.decimal,
            ordinals,
            lots=np.array([files.chance("validation", f"{name}:{n}") for n in ordinals.tolist()]),
            labels=np.array([classes[label] or 0 for label in written])[usable],
            numbers=self._encoding.scaled(values[usable]),
            codes=self._encoding.codes(texts, len(rows))[usable],
        )

    def _values(
        self, table: CsvFile, rows: list[Row]
    ) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
        """The numbers, and the rows in which all could be read."""
        columns = {column: table.texts(rows, column) for column in self._params.numbers}
        read = table.numbers(set().union(*columns.values()))
        values = np.zeros((len(rows), len(columns)))
        for position, (column, cells) in enumerate(columns.items()):
            values[:, position] = [read.get(cell, np.inf) for cell in cells]
            for row in np.flatnonzero(np.isinf(values[:, position])).tolist():
                table.skipping(rows[row][0], "a number cannot be read", f"{column}: {cells[row]!r}")
        return values, np.asarray(~np.isinf(values).any(axis=1))


def _too_old(path: Path) -> None:
    files.skipping(f"old rows of {path}", f"newer ones fill the {MAX_BYTES >> 20} MiB for tables")
