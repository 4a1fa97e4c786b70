"""What the command and the dashboard show of a model's scores, for a fleet of any size."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from emberfl_shared.views.scores import RANKING, Scores
from emberfl_shared.wire.evaluation import CLASS_METRICS, NUMBER_METRICS

MATRIX_CLASSES = 12  # With more, the commonest mistakes are listed instead.
SHOWN_MISTAKES = 10
SHOWN_DEVICES = 10
_ORDER = ("accuracy", "f1", "auc", *NUMBER_METRICS, *CLASS_METRICS)


@dataclass(frozen=True)
class Matrix:
    classes: list[str]
    rows: list[list[int]]  # by true class, then by predicted one


@dataclass(frozen=True)
class Mistake:
    true: str
    predicted: str
    count: int


def ranked(names: Iterable[str]) -> list[str]:
    """Metrics' names, with those that best say how good a model is first."""
    return sorted(
        names, key=lambda n: (_ORDER.index(n) if n in _ORDER else len(_ORDER), n == "loss", n)
    )


def device_metrics(scores: Scores) -> list[str]:
    """The fleet's come first. Some devices may have others."""
    names = {name for device in scores.devices.values() for name in device.metrics}
    return ranked(scores.metrics) + ranked(names - scores.metrics.keys())


def worst_first(scores: Scores) -> list[str]:
    if scores.worst is None:
        return list(scores.devices)
    metric = scores.worst.metric
    sign = RANKING.get(metric, 1)
    return sorted(
        scores.devices,
        key=lambda name: sign * scores.devices[name].metrics.get(metric, sign * math.inf),
    )


def matrix(scores: Scores, params: Mapping[str, object]) -> Matrix | None:
    """Of the classes that occur, unless they are too many to read."""
    names = _class_names(scores, params)
    if not 0 < len(names) <= MATRIX_CLASSES:
        return None
    counts = {(true, predicted): count for true, predicted, count in scores.confusion or ()}
    rows = [[counts.get((true, predicted), 0) for predicted in names] for true in names]
    return Matrix(list(names.values()), rows)


def mistakes(scores: Scores, params: Mapping[str, object]) -> list[Mistake]:
    cells = scores.confusion or []
    names = _class_names(scores, params)
    wrong = sorted((cell for cell in cells if cell[0] != cell[1]), key=lambda cell: -cell[2])
    return [
        Mistake(names[true], names[taken], count) for true, taken, count in wrong[:SHOWN_MISTAKES]
    ]


def _class_names(scores: Scores, params: Mapping[str, object]) -> dict[int, str]:
    """From the job's classes, if it has a name for each."""
    numbers = sorted({number for cell in scores.confusion or () for number in cell[:2]})
    names = scores.classes or params.get("classes")
    if isinstance(names, list) and all(number < len(names) for number in numbers):
        return {number: str(names[number]) for number in numbers}
    return {number: str(number) for number in numbers}
