"""Finds a table's header, and those that a logger writes further down when it starts again."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import pairwise

from emberfl_shared.errors import EmberError
from emberfl_shared.tables.cells import SEPARATORS, Cells, by_width, matching
from emberfl_shared.tables.numerals import number
from emberfl_shared.tables.tearing import close_quotes
from emberfl_shared.text import column_key, folded, is_missing

HEADER_WITHIN = 50  # rows
_MAX_WATCHED = 24  # names, of which a later header must have one
_ANY_SEPARATOR = f"[{SEPARATORS}]"
_UNIT = rf"[(\[][^{SEPARATORS}]*"
_AS_SPACES = str.maketrans(dict.fromkeys(SEPARATORS, " "))
_NO_LETTERS = bytes(byte for byte in range(256) if not bytes([byte]).isalpha())


class MissingColumnsError(EmberError):
    pass


@dataclass(frozen=True)
class Header:
    separator: str
    headings: tuple[str, ...]

    @cached_property
    def _by_key(self) -> dict[str, list[int]]:
        positions: dict[str, list[int]] = {}
        for position, heading in enumerate(self.headings):
            positions.setdefault(column_key(heading), []).append(position)
        return positions

    @cached_property
    def names(self) -> list[str]:
        """A plain name for each column, which is empty if its heading has no letter or digit."""
        keys = [column_key(heading) for heading in self.headings]
        return [
            folded(heading) if key and len(self._by_key[key]) > 1 else key
            for key, heading in zip(keys, self.headings, strict=True)
        ]

    def position(self, name: str) -> int:
        """Signs are ignored, unless they tell two columns apart, as in `Load` and `Load %`."""
        alike = self._by_key.get(column_key(name), [])
        if not alike:
            raise MissingColumnsError(f"no column is named {name}")
        same = [at for at in alike if _unspaced(self.headings[at]) == _unspaced(name)] or alike
        if len(same) > 1:
            raise MissingColumnsError(f"two columns are named {name}")
        return same[0]

    def lacks(self, names: Sequence[str]) -> list[str]:
        return [name for name in names if column_key(name) not in self._by_key]

    def is_like(self, other: "Header") -> bool:
        return (self.separator, self.names) == (other.separator, other.names)


def first_header(lines: list[str], required: Sequence[str]) -> tuple[int, Header]:
    """The first row that names every required column, with any separator, and its last line."""
    filled = (at for at, line in enumerate(lines) if line.strip(f" {SEPARATORS}"))
    end = max((n for n, _ in zip(filled, range(HEADER_WITHIN), strict=False)), default=0) + 1
    missing = list(required)
    found: tuple[int, Header] | None = None
    for separator in SEPARATORS:
        rows = lines[:end]
        close_quotes(rows, separator, more=False)
        for at, row in enumerate(rows[: found[0]] if found else rows):
            if separator in row:
                header = _header(row, separator)
                missing = min(missing, header.lacks(required), key=len)
                # What was found with another separator may be only a row of this table.
                width = len(_cells(rows[found[0]], separator)) if found else len(header.headings)
                if not header.lacks(required) and width >= len(header.headings):
                    found = at, header
                    break
    if found:
        return found
    raise MissingColumnsError(
        f"needs a header row with the columns {', '.join(required)}; "
        f"not found: {', '.join(missing)}"
    )


def likely_headings(lines: list[str]) -> list[str]:
    """Of a table whose columns nobody has named: its first full row, if that holds only names.

    They may leave the device, so a row that could be a sample is never taken.
    """
    lines = [line for line in lines if line.strip(f" {SEPARATORS}")][: 4 * HEADER_WITHIN]

    def usual_width(separator: str) -> tuple[int, int]:
        widths = Counter(len(_cells(line, separator)) for line in lines if separator in line)
        return max(((count, width) for width, count in widths.items()), default=(0, 0))

    for separator in sorted(SEPARATORS, key=usual_width, reverse=True):
        width, rows = usual_width(separator)[1], lines.copy()
        close_quotes(rows, separator, more=False)
        rows = [row for row in rows if separator in row]
        found = []
        for at, row in enumerate(rows[:HEADER_WITHIN]):
            headings = _header(row, separator).headings
            named = [heading for heading in headings if column_key(heading)]
            if len(headings) >= width - 1 and len(named) > max(width // 2, 1):
                if _are_names(headings, tuple(rows[at + 1 :]), separator):
                    found.append((len(_cells(row, separator)) != width, at, named))
                elif len(_cells(row, separator)) == width:
                    break  # The samples have begun.
        if found:
            return min(found)[2]
    raise MissingColumnsError("has no row that is clearly a header")


def _are_names(headings: Sequence[str], below: tuple[str, ...], separator: str) -> bool:
    numeric, values = _contents(below, separator)
    is_new = not values & _keys(list(filter(_is_wordy, headings)))
    if numbers := [number(heading, ".") for heading in headings if _is_number(heading)]:
        # Columns may be numbered, or named by wavelengths, in even steps.
        steps = {round(after - before, 6) for before, after in pairwise(numbers)}
        return len(numbers) > 3 and len(steps) == 1 and steps.pop() > 0 and is_new
    if numeric:
        above = [headings[at] for at in numeric if at < len(headings)]
        return sum(_is_wordy(name) and not is_missing(name) for name in above) >= len(numeric) / 2
    return bool(below) and is_new


def naming_lines(lines: Cells, header: Header, required: Sequence[str]) -> list[int]:
    """Finds quickly the few lines with a column's name as a cell, for `later_header`."""
    names = [name for name in (*required, *header.headings) if _is_wordy(name)][:_MAX_WATCHED]
    letters = _letters(bytes(lines.buffers()[2] or b""))
    gap = f"[^a-z0-9{SEPARATORS}]*"
    present = [name for name in names if _letters(name.encode()) in letters]
    spellings = "|".join(gap.join(re.findall(r"[^\W_]+", name)) for name in present)
    pattern = f"(?i)(^|{_ANY_SEPARATOR}){gap}({spellings}){gap}({_UNIT})?({_ANY_SEPARATOR}|$)"
    return matching(lines, pattern) if present else []


