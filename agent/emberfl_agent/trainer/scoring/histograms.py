"""Gathers one class's scores in bounded memory, and bins them so that AUC can be pooled."""

from collections.abc import Sequence
from decimal import ROUND_CEILING, ROUND_FLOOR, Context, Decimal

import numpy as np
from numpy.typing import NDArray

from emberfl_shared.wire.evaluation import Bin, Histograms, bin_depth

Floats = NDArray[np.float64]

KEPT_SCORES = 1 << 12  # Four times as many are thinned to this.
# The ends of bins are rounded outwards, to about this share of the scores' spread. Coarser ends
# would leave the order of two devices' scores open too often for an AUC within 0.002.
ROUNDING = 1e-4
_DECIMALS = Context(prec=40)


class Ranked:
    """Distinct scores in order, and how many samples each stands for."""

    def __init__(self) -> None:
        self.values: Floats = np.empty(0)
        self.counts: Floats = np.empty(0)
        self._offsets = np.random.default_rng(0)

    def add(self, values: Floats, counts: Floats | None = None) -> None:
        weights = np.append(self.counts, np.ones(len(values)) if counts is None else counts)
        self.values, places = np.unique(np.append(self.values, values), return_inverse=True)
        self.counts = np.bincount(places, weights).astype(np.float64)
        if len(self.values) > 4 * KEPT_SCORES:
            self._thin()

    def _thin(self) -> None:
        """A random score stands for each run of ranks. The middle one would drift over time."""
        ends = self.counts.cumsum()
        edges = np.linspace(0, ends[-1], KEPT_SCORES + 1).round()
        widths = np.diff(edges)
        ranks = edges[:-1] + np.floor(self._offsets.random(KEPT_SCORES) * widths)
        picked = self.values[np.searchsorted(ends, ranks, side="right")]
        self.values, self.counts = np.empty(0), np.empty(0)
        self.add(picked, widths)


class Column:
    def __init__(self) -> None:
        self.positive, self.negative = Ranked(), Ranked()

    def add(self, scores: Floats, labels: NDArray[np.generic]) -> None:
        self.positive.add(scores[labels == 1])
        self.negative.add(scores[labels == 0])

    def absorb(self, other: "Column") -> None:
        self.positive.add(other.positive.values, other.positive.counts)
        self.negative.add(other.negative.values, other.negative.counts)


def histograms(columns: Sequence[Column]) -> list[Histograms]:
    depth = bin_depth(len(columns))
    return [
        Histograms(
            positive=_bins(column.positive, column.negative, depth),
            negative=_bins(column.negative, column.positive, depth),
            auc=_auc(column.positive, column.negative),
        )
        for column in columns
    ]


def _auc(positive: Ranked, negative: Ranked) -> float | None:
    if not (pairs := positive.counts.sum() * negative.counts.sum()):
        return None
    below = np.append(0, negative.counts.cumsum())
    beaten = below[np.searchsorted(negative.values, positive.values, side="left")]
    beaten_or_tied = below[np.searchsorted(negative.values, positive.values, side="right")]
    return min(1.0, float(positive.counts @ (beaten + beaten_or_tied) / 2 / pairs))


def _bins(side: Ranked, other: Ranked, depth: int) -> list[Bin]:
    """At most 2 x `depth` bins, cut by rank, and finest in the tails, where classes overlap."""
    if not len(side.values):
        return []
    shares = np.append(0, side.counts.cumsum()) / side.counts.sum()
    places = np.arccos(1 - 2 * shares) * (depth / np.pi)
    alone = np.diff(places) >= 1  # A score that many share must stay a tie.
    slots = np.floor((places[:-1] + places[1:]) / 2)
    firsts = np.flatnonzero(np.append(True, (np.diff(slots) > 0) | alone[:-1] | alone[1:]))
    lows, highs = side.values[firsts], side.values[np.append(firsts[1:], len(slots)) - 1]
    # Probabilities crowd towards 0 and 1, on other devices if not on this one.
    scores = np.unique(np.concatenate([side.values, other.values, [0, 1]]))
    gaps = np.diff(scores)
    room = np.minimum(np.append(np.inf, gaps), np.append(gaps, np.inf))
    room *= min(1, ROUNDING * len(scores))
    low_room, high_room = room[np.searchsorted(scores, lows)], room[np.searchsorted(scores, highs)]
    counts = np.add.reduceat(side.counts, firsts)
    return [
        (_rounded(low, below, ROUND_FLOOR), _rounded(high, above, ROUND_CEILING), int(count))
        for low, below, high, above, count in zip(
            lows, low_room, highs, high_room, counts, strict=True
        )
    ]


def _rounded(score: float, room: float, direction: str) -> float:
    """To a decimal place, which is short in JSON."""
    if not room:
        return float(score)
    place = Decimal(1).scaleb(Decimal(room).adjusted())
    return float(Decimal(score).quantize(place, direction, _DECIMALS))
