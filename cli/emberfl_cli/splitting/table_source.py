"""CSV files: what their columns hold, and their rows dealt out."""

import csv
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from emberfl_agent.tasks import csv_files, files
from emberfl_agent.tasks.params import TableParams
from emberfl_cli.splitting.source import Choices, class_params
from emberfl_shared.errors import EmberError
from emberfl_shared.settings_file import suggest
from emberfl_shared.tables.headers import Header
from emberfl_shared.tables.numerals import Mark
from emberfl_shared.tables.reading import read_table
from emberfl_shared.tables.rows import AmbiguousNumberError, Rows
from emberfl_shared.tensors import Array
from emberfl_shared.text import column_key, folded, summaries, usual_spellings

MAX_CATEGORIES, MAX_CLASSES, BUCKETS = 200, 1000, 256
MOSTLY = 0.9  # the share of a column's cells that makes it one of numbers
KEPT_NUMBERS = 20_000
Values = dict[str, NDArray[np.float64]]  # by column


class _Column:
    """A bounded summary of one column's cells."""

    def __init__(self) -> None:
        self._texts: Counter[str] = Counter()
        self._filled = self._numeric = self._passed = 0
        self._numbers = np.zeros(0)
        self._chance = np.random.default_rng(0)

    def add_numbers(self, values: NDArray[np.float64]) -> None:
        numbers = values[np.isfinite(values)]
        self._numeric += len(numbers)
        self._filled += int((~np.isnan(values)).sum())
        # Each number has had the same chance, 2 ** -passed, of being among those kept.
        drawn = self._chance.permutation(numbers)[: len(numbers) >> self._passed]
        self._numbers = np.concatenate([self._numbers, drawn])
        while len(self._numbers) > 2 * KEPT_NUMBERS:
            self._numbers = self._chance.permutation(self._numbers)[::2]
            self._passed += 1

    def add_texts(self, texts: list[str]) -> None:
        if len(self._texts) <= 10 * MAX_CATEGORIES:
            self._texts.update(filter(None, texts))

    @property
    def is_numeric(self) -> bool:
        return bool(len(self._numbers)) and self._numeric >= MOSTLY * self._filled

    def encoding(self) -> tuple[str, Any] | None:
        """The table of [params] that it belongs under, and its entry there."""
        # Among numbers `-` and `--` are both missing, but by themselves they are two values.
        if not self._filled and len(self._texts) < 2:
            return None
        if self.is_numeric:
            low, centre, high = np.percentile(self._numbers, [16, 50, 84])
            spread = (high - low) / 2 or np.std(self._numbers) or 1
            return "numbers", [float(f"{centre:.12g}"), float(f"{spread:.3g}")]
        values = sorted(set(usual_spellings(self._texts).values()))
        # Values that hardly repeat are names or free text, of which devices will see new ones.
        if len(values) <= min(MAX_CATEGORIES, self._texts.total() / 2):
            return "categories", values
        return "words", BUCKETS


