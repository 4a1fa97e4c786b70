"""Reads a table a piece at a time, and can go on from the end of any piece."""

import codecs
import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import pyarrow as pa

from emberfl_shared.errors import EmberError
from emberfl_shared.tables.cells import SEPARATORS, matching
from emberfl_shared.tables.encoding import Choice, choose_encoding
from emberfl_shared.tables.headers import (
    Header,
    MissingColumnsError,
    first_header,
    later_header,
    likely_headings,
    naming_lines,
)
from emberfl_shared.tables.rows import Rows, rows_of
from emberfl_shared.tables.tearing import close_quotes, within_cells, without_zeros

PIECE_BYTES = 1 << 20
_OPENING = 20  # lines
_BLANK = rf'^[\s\pZ"{SEPARATORS}]*$'


@dataclass(frozen=True)
class Bookmark:
    """All that the pieces read so far tell of the next."""

    encoding: Choice = field(default_factory=Choice)
    decoder: tuple[str, int] = ("", 0)  # the bytes of half a character in hex, and the byte order
    unread: str = ""  # the start of a row that goes on in the next piece
    line: int = 1  # on which that starts
    header: Header | None = None
    opening: tuple[str, ...] = ()  # the first few lines below it


def read_table(path: Path, required: Sequence[str], names: Collection[str] = ()) -> Iterator[Rows]:
    """Rows above the first header are left out. `names` are values that the table may hold."""
    bookmark = Bookmark()
    try:
        for piece in pieces_of(path):
            sections, bookmark = read_piece(piece, bookmark, required, names)
            yield from sections
    except OSError as error:
        raise EmberError(f"cannot read {path}: {error.strerror}") from None
    except EmberError as error:
        raise EmberError(f"{path} {error}") from None


def headings_of(path: Path) -> list[str]:
    piece = next(pieces_of(path))
    text, _ = _decoded(piece, Bookmark(), (), more=len(piece) == PIECE_BYTES)
    return likely_headings(without_zeros(text)[0])


def pieces_of(path: Path, first: int = 0) -> Iterator[bytes]:
    """The last is shorter than the others, if need be empty."""
    with path.open("rb") as file:
        file.seek(first * PIECE_BYTES)
        while len(piece := file.read(PIECE_BYTES)) == PIECE_BYTES:
            yield piece
        yield piece


def read_piece(
    piece: bytes, bookmark: Bookmark, required: Sequence[str], names: Collection[str]
) -> tuple[list[Rows], Bookmark]:
    more = len(piece) == PIECE_BYTES
    text, bookmark = _decoded(piece, bookmark, [*required, *names], more=more)
    lines, torn = without_zeros(text)
    unread = text[text.rfind("\n") + 1 :][-PIECE_BYTES:] if more else ""
    if more:
        lines.pop()  # It goes on in the next piece.
    start, header = 0, bookmark.header
    if header is None:
        try:
            start, header = first_header(lines, required)
        except MissingColumnsError:
            if bookmark.encoding.name is None and piece:
                raise EmberError("is not text; save it as CSV in UTF-8") from None
            raise
        start += 1
    sections, done, opening = [], start, bookmark.opening
    parts = _sections(lines, start, header, opening, required, more=more)
    for header, start, end, blanks, opening_until in parts:
        own = lines[start:end]
        unclosed, done = close_quotes(own, header.separator, more=more and end == len(lines))
        for blank in blanks:
            if not own[blank].replace(header.separator, "").replace('"', "").strip():
                own[blank] = ""
        cut = [n for n in torn if start <= n < end] + [start + n for n in unclosed]
        first = bookmark.line
        sections.append(rows_of(own[:done], first + start, header, [first + n for n in cut]))
        done += start
        opening = opening_until(done)
    unread = "\n".join([*lines[done:], unread])
    line = bookmark.line + done
    return sections, replace(bookmark, unread=unread, line=line, header=header, opening=opening)


def _decoded(
    piece: bytes, bookmark: Bookmark, names: Collection[str], *, more: bool
) -> tuple[str, Bookmark]:
    before, (pending, order) = bookmark.encoding, bookmark.decoder
    encoding = choose_encoding(piece, names, before if bookmark.header else None)
    decoder = codecs.getincrementaldecoder(encoding.name or "utf-8")("replace")
    if bookmark.header and encoding.name == before.name:
        decoder.setstate((bytes.fromhex(pending), order))
    text = bookmark.unread + decoder.decode(piece, final=not more)
    if "\r" in text:
        halved = "\r" if more and text.endswith("\r") else ""  # Its \n may start the next piece.
        text = text.removesuffix(halved).replace("\r\n", "\n").replace("\r", "\n") + halved
    left, order = decoder.getstate()
    return text, replace(bookmark, encoding=encoding, decoder=(left.hex(), order))


def _sections(
    lines: list[str],
    start: int,
    header: Header,
    carried: tuple[str, ...],
    required: Sequence[str],
    *,
    more: bool,
) -> Iterator[tuple[Header, int, int, list[int], Callable[[int], tuple[str, ...]]]]:
    """The lines under each header, which of them may be blank, and their opening up to a line.

    Empties a repeated header.
    """

    def opening_until(end: int) -> tuple[str, ...]:
        return (*carried, *lines[below : min(end, below + _OPENING - len(carried))])

    texts = pa.array(lines, pa.string())
    odd = {*matching(texts, _BLANK), *naming_lines(texts, header, required)}
    header_in = functools.cache(functools.partial(later_header, required=required))
    quoted = functools.cache(functools.partial(within_cells, lines, more=more))
    blanks, below = [], start
    for number in sorted(odd):
        if number < start:
            continue
        found = header_in(lines[number], header, opening=opening_until(number))
        if not found or (not found[1] and number in quoted(header.separator)):
            blanks.append(number - start)
            continue
        later, after_a_torn_row = found
        if not after_a_torn_row:
            lines[number] = ""
        if not later.is_like(header):
            yield header, start, number + 1, blanks, opening_until
            header, start, blanks = later, number + 1, []
        carried, below = (), number + 1
    yield header, start, len(lines), blanks, opening_until
