"""Counts what every column of a folder of tables holds, a piece at a time. Needs no torch."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from emberfl_agent.task_params import BadParamsError
from emberfl_agent.tasks import csv_files, files
from emberfl_agent.tasks.surveys import Survey, Tick
from emberfl_shared.errors import EmberError
from emberfl_shared.statistics import counting
from emberfl_shared.statistics.counting import ColumnCounter
from emberfl_shared.statistics.exact_sums import Floats
from emberfl_shared.tables.headers import Header
from emberfl_shared.tables.numerals import Mark
from emberfl_shared.tables.reading import headings_of, read_table
from emberfl_shared.tables.rows import AmbiguousNumberError, Rows
from emberfl_shared.text import column_key, summaries

_MOSTLY = 0.9  # the share of a column's cells that makes it one of numbers
_RULE = re.compile(r"[-=_*+~:.\s\u2013\u2014]*")


class _BothWays:
    """Only the whole of a column shows whether it holds numbers or labels."""

    def __init__(self, name: str, *, is_text: bool) -> None:
        self._numbers, self._texts = ColumnCounter(name), ColumnCounter(name)
        self._is_text, self._no_numbers = is_text, 0

    def add(self, rows: Rows, values: Floats) -> None:
        name, finite = self._numbers.name, np.isfinite(values)
        if self._is_text:
            finite[:] = False
        else:
            self._numbers.add_numbers(values)
            self._no_numbers += int(np.isinf(values).sum())
        is_few = len(self._numbers.labels) <= counting.MOST_WHOLE
        whole = finite & (values == np.floor(values)) & is_few
        codes, others = _counts(rows, name, whole), _counts(rows, name, ~finite)
        self._numbers.add_labels(codes)
        self._texts.missing += others.pop("", 0)
        self._texts.add_labels(codes + others)
        self._texts.labelled += int((finite & ~whole).sum())  # They are taken to be rare.

    def settled(self) -> ColumnCounter:
        numbers = self._numbers.numbers
        is_numeric = numbers and numbers >= _MOSTLY * (numbers + self._no_numbers)
        counter = self._numbers if is_numeric else self._texts
        counter.labels = counting.under_usual_spellings(counter.labels)
        return counter


def survey(data: Path, params: Mapping[str, Any], tick: Tick) -> Survey:
    """Of `params` it heeds `label`, `categories` and `decimal`, if they are there."""
    label = column_key(str(params.get("label", "")))
    texts = {label, *(column_key(str(name)) for name in params.get("categories", ()))}
    decimal: Mark | None = params["decimal"] if params.get("decimal") in (".", ",") else None
    columns: dict[str, _BothWays] = {}
    samples = 0
    for path, headings in _tables(data, label, tick).items():
        try:
            for rows, values in _blocks(path, headings, decimal, texts):
                samples += len(rows)
                for name, column in values.items():
                    if name not in columns:
                        columns[name] = _BothWays(name, is_text=column_key(name) in texts)
                    columns[name].add(rows, column)
                tick()
        except AmbiguousNumberError as error:
            raise BadParamsError(f"{path}, {error}; the param `decimal` says which") from None
        except (EmberError, UnicodeError) as error:
            files.skipping(path, "it cannot be read", error)
    return Survey(samples, [columns[name].settled() for name in sorted(columns)])


def _tables(data: Path, label: str, tick: Tick) -> dict[Path, list[str]]:
    """Each with its headings. If some have the label's column, the others are no data.

    A header is not found by the label, which would pass off any row that holds it as the names.
    """
    folder, (found, _) = csv_files.find(data)
    set_aside = csv_files.set_aside([file.name for file in found])
    tables, refusal = {}, None
    for path in (folder / file.name for file in found if file.name not in set_aside):
        try:
            counting.require_few_columns(len(headings := headings_of(path)))
            tables[path] = headings
        except (EmberError, OSError, UnicodeError) as error:
            files.skipping(path, "it cannot be read", error)
            refusal = f"{path}: {error}"
        tick()
    if refusal and not tables:
        raise EmberError(refusal)
    return {p: own for p, own in tables.items() if label in map(column_key, own)} or tables


def _blocks(
    path: Path, headings: list[str], decimal: Mark | None, texts: set[str]
) -> Iterator[tuple[Rows, dict[str, Floats]]]:
    header: Header | None = None
    mark: Mark | None = None
    for section in read_table(path, headings):
        names = [name for name in section.header.names if counting.is_fit_to_name(name)]
        names = [name for name, count in Counter(names).items() if count == 1]
        if not names or not len(rows := section.reaching(names)):
            continue
        numeric = [name for name in names if column_key(name) not in texts]
        known = mark if rows.header == header else None
        mark, header = known or rows.mark(numeric, mark or decimal), rows.header
        values = rows.numbers(names, mark)
        kept = _samples_among(rows, names, values)
        yield rows.where(kept), dict(zip(names, values[kept].T, strict=True))


def _samples_among(rows: Rows, names: list[str], values: Floats) -> Any:
    """Not a row of units or of dashes, nor a total that a spreadsheet has added."""
    finite, texts = np.isfinite(values), np.isinf(values)
    numeric = finite.mean(axis=0) > 0.5
    kept: Any = finite.any(axis=1) | ~texts[:, numeric].any(axis=1)
    ruled = ~finite.any(axis=1)
    for name, is_text in zip(names, texts.T, strict=True):
        if ruled.any():
            distinct, which = rows.distinct(name)
            ruled &= np.array([bool(_RULE.fullmatch(text)) for text in distinct])[which]
        if totals := summaries(_counts(rows, name, is_text)):
            kept &= [text not in totals for text in rows.texts(name)]
    return kept & ~ruled


def _counts(rows: Rows, name: str, chosen: Any) -> Counter[str]:
    counts = Counter[str]()
    if chosen.any():
        found = rows.cells(name).filter(chosen).value_counts()
        for text, count in zip(*(part.to_pylist() for part in found.flatten()), strict=True):
            counts[text.strip()] += count
    return counts
