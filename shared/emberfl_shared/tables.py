"""CSV files as people and spreadsheets save them."""

import csv
import io
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import chardet
import clevercsv

from emberfl_shared.errors import EmberError

MAX_BYTES = 2**28
HEADER_WITHIN = 50  # lines
_SEPARATORS = [",", ";", "\t", "|"]
Row = tuple[int, list[str]]  # its line in the file, and its cells


def column_key(heading: str) -> str:
    """`Start (s)` and `start_s` name the same column."""
    return "_".join(re.findall(r"[^\W_]+", heading.casefold()))


@dataclass(frozen=True)
class Table:
    path: Path
    columns: list[str]  # as `column_key` gives them
    rows: list[Row]  # none is empty, and each has a cell for every column
    separator: str

    def texts(self, column: str) -> list[str]:
        position = self.columns.index(column_key(column))
        return [cells[position] for _, cells in self.rows]

    def numbers(self, *columns: str) -> list[list[float]]:
        """A list for each column. All of them together show whether `,` or `.` marks decimals."""
        texts = [text for column in columns for text in self.texts(column)]
        count = len(self.rows)

        def refuse(index: int, problem: str) -> EmberError:
            column, row = divmod(index, count)
            return self.error(row, f"{columns[column]} {texts[index]!r} {problem}")

        by_point, by_comma = _POINT.read(texts), _COMMA.read(texts)
        values = max(by_point, by_comma, key=len)
        if len(values) < len(texts):
            raise refuse(len(values), "is not a number, or is not written like the others")
        # A spreadsheet that separates cells by commas does not group thousands by points.
        if len(by_comma) == len(by_point) and by_comma != by_point:
            index = next(n for n, value in enumerate(by_point) if value != by_comma[n])
            if self.separator != "," or "," in texts[index]:
                readings = f"{by_point[index]:g} or {by_comma[index]:g}"
                raise refuse(index, f"may mean {readings}; write it without a thousands separator")
        return [values[n * count : (n + 1) * count] for n in range(len(columns))]

    def error(self, row: int, problem: str) -> EmberError:
        return EmberError(f"{self.path}, line {self.rows[row][0]}: {problem}")


def read_table(path: Path, required: Sequence[str]) -> Table:
    """The header is the first row that names every required column. Rows above it are skipped."""
    text = _text(path)
    sample = "".join(itertools.islice(io.StringIO(text), 2 * HEADER_WITHIN))[:100_000]
    dialect = clevercsv.Detector().detect(sample, delimiters=_SEPARATORS) if sample else None
    separator = (dialect and dialect.delimiter) or ","
    rows = _rows(path, text, separator)
    columns = _header(path, rows, [column_key(name) for name in required])
    body = []
    for line, cells in rows:
        if any(cells[len(columns) :]):
            raise EmberError(f"{path}, line {line}: there are more cells than columns")
        body.append((line, (cells + [""] * len(columns))[: len(columns)]))
    if not body:
        raise EmberError(f"{path} has no rows below its header")
    return Table(path, columns, body, separator)


def _text(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise EmberError(f"{path} is over {MAX_BYTES >> 20} MiB, the limit for a table")
        content = path.read_bytes()
        encoding = chardet.detect(content, max_bytes=len(content) or 1)["encoding"]
        return io.StringIO(content.decode(encoding or "utf-8"), newline=None).read()
    except OSError as error:
        raise EmberError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        raise EmberError(f"{path} is not text; save it as CSV in UTF-8") from None


def _rows(path: Path, text: str, separator: str) -> Iterator[Row]:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    try:
        for cells in reader:
            if any(stripped := [cell.strip() for cell in cells]):
                yield reader.line_num, stripped
    except csv.Error as error:
        raise EmberError(f"{path}, line {reader.line_num}: {error}") from None


def _header(path: Path, rows: Iterator[Row], required: list[str]) -> list[str]:
    missing = required
    for line, cells in itertools.islice(rows, HEADER_WITHIN):
        columns = [column_key(cell) for cell in cells]
        missing = min(missing, [name for name in required if name not in columns], key=len)
        if not missing:
            if twice := [name for name in required if columns.count(name) > 1]:
                raise EmberError(f"{path}, line {line}: two columns are named {twice[0]}")
            while not columns[-1]:
                columns.pop()
            return columns
    raise EmberError(
        f"{path} needs a header row with the columns {', '.join(required)}; "
        f"not found: {', '.join(missing)}"
    )


class _Notation:
    def __init__(self, decimal: str, thousands: str) -> None:
        thousands += " '\u2019\u00a0\u202f"
        whole = rf"(\d+|[1-9]\d{{0,2}}([{thousands}]\d{{3}})+)"
        self._form = re.compile(
            rf"[-+\u2212]?({whole}([{decimal}]\d*)?|[{decimal}]\d+)([eE][-+]?\d+)?"
        )
        self._plain = str.maketrans(decimal + "\u2212", ".-", thousands)

    def read(self, texts: list[str]) -> list[float]:
        """The values as far as the first text that is no finite number in this notation."""
        numerals = itertools.takewhile(self._form.fullmatch, texts)
        values = (float(text.translate(self._plain)) for text in numerals)
        return list(itertools.takewhile(math.isfinite, values))


_POINT, _COMMA = _Notation(".", ","), _Notation(",", ".")
