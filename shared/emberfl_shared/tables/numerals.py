"""Numbers as programs and spreadsheets write them. NaN is a missing one, infinity no number."""

import math
import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from emberfl_shared.tables.cells import Cells, matching
from emberfl_shared.text import is_missing

Mark = Literal[".", ","]
_TRUTHS = {"true": 1.0, "false": 0.0}
_SIGNS = re.compile(r"^'|^=\"|\"$| ?(%|°[CF]?)$| ?[$€£¥] ?")
_NEGATIVE = re.compile(r"\((.+)\)|(.+)-")  # as accounts write it
_SPACES = " '\u2019"  # between thousands
_FORMS = {
    mark: re.compile(
        rf"[-+]?((\d+|[1-9]\d{{0,2}}([{other}{_SPACES}]\d{{3}})+)([{mark}]\d*)?|[{mark}]\d+)"
        r"([eE][-+]?\d+)?"
    )
    for mark, other in (".,", ",.")
}
_TWO_WAYS = r"^[^\d.,]*[1-9]\d{0,2}[.,]\d{3}[^\d.,]*$"
_VOTERS = 100  # cells of each column


def number(text: str, mark: Mark) -> float:
    text = unicodedata.normalize("NFKC", text).strip().replace("\u2212", "-")
    if is_missing(text):
        return math.nan
    text = _SIGNS.sub("", text)
    if negative := _NEGATIVE.fullmatch(text):
        text = f"-{negative[1] or negative[2]}"
    if not _FORMS[mark].fullmatch(text):
        return _TRUTHS.get(text.lower(), math.inf)
    return float(re.sub(rf"[^-+\deE{mark}]", "", text).replace(",", "."))


def numbers(cells: Cells, mark: Mark) -> NDArray[np.float64]:
    """`number` of each cell. pyarrow reads the plain ones, which are nearly all."""
    if mark == ".":
        with suppress(pa.ArrowInvalid):
            if np.isfinite(values := pc.cast(cells, pa.float64()).to_numpy()).all():
                return np.asarray(values)
    cells = pc.ascii_trim_whitespace(cells)
    is_plain = pc.match_substring_regex(cells, rf"^-?\d+([{mark}]\d+)?([eE][-+]?\d+)?$")
    plain = cells.filter(is_plain)
    plain = plain if mark == "." else pc.replace_substring(plain, mark, ".")
    others = cells.filter(pc.invert(is_plain)).dictionary_encode()
    read = np.array([number(text, mark) for text in others.dictionary.to_pylist()])
    values, where = np.empty(len(cells)), is_plain.to_numpy(zero_copy_only=False)
    values[where] = pc.cast(plain, pa.float64()).to_numpy()
    values[~where] = read[others.indices.to_numpy()]
    return values


def mark_shown(columns: Sequence[Cells]) -> Mark | None:
    """The decimal mark with which more cells are numbers."""
    lead = 0
    for cells in filter(_has_a_mark, columns):
        shows = pc.match_substring_regex(cells, r"[.,]")
        shows = pc.and_not(shows, pc.match_substring_regex(cells, _TWO_WAYS))
        for text in cells.filter(shows).unique()[:_VOTERS].to_pylist():
            lead += math.isfinite(number(text, ".")) - math.isfinite(number(text, ","))
    return None if not lead else "." if lead > 0 else ","


def first_two_ways(cells: Cells) -> int | None:
    """The first cell whose value depends on the decimal mark, as that of `1.234` does."""
    if _has_a_mark(cells):
        for row in matching(cells, _TWO_WAYS):
            if math.isfinite(number(cells[row].as_py(), ".")):
                return row
    return None


def _has_a_mark(cells: Cells) -> bool:
    content = bytes(cells.buffers()[2] or b"")
    return b"." in content or b"," in content
