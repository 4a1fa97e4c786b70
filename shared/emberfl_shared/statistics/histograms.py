"""Histograms that need no agreed range.

A bin is 2 ** level wide and begins at a multiple of its width. Each device takes the level that
suits its own numbers, and finer bins always add up to coarser ones.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from emberfl_shared.statistics.exact_sums import Floats
from emberfl_shared.wire.statistics import GRID_BITS, SentBin

_MOST_HELD = 4096  # bins, while a device counts
_MOST_POOLED = 32
# A histogram may leave this share out: the thin tails, and bins that are too wide for the rest.
_LEFT_OUT = 0.05
_SQUEEZED = 0.1  # the share of all by which its fullest bin may grow
_CROWDED_OUT = 0.01  # in a long tail, for want of bins


@dataclass(frozen=True)
class Bins:
    level: int = -GRID_BITS
    edges: Floats = field(default_factory=lambda: np.zeros(0))  # rising
    counts: Floats = field(default_factory=lambda: np.zeros(0))

    def at(self, level: int) -> "Bins":
        """Only a level that is no finer than its own makes sense."""
        edges = np.ldexp(np.floor(np.ldexp(self.edges, -level)), level) + 0.0  # no -0.0
        starts = np.flatnonzero(np.diff(edges, prepend=-np.inf))
        return Bins(level, edges[starts], np.add.reduceat(self.counts, starts))

    def finest(self, suits: Callable[["Bins"], bool]) -> "Bins":
        """What suits at one level is taken to suit at all that are coarser."""
        levels = range(self.level, GRID_BITS)
        return self.at(self.level + bisect_left(levels, True, key=lambda n: suits(self.at(n))))

    def with_values(self, values: Floats) -> "Bins":
        edges = np.concatenate([self.edges, values])
        counts, order = np.concatenate([self.counts, np.ones(len(values))]), edges.argsort()
        merged = Bins(self.level, edges[order], counts[order]).at(self.level)
        if len(merged.edges) <= _MOST_HELD:
            return merged
        return merged.finest(lambda bins: len(bins.edges) <= _MOST_HELD)


def to_send(bins: Bins, least: int, most: int) -> list[SentBin]:
    """At most `most`, each with at least `least` numbers, so that none shows where one lies."""
    total = bins.counts.sum()
    spare = min(max(_LEFT_OUT * total, 2 * (least - 1)), total / 3)

    def fullest(candidate: Bins) -> list[int]:
        order = np.argsort(-candidate.counts, kind="stable")[:most]
        return sorted(order[candidate.counts[order] >= least].tolist())

    def suits(candidate: Bins) -> bool:
        counts = candidate.counts
        sent, allowed = counts[fullest(candidate)].sum(), counts[counts >= least].sum()
        return bool(total - sent <= spare and allowed - sent <= _CROWDED_OUT * total)

    chosen = bins.finest(suits)
    if not suits(chosen):  # A few numbers either side of 0, which no bin spans.
        return []
    return [(chosen.level, float(chosen.edges[n]), int(chosen.counts[n])) for n in fullest(chosen)]


def pooled(sent: Sequence[SentBin]) -> list[tuple[float, float, int]]:
    """The bins that are not empty, all of one width."""
    if not sent:
        return []
    levels, edges, counts = np.array(sorted(sent), np.float64).T
    level = int(levels[np.searchsorted(counts.cumsum(), (1 - _LEFT_OUT) * counts.sum())])

    def usable(at: int) -> Bins:
        order = np.flatnonzero(levels <= at)[edges[levels <= at].argsort()]
        return Bins(at, edges[order], counts[order]).at(at)

    while len((bins := usable(level)).edges) > _MOST_POOLED:
        level += 1
    if level == -GRID_BITS:
        bins = _widened(bins)
    even = bins.finest(lambda b: b.edges[-1] - b.edges[0] < math.ldexp(_MOST_POOLED, b.level))
    # A range without long gaps reads better, unless a far outlier would squeeze the rest into it.
    if even.counts.max() - bins.counts.max() <= _SQUEEZED * bins.counts.sum():
        bins = even
    width = math.ldexp(1, bins.level)
    return [
        (edge, max(edge + width, math.nextafter(edge, math.inf)), int(count))
        for edge, count in zip(bins.edges.tolist(), bins.counts.tolist(), strict=True)
    ]


def _widened(bins: Bins) -> Bins:
    """Values that repeat, such as 0, 1 and 2, get bins as wide as the gaps between them allow."""
    gap = min(np.diff(bins.edges).tolist(), default=min(abs(bins.edges[0]), 1) or 1)
    return bins.at(max(math.frexp(gap)[1] - 1, bins.level))
