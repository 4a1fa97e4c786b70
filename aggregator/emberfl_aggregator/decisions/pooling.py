"""Metrics from devices' sums, defined as scikit-learn defines them on the samples themselves."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Literal, TypeVar

import numpy as np

from emberfl_shared.wire.confusion import Confusion
from emberfl_shared.wire.evaluation import (
    CLASS_METRICS,
    NUMBER_METRICS,
    Bin,
    Errors,
    Evaluation,
    Histograms,
    pool_errors,
)

ColumnT = TypeVar("ColumnT")
Kind = Literal["classes", "labels", "numbers"]
METRICS: dict[Kind, tuple[str, ...]] = {
    "classes": CLASS_METRICS,
    "labels": ("auc",),
    "numbers": NUMBER_METRICS,
}


def has_sums(evaluation: Evaluation, kind: Kind) -> bool:
    sums = {
        "classes": evaluation.confusion,
        "labels": evaluation.label_scores,
        "numbers": evaluation.errors,
    }
    return bool(sums[kind])


def kind_of(evaluations: Iterable[Evaluation]) -> Kind | None:
    """The narrowest reading that most devices' samples allow: all, unless a report is wrong."""
    reports = [e for e in evaluations if any(has_sums(e, kind) for kind in METRICS)]
    if not reports:
        return None
    return max(METRICS, key=lambda kind: sum(has_sums(report, kind) for report in reports))


def pooled(evaluations: Sequence[Evaluation], kind: Kind) -> dict[str, float]:
    """Those that are defined on these samples. Every evaluation has sums of that kind."""
    if kind == "numbers":
        metrics = _of_errors([e.errors or [] for e in evaluations])
    elif kind == "labels":
        metrics = _of_histograms([e.label_scores or [] for e in evaluations])
    else:
        metrics = _of_confusion(pool_confusion(evaluations))
        if len({len(e.class_scores or ()) for e in evaluations}) == 1:
            metrics |= _of_histograms([e.class_scores or [] for e in evaluations])
    return {name: value for name, value in metrics.items() if math.isfinite(value)}


def pool_confusion(evaluations: Iterable[Evaluation]) -> Confusion:
    return add_confusions(evaluation.confusion or [] for evaluation in evaluations)


def add_confusions(confusions: Iterable[Confusion]) -> Confusion:
    cells: Counter[tuple[int, int]] = Counter()
    for confusion in confusions:
        for true, predicted, count in confusion:
            cells[true, predicted] += count
    return [(*cell, count) for cell, count in sorted(cells.items())]


def _of_confusion(cells: Confusion) -> dict[str, float]:
    held, named, right = Counter[int](), Counter[int](), Counter[int]()
    for true, predicted, count in cells:
        held[true] += count
        named[predicted] += count
        right[true] += count * (true == predicted)
    classes = sorted(held.keys() | named.keys())
    return {
        "accuracy": right.total() / held.total(),
        "f1": _mean([2 * right[c] / (held[c] + named[c]) for c in classes]),
        "precision": _mean([right[c] / (named[c] or 1) for c in classes]),
        "recall": _mean([right[c] / (held[c] or 1) for c in classes]),
    }


def _of_errors(devices: Sequence[Sequence[Errors]]) -> dict[str, float]:
    outputs = [pool_errors(column) for column in columns(devices)]
    return {
        "rmse": _mean([math.sqrt(column.squared / column.count) for column in outputs]),
        "mae": _mean([column.absolute / column.count for column in outputs]),
        "r2": _mean([_r2(column) for column in outputs]),
    }


def _r2(sums: Errors) -> float:
    if sums.count < 2 or not math.isfinite(sums.target_squares):
        return math.nan
    return (
        1 - sums.squared / sums.target_squares if sums.target_squares else float(not sums.squared)
    )


def _of_histograms(devices: Sequence[Sequence[Histograms]]) -> dict[str, float]:
    areas = [area for column in columns(devices) if (area := auc(column)) is not None]
    return {"auc": _mean(areas)} if areas else {}


def auc(parts: Sequence[Histograms]) -> float | None:
    """Two scores whose bins overlap count as a tie."""
    if len(parts) == 1:
        return parts[0].auc
    positive = [bin_ for part in parts for bin_ in part.positive]
    negative = [bin_ for part in parts for bin_ in part.negative]
    if not positive or not negative:
        return None
    return (1 + _share_above(positive, negative) - _share_above(negative, positive)) / 2


def _share_above(upper: list[Bin], lower: list[Bin]) -> float:
    """Of all pairs of samples, those in which the first one's bin lies wholly above."""
    lows, _, counts = np.array(upper, dtype=np.float64).T
    _, highs, others = np.array(lower, dtype=np.float64).T
    order = np.argsort(highs, kind="stable")
    below = np.append(0, others[order].cumsum())
    beaten = below[np.searchsorted(highs[order], lows)] / below[-1]
    return min(1.0, float((counts * beaten).sum() / counts.sum()))


def columns(devices: Sequence[Sequence[ColumnT]]) -> list[Sequence[ColumnT]]:
    """Each output's parts. Sequences of several lengths are all one output."""
    if len({len(own) for own in devices}) == 1:
        return list(zip(*devices, strict=True))
    return [[column for own in devices for column in own]]


def _mean(values: Sequence[float]) -> float:
    return sum(values) / len(values)