def _letters(text: bytes) -> bytes:
    return text.translate(None, _NO_LETTERS).lower()


def later_header(
    line: str, old: Header, required: Sequence[str], opening: tuple[str, ...]
) -> tuple[Header, bool] | None:
    """The header that this line is or ends with, and whether a torn row comes before it.

    `opening` has the first few lines below the old header, which show what a row is like.
    """
    known = {column_key(name) for name in (*required, *old.headings) if _is_wordy(name)}
    separator, cells = old.separator, _cells(line, old.separator)
    if len(cells) < len(old.headings) and not any(map(_is_number, cells)):
        separator = max(separator + SEPARATORS, key=lambda s: len(known & _keys(_cells(line, s))))
        cells = _cells(line, separator)
    named = known & _keys(cells)
    if named and len(named) >= min(2, len(known) - 1):
        whole = _header(line, separator)
        if whole.is_like(old):
            return whole, False
        if rest := _after_a_torn_row(line, whole, old, required):
            return rest, True
        # One that lacks columns must have the first, as a row's values may be some columns' names.
        is_most = len(named) > max(1, len(whole.headings) / 2) and not whole.lacks(required[:1])
        has_all = len(required) > 1 and not whole.lacks(required)
        if (has_all or is_most) and not _has_readings(whole, old):
            return whole, False
    return (_header(line, separator), False) if _renames(cells, old, known, opening) else None


def _after_a_torn_row(
    line: str, whole: Header, old: Header, required: Sequence[str]
) -> Header | None:
    """A row that was cut has no line end, so the header goes on where it stopped."""
    separator = whole.separator
    again = line.find(old.headings[0], 1) if line.startswith(old.headings[0]) else -1
    if again > 0 and _header(line[again:], separator).is_like(old):
        return old  # It was the header itself that was cut.
    starts = "|".join(re.escape(heading) for heading in old.headings if heading)
    masked = separator.join(_cells(line, separator))
    start = re.search(rf'"?({starts})"?(?={re.escape(separator)})', masked)
    if not start or not (torn := line[: start.start()]):
        return None
    if torn.endswith(separator) and masked.count(separator) + 1 == len(old.headings):
        return None  # The line is a row as it stands.
    rest = _header(line[len(torn) :], separator)
    is_row = re.search(rf'(^|{_ANY_SEPARATOR})[ "+-]*\d', torn)
    fits = not rest.lacks(required) and not _has_readings(rest, old)
    return rest if fits and (is_row or whole.lacks(required)) else None


def _has_readings(new: Header, old: Header) -> bool:
    """Numbers make it a row, unless they are old headings or come with all of those."""
    numbers = [heading for heading in new.headings if _is_number(heading)]
    return bool(old.lacks(numbers) and new.lacks(list(filter(_is_wordy, old.headings))))


def _renames(cells: list[str], old: Header, known: set[str], opening: tuple[str, ...]) -> bool:
    """Whether it has names, some of them known, where the rows above have their numbers."""
    numeric, values = _contents(opening, old.separator)
    instead = [cells[at].strip(' "') for at in numeric if at < len(cells)]
    if not instead or any(map(is_missing, instead)) or any(map(_is_number, cells)):
        return False
    if len(set(instead)) < len(instead):
        return False  # as in `ERR,ERR`
    if known & _keys([*instead, *(re.sub(_UNIT, "", cell) for cell in instead)]):
        return True
    # A column `fault` may well hold the value `fault`, in a row whose sensor failed.
    kept = {key for key, was in zip(map(column_key, cells), old.names, strict=False) if key == was}
    return len(instead) > 1 and bool(kept & known - values)


@lru_cache(maxsize=4)
def _contents(lines: tuple[str, ...], separator: str) -> tuple[list[int], set[str]]:
    """The positions of the columns that mostly hold numbers, and all values."""
    rows = [_cells(line, separator) for line in lines if separator in line]
    counts = Counter(at for row in rows for at, cell in enumerate(row) if _is_number(cell))
    values = _keys([cell for row in rows for cell in row])
    return [at for at, count in counts.items() if count >= len(rows) / 2], values


def _cells(line: str, separator: str) -> list[str]:
    """A quick cut, which keeps quotes and turns the separators between them into spaces."""
    if '"' in line:
        between = re.escape(separator)
        quoted = rf'(?<![^{between}]) *"[^"]*(""[^"]*)*" *(?![^{between}])'
        line = re.sub(quoted, lambda cell: cell[0].translate(_AS_SPACES), line)
    return line.split(separator)


def _is_number(cell: str) -> bool:
    text = cell.strip(' "')
    return math.isfinite(number(text, ".")) or math.isfinite(number(text, ","))


def _header(row: str, separator: str) -> Header:
    lines = row.split("\n")
    close_quotes(lines, separator, more=False)
    groups = by_width(list(filter(None, lines[-1:])), separator)
    headings = [cell[0].as_py().strip() for _, columns in groups for cell in columns]
    while headings and not headings[-1]:
        headings.pop()
    return Header(separator, tuple(headings))


def _keys(cells: list[str]) -> set[str]:
    return set(map(column_key, cells))


def _is_wordy(name: str) -> bool:
    """A column may be named by a number, but that says nothing of a row that holds it."""
    return any(map(str.isalpha, name))


def _unspaced(name: str) -> str:
    return re.sub(r"[\s_()\[\]\ufeff]", "", folded(name))
