"""Turns a piece of a CSV file into samples, and counts what it skips. Needs no torch."""

import zlib
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from emberfl_agent.tasks import files
from emberfl_agent.tasks.params import TableParams
from emberfl_agent.tasks.table_encoding import Encoding
from emberfl_agent.tasks.tally import Tally
from emberfl_shared.tables.headers import MissingColumnsError
from emberfl_shared.tables.numerals import Mark
from emberfl_shared.tables.reading import Bookmark, read_piece
from emberfl_shared.tables.rows import AmbiguousNumberError, Rows
from emberfl_shared.text import is_missing

Samples = NDArray[Any]  # records of `PieceReader.record`
_MAX_LABELS = 20  # unlisted ones that a piece counts one by one


@dataclass
class Piece:
    """What is known of a piece without its samples, and all that reading the next one needs."""

    source: tuple[int, int] = (0, 0)  # `checksum` of its bytes
    samples: tuple[int, int] = (0, 0)  # `checksum` of the samples' bytes
    bookmark: Bookmark = field(default_factory=Bookmark)
    mark: Mark | None = None
    rows: int = 0  # whole ones, in the file up to its end
    tally: Tally = field(default_factory=Tally)
    filled: Counter[str] = field(default_factory=Counter)  # cells with a value, by column
    unlisted: Counter[str] = field(default_factory=Counter)  # those that are no listed category


def checksum(content: bytes) -> tuple[int, int]:
    return len(content), zlib.crc32(content)


class PieceReader:
    def __init__(self, params: TableParams) -> None:
        self._params, self._encoding = params, Encoding(params)
        self.record = np.dtype(
            [
                ("ordinal", np.int64),  # the row's place among its file's whole rows
                ("lot", np.float64),  # It is for validation if this is below the job's share.
                ("label", np.int32),
                ("numbers", np.float32, (len(params.numbers),)),
                ("codes", np.int32, (self._encoding.code_count,)),
            ]
        )

    def read(self, path: Path, name: str, content: bytes, before: Piece) -> tuple[Piece, Samples]:
        params = self._params
        values = [*params.classes, *(x for listed in params.categories.values() for x in listed)]
        sections, bookmark = read_piece(content, before.bookmark, params.columns, values)
        piece = Piece(checksum(content), bookmark=bookmark, mark=before.mark, rows=before.rows)
        parts, header = [], before.bookmark.header
        for rows in sections:
            if rows.header != header:  # Another program may be writing now.
                piece.mark, header, earlier = None, rows.header, piece.mark
            else:
                earlier = None
            try:
                parts.append(self._samples(path, rows.reaching(params.columns), piece, earlier))
            except MissingColumnsError as error:
                files.skipping(f"rows of {path}", "their header does not suit the job", error)
                piece.tally.skip("missing_columns", count=len(rows))
            except AmbiguousNumberError as error:
                files.skipping(f"rows of {path}", "the job's `decimal` must be set", error)
                piece.tally.skip("ambiguous_numbers", count=len(rows))
        samples = np.frombuffer(bytearray().join(parts), self.record)
        samples["lot"] = files.chances("validation", f"{name}:", samples["ordinal"].tolist())
        for label, count in piece.tally.unlisted.most_common()[_MAX_LABELS:]:
            piece.tally.skip("unlisted_labels", count=count)
            del piece.tally.unlisted[label]
        piece.samples = checksum(samples.tobytes())
        return piece, samples

    def _samples(self, path: Path, rows: Rows, piece: Piece, earlier: Mark | None) -> bytes:
        params, columns = self._params, list(self._params.numbers)
        for line, cause in rows.broken:
            files.skipping(f"{path}, line {line}", cause)
            piece.tally.skip("broken_rows")
        first, piece.rows = piece.rows, piece.rows + len(rows)
        piece.mark = piece.mark or rows.mark(columns, earlier or params.decimal)
        values = rows.numbers(columns, piece.mark)
        unreadable = np.isinf(values)
        readable = np.asarray(~unreadable.any(axis=1))
        for row in np.flatnonzero(~readable)[: files.MAX_NAMED + 1].tolist():
            column = unreadable[row].argmax()
            detail = f"{columns[column]}: {rows.cells(columns[column])[row].as_py()!r}"
            files.skipping(f"{path}, line {rows.lines[row]}", "a number cannot be read", detail)
        labels = self._labels(path, rows, readable, piece.tally)
        usable = labels >= 0
        rows, values = rows.where(usable), values if usable.all() else values[usable]
        texts = {name: rows.distinct(name) for name in (*params.categories, *params.words)}
        samples = np.zeros(len(rows), self.record)
        samples["ordinal"], samples["label"] = first + np.flatnonzero(usable), labels[usable]
        samples["numbers"] = self._encoding.scaled(values)
        samples["codes"] = self._encoding.codes(list(texts.values()), len(rows))
        for name, missing in zip(columns, np.isnan(values).T, strict=True):
            piece.filled[name] += len(rows) - int(np.count_nonzero(missing))
        for name in params.categories:
            distinct, which = texts[name]
            for text, count in zip(distinct, np.bincount(which).tolist(), strict=True):
                if not is_missing(text):
                    piece.filled[name] += count
                    piece.unlisted[name] += 0 if self._encoding.lists(name, text) else count
        return samples.tobytes()

    def _labels(
        self, path: Path, rows: Rows, readable: NDArray[np.bool_], tally: Tally
    ) -> NDArray[np.int64]:
        """Each row's class, or -1 if it cannot be used."""
        texts, which = rows.distinct(self._params.label)
        classes = [self._params.class_of(text) for text in texts]
        good, bad = (
            np.bincount(which[x], minlength=len(texts)).tolist() for x in (readable, ~readable)
        )
        for text, label, count, lost in zip(texts, classes, good, bad, strict=True):
            if lost:
                tally.skip("unreadable_numbers", label, lost)
            if label is not None:
                tally.used[label] += count
            elif count:
                files.skipping(f"rows labelled {text!r} in {path}", "no class of the job")
                if is_missing(text):
                    tally.skip("unlabelled", count=count)
                else:
                    tally.unlisted[text[:100]] += count
        numbers = np.array([-1 if label is None else label for label in classes], np.int64)
        return np.where(readable, numbers[which], -1)
