"""Aligned columns. Long lists are padded here, as rich takes a millisecond for each row."""

import textwrap
from collections.abc import Iterable, Sequence

from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

from emberfl_cli.render.console import Tinted, one_line, out, paint
from emberfl_shared.text import printable

Cell = str | Tinted | None
GAP = 2
NARROWEST_WRAP = 24


def table(headings: Sequence[str], rows: Iterable[Sequence[Cell]]) -> list[str]:
    """In a pipe each row is a line, with every column. A terminal is spared the empty ones."""
    columns = list(zip([Tinted(heading, "bold") for heading in headings], *rows, strict=True))
    if out.is_terminal:
        columns = [cells for cells in columns if any(cells[1:])]
    return _aligned(columns) if columns else []


def facts(pairs: Iterable[tuple[str, Cell]]) -> list[str]:
    """A line for each fact that has a value."""
    return _aligned(
        list(zip(*((f"{name}:", value) for name, value in pairs if value), strict=True))
    )


def section(lines: list[str], title: str = "") -> list[str]:
    """Set off from what is above it, unless it is empty."""
    if lines and title:
        return ["", paint(title, "bold"), *lines]
    return ["", *lines] if lines else []


def figures(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Many narrow columns. A terminal that lacks room wraps their words, and drops nothing."""
    grid = Table(box=None, pad_edge=False, collapse_padding=True, padding=(0, 2))
    rows = [list(map(printable, row)) for row in (headings, *rows)]
    for column in zip(*rows, strict=True):
        words = (word for cell in column for word in cell.split())
        widest = max(map(len, words), default=0)
        grid.add_column(Text(column[0]), justify="right", overflow="fold", min_width=widest)
    for row in rows[1:]:
        grid.add_row(*map(Text, row))
    (out if out.is_terminal else Console(width=10_000)).print(grid, crop=False)


def _tinted(cell: Cell) -> Tinted:
    text, colour = cell if isinstance(cell, Tinted) else (cell, None)
    return Tinted(one_line(text or "-"), colour)


def _aligned(columns: Sequence[Sequence[Cell]]) -> list[str]:
    """A column holds few distinct values, so each is laid out once."""
    padded, indent = [], 0
    for cells in columns[:-1]:
        shown = {cell: _tinted(cell) for cell in set(cells)}
        width = max(cell_len(tinted.text) for tinted in shown.values()) + GAP
        laid_out = {
            cell: paint(*tinted) + " " * (width - cell_len(tinted.text))
            for cell, tinted in shown.items()
        }
        padded.append([laid_out[cell] for cell in cells])
        indent += width
    room = out.width - indent if out.is_terminal else 0
    last = {cell: _wrapped(_tinted(cell), room, indent) for cell in set(columns[-1])}
    return list(map("".join, zip(*padded, [last[cell] for cell in columns[-1]], strict=True)))


def _wrapped(cell: Tinted, room: int, indent: int) -> str:
    if not NARROWEST_WRAP <= room < len(cell.text):
        return paint(*cell)
    pieces = textwrap.wrap(cell.text, room, break_on_hyphens=False)
    return ("\n" + " " * indent).join(paint(piece, cell.colour) for piece in pieces)
