"""Counts one device's values, and leaves out whatever would give a sample away."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from emberfl_shared.errors import EmberError
from emberfl_shared.statistics import exact_sums, histograms
from emberfl_shared.statistics.exact_sums import Floats
from emberfl_shared.text import usual_spellings
from emberfl_shared.wire.statistics import (
    MAX_BINS,
    MAX_COLUMNS,
    MAX_LABELS,
    MAX_NAME_BYTES,
    ColumnSums,
    DataReport,
)

_MOST_BINS = 4096  # in one report
MOST_WHOLE = 100  # distinct whole numbers that may as well be labels
_MOST_HELD = 5 * MAX_LABELS  # distinct labels of one column; any later ones count as rare
# Control characters, halves of characters, and what stands where a power cut tore one.
_UNFIT = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff\ufffd]")


class ColumnCounter:
    """Takes a column's values a piece at a time, in bounded memory.

    Whole numbers may be classes or codes, so they can be given as labels too.
    """

    def __init__(self, name: str, width: int = 0, place: int = 0) -> None:
        if not is_fit_to_name(name):
            raise EmberError(f"a name must be printable, and 1 to {MAX_NAME_BYTES} bytes: {name!r}")
        self.name, self.width, self.place = name, width, place
        self.missing = self.numbers = self.labelled = 0
        self.labels: Counter[str] = Counter()
        self._total = self._squares = 0
        self._bins = histograms.Bins()

    def add_numbers(self, values: Floats) -> None:
        kept = exact_sums.on_grid(values)
        total, squares = exact_sums.sums_of(kept)
        self.missing, self.numbers = (
            self.missing + len(values) - len(kept),
            self.numbers + len(kept),
        )
        self._total, self._squares = self._total + total, self._squares + squares
        self._bins = self._bins.with_values(kept)

    def add_labels(self, counts: Mapping[str, int]) -> None:
        for label, count in counts.items():
            self.labelled += count
            if label in self.labels or len(self.labels) < _MOST_HELD:
                self.labels[label] += count

    def sums(self, min_samples: int, most_bins: int, most_labels: int) -> ColumnSums:
        known = ColumnSums(name=self.name, width=self.width, place=self.place)
        present, least = self.numbers or self.labelled, rare_below(min_samples)
        if present < min_samples:
            told = {"withheld": 1} if present else {"missing": self.missing}
            return known.model_copy(update=told)
        is_by_name = self.labelled == present and not (
            self.numbers and len(self.labels) > MOST_WHOLE
        )
        labels = self.labels if is_by_name else Counter()
        named = [(x, n) for x, n in labels.most_common() if n >= least and is_fit_to_name(x)]
        figures = {
            "missing": self.missing,
            "present": present,
            "numbers": self.numbers,
            "labelled": present if is_by_name else 0,
            "total": self._total,
            "squares": self._squares,
            "bins": histograms.to_send(self._bins, least, most_bins) if self.numbers else [],
            "labels": dict(sorted(named[:most_labels])),
        }
        return known.model_copy(update=figures)


def rare_below(min_samples: int) -> int:
    """A label or a bin with fewer samples than this stays on the device."""
    return (min_samples + 1) // 2


def is_fit_to_name(text: str) -> bool:
    return not _UNFIT.search(text) and 0 < len(text.encode()) <= MAX_NAME_BYTES


def under_usual_spellings(counts: Counter[str]) -> Counter[str]:
    usual, merged = usual_spellings(Counter(dict(sorted(counts.items())))), Counter[str]()
    for label, count in counts.items():
        merged[usual[label]] += count
    return merged


def require_few_columns(count: int) -> None:
    if count > MAX_COLUMNS:
        raise EmberError(
            f"there are {count:,} values to a sample, and the limit is {MAX_COLUMNS:,}"
        )


def report(samples: int, columns: Sequence[ColumnCounter], min_samples: int) -> DataReport:
    require_few_columns(len(columns))
    most_bins = min(MAX_BINS, _MOST_BINS // max(len(columns), 1))
    most_labels = _even_share(MAX_LABELS, (len(column.labels) for column in columns))
    sums = [column.sums(min_samples, most_bins, most_labels) for column in columns]
    return DataReport(samples=samples, columns=sums)


def _even_share(room: int, wanted: Iterable[int]) -> int:
    """The most that any one gets, when those that want less leave the rest to the others."""
    rising = sorted(wanted)
    for served, count in enumerate(rising):
        if count * (len(rising) - served) > room:
            return room // (len(rising) - served)
        room -= count
    return max(rising, default=0)
