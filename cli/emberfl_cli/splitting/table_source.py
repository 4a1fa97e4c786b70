"""CSV files: what their columns hold, and their rows dealt out."""

import csv
import math
import random
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from emberfl_agent.tasks import csv_files, files
from emberfl_agent.tasks.csv_files import CsvFile
from emberfl_agent.tasks.params import TableParams
from emberfl_cli.splitting.source import Choices, class_params, usual_spellings
from emberfl_shared.errors import EmberError
from emberfl_shared.settings_file import suggest
from emberfl_shared.tables import Row, column_key
from emberfl_shared.tensors import Array

MAX_CATEGORIES, MAX_CLASSES, BUCKETS = 200, 1000, 256
MOSTLY = 0.9  # the share of a column's cells that makes it one of numbers
KEPT_NUMBERS = 20_000


class _Column:
    """A bounded summary of one column's cells."""

    def __init__(self) -> None:
        self._texts: Counter[str] = Counter()
        self._filled = self._numeric = self._passed = 0
        self._numbers: list[float] = []
        self._chance = random.Random(0)

    def add(self, cells: list[str], values: dict[str, float]) -> None:
        numbers = [value for cell in cells if not math.isnan(value := values.get(cell, math.nan))]
        self._numeric += len(numbers)
        self._filled += len(numbers) + sum(cell not in values for cell in cells)
        if len(self._texts) <= 10 * MAX_CATEGORIES:
            self._texts.update(filter(None, cells))
        # Each number has had the same chance, 2 ** -passed, of being among those kept.
        self._numbers += self._chance.sample(numbers, len(numbers) >> self._passed)
        while len(self._numbers) > 2 * KEPT_NUMBERS:
            self._numbers = self._chance.sample(self._numbers, len(self._numbers) // 2)
            self._passed += 1

    def encoding(self) -> tuple[str, Any] | None:
        """The table of [params] that it belongs under, and its entry there."""
        if not self._filled:
            return None
        if self._numbers and self._numeric >= MOSTLY * self._filled:
            low, centre, high = np.percentile(self._numbers, [16, 50, 84])
            spread = (high - low) / 2 or np.std(self._numbers) or 1
            return "numbers", [float(f"{centre:.12g}"), float(f"{spread:.3g}")]
        values = sorted(set(usual_spellings(self._texts).values()))
        # Values that hardly repeat are names or free text, of which devices will see new ones.
        if len(values) <= min(MAX_CATEGORIES, self._texts.total() / 2):
            return "categories", values
        return "words", BUCKETS


class TableSource:
    def __init__(self, data: Path, choices: Choices) -> None:
        self._label = choices.label or "label"
        self._folder, found = csv_files.find(data)
        names = [file.name for file in found]
        self._set_aside = csv_files.set_aside(names)
        self._names: list[str] = []
        self._columns: defaultdict[str, _Column] = defaultdict(_Column)
        labels = self._survey(names)
        trained = Counter(x for n in self._names if n not in self._set_aside for x in labels[n])
        del trained[""]
        if len(trained) > MAX_CLASSES and not choices.classes:
            raise EmberError(f"{self._label} has {len(trained):,} values, too many for classes")
        params = {"label": self._label} | class_params(usual_spellings(trained).values(), choices)
        params |= self._encodings(choices.drop)
        self.job = {"task": "table", "batch_size": 32, "learning_rate": 0.1, "params": params}
        settings = TableParams.read(params)
        classes = {x: settings.class_of(x) for x in set().union(*labels.values())}
        for label in sorted(x for x, number in classes.items() if number is None):
            files.skipping(f"rows labelled {label!r}", "no class of the job")
        numbers = np.array([classes[x] for n in self._names for x in labels[n]], np.float64)
        self._usable = ~np.isnan(numbers)
        self.labels = numbers[self._usable].astype(np.int64)
        aside = [name in self._set_aside for name in self._names]
        self.held_out = np.repeat(aside, [len(labels[n]) for n in self._names])[self._usable]
        self.groups = np.arange(len(self.labels))

    def write(self, owners: Array, folders: Sequence[Path]) -> None:
        everyone = np.full(len(self._usable), -1)
        everyone[self._usable] = owners
        next_owner = iter(everyone.tolist())
        for name in self._names:
            for table, block in self._blocks(name):
                dealt = defaultdict(list)
                for (_, cells), owner in zip(block, next_owner, strict=False):
                    dealt[owner].append(cells)
                for owner in dealt.keys() - {-1}:
                    _append(folders[owner] / _csv_name(name), table, dealt[owner])

    def _survey(self, names: list[str]) -> dict[str, list[str]]:
        """Summarises the training files' columns, and returns each file's labels."""
        labels, refusal = {}, EmberError(f"there are no rows of CSV in {self._folder}")
        for name in names:
            try:
                labels[name] = list(self._survey_file(name))
            except EmberError as error:
                if len(names) > 1:
                    files.skipping(self._folder / name, "it cannot be read", error)
                refusal = error
        self._names = [name for name in labels if labels[name]]
        if not set(self._names) - self._set_aside:
            raise EmberError(f"{refusal}. --label names the column of classes.")
        return labels

    def _survey_file(self, name: str) -> Iterator[str]:
        one_copy: dict[str, str] = {}
        for table, block in self._blocks(name):
            yield from (one_copy.setdefault(x, x) for x in table.texts(block, self._label))
            if name not in self._set_aside:
                cells = {c: table.texts(block, c) for c in _named(table)}
                del cells[column_key(self._label)]
                values = table.numbers(set().union(*cells.values()))
                for column, texts in cells.items():
                    self._columns[column].add(texts, values)

    def _blocks(self, name: str) -> Iterator[tuple[CsvFile, list[Row]]]:
        with csv_files.open_csv(self._folder / name, [self._label]) as table:
            column, count = Counter(_named(table)).most_common(1)[0]
            if count > 1:
                raise EmberError(f"{table.path}: two columns are named {column}")
            yield from ((table, block) for block in table.blocks(_named(table)))

    def _encodings(self, drop: Sequence[str]) -> dict[str, dict[str, Any]]:
        for name in drop:
            if self._columns.pop(column_key(name), None) is None:
                raise EmberError(
                    f"--drop: there is no column {name!r}{suggest(name, self._columns)}"
                )
        tables: defaultdict[str, dict[str, Any]] = defaultdict(dict)
        for name, column in sorted(self._columns.items()):
            if encoding := column.encoding():
                tables[encoding[0]][name] = encoding[1]
        return dict(tables)


def _named(table: CsvFile) -> list[str]:
    return list(filter(None, table.columns))  # pandas writes its index under an empty heading.


def _csv_name(name: str) -> str:
    return name if name.lower().endswith(csv_files.SUFFIXES) else f"{name}.csv"


def _append(path: Path, table: CsvFile, rows: list[list[str]]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a", encoding="utf-8", newline="") as file:
        header = [] if file.tell() else [table.columns]
        csv.writer(file, delimiter=table.separator, lineterminator="\n").writerows(header + rows)