class TableSource:
    """Reads the files thrice: for the columns of numbers, for the rows that a device would use
    with those, and to deal them out."""

    def __init__(self, data: Path, choices: Choices) -> None:
        self._label, self._choices = choices.label or "label", choices
        self._folder, (found, _) = csv_files.find(data)
        self._set_aside = csv_files.set_aside([file.name for file in found])
        self._columns: defaultdict[str, _Column] = defaultdict(_Column)
        self._names = self._survey([file.name for file in found])
        for name in choices.drop:
            if not any(self._columns.pop(key, None) for key in (folded(name), column_key(name))):
                hint = suggest(name, self._columns)
                raise EmberError(f"--drop: there is no column {name!r}{hint}")
        labels = {name: list(self._labels(name)) for name in self._names}
        trained = Counter(x for n in self._names if n not in self._set_aside for x in labels[n])
        for label in {"", *summaries(trained)}:
            del trained[label]
        if len(trained) > MAX_CLASSES and not choices.classes:
            raise EmberError(f"{self._label} has {len(trained):,} values, too many for classes")
        params: dict[str, Any] = {"label": self._label}
        params |= class_params(usual_spellings(trained).values(), choices)
        params |= {"decimal": choices.decimal} if choices.decimal else {}
        for name, column in sorted(self._columns.items()):
            if encoding := column.encoding():
                params.setdefault(encoding[0], {})[name] = encoding[1]
        self.job = {"task": "table", "params": params}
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
            written: dict[int, Header] = {}
            for rows in self._readable(name):
                dealt = defaultdict(list)
                for cells in zip(*(column.to_pylist() for column in rows.columns), strict=True):
                    dealt[next(next_owner)].append(cells)
                for owner in dealt.keys() - {-1}:
                    header = [] if written.get(owner) == rows.header else [rows.header.headings]
                    written[owner] = rows.header
                    _append(folders[owner] / _csv_name(name), rows.header, header + dealt[owner])

    def _survey(self, names: list[str]) -> list[str]:
        """Finds the training files' columns of numbers, and returns the files that have rows."""
        readable, refusal = [], f"there are no rows of CSV in {self._folder}"
        for name in names:
            try:
                readable += [name] if sum(self._survey_file(name)) else []
            except AmbiguousNumberError as error:
                raise EmberError(f"{self._folder / name}, {error}; --decimal says which") from None
            except EmberError as error:
                if len(names) > 1:
                    files.skipping(self._folder / name, "it cannot be read", error)
                refusal = str(error)
        if not set(readable) - self._set_aside:
            raise EmberError(f"{refusal}. --label names the column of classes.")
        return readable

    def _survey_file(self, name: str) -> Iterator[int]:
        for rows, values in self._blocks(name):
            yield len(rows)
            # Among rows with numbers, one with none holds units or a remark.
            counted = np.zeros(len(rows), bool) | np.isfinite(list(values.values())).any(axis=0)
            counted |= counted.mean() <= 0.5
            labels, which = rows.distinct(self._label)
            counted &= np.array([bool(label) for label in labels])[which]
            for column in () if name in self._set_aside else values:
                # A device reads `true` as 1, but such a column may have a third value.
                first = {text.strip().lower() for text in rows.cells(column)[:20].to_pylist()}
                words = np.inf if first & {"true", "false"} else 0
                self._columns[column].add_numbers(values[column][counted] + words)

    def _labels(self, name: str) -> Iterator[str]:
        """Also notes the texts of the other columns."""
        for rows in self._readable(name):
            texts, which = rows.distinct(self._label)
            texts = ["" if "\ufffd" in text else text for text in texts]  # torn by a power cut
            yield from (texts[number] for number in which.tolist())
            for heading in () if name in self._set_aside else rows.header.names:
                if (column := self._columns.get(heading)) and not column.is_numeric:
                    column.add_texts(rows.texts(heading))

    def _readable(self, name: str) -> Iterator[Rows]:
        """The rows that a device would not skip for their numbers."""
        numeric = {heading for heading, column in self._columns.items() if column.is_numeric}
        for rows, values in self._blocks(name):
            bad = np.zeros(len(rows), bool)
            for column in numeric & values.keys():
                bad |= np.isinf(values[column])
            for line in rows.lines[bad].tolist():
                files.skipping(f"{self._folder / name}, line {line}", "a number cannot be read")
            yield rows.where(~bad)

    def _blocks(self, name: str) -> Iterator[tuple[Rows, Values]]:
        path, header = self._folder / name, None
        mark: Mark | None = None
        for section in read_table(path, [self._label], self._choices.classes):
            if section.header.lacks([self._label]):
                files.skipping(f"rows of {path}", f"their header has no {self._label}")
                continue
            named = list(filter(None, section.header.names))  # pandas's index has no heading.
            rows = section.reaching(named)
            for line, cause in rows.broken:
                files.skipping(f"{path}, line {line}", cause)
            named.remove(rows.header.names[rows.header.position(self._label)])
            if len(rows):
                known = mark if rows.header == header else None
                mark, header = known or rows.mark(named, mark or self._choices.decimal), rows.header
                yield rows, dict(zip(named, rows.numbers(named, mark).T, strict=True))


def _csv_name(name: str) -> str:
    return name if name.lower().endswith(csv_files.SUFFIXES) else f"{name}.csv"


def _append(path: Path, header: Header, rows: Sequence[Sequence[str]]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a", encoding="utf-8", newline="") as file:
        csv.writer(file, delimiter=header.separator, lineterminator="\n").writerows(rows)
