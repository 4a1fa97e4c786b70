"""An evaluation as sections whose shapes follow from the task alone, and back from their sums."""

import math
from collections.abc import Iterable, Mapping, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from emberfl_shared.privacy.envelopes import digest_of
from emberfl_shared.privacy.figures import Figures, as_reals, counts, from_moments, moments, reals
from emberfl_shared.privacy.sections import Vector
from emberfl_shared.tensors import Array
from emberfl_shared.wire.confusion import MAX_CELLS
from emberfl_shared.wire.evaluation import Errors, Evaluation, Histograms, Reason

SCORES, RIVAL = "scores/", "rival/"
MOST_TIES = 0.2  # the share of pairs within one bin, beyond which an AUC is withheld
_OF_CONFUSION = ("f1", "precision", "recall")
_HISTOGRAMS = ("class_scores", "label_scores")


def sections_of(
    evaluation: Evaluation, rival: Evaluation | None = None
) -> tuple[Vector, dict[str, Reason]]:
    """With what is withheld.

    The names begin with the evaluation's form. Were accuracy summed over four devices and the
    confusion matrix over three of them, the fourth's accuracy would be the difference. So a
    rival's scores are part of the form, and rest on the same devices.
    """
    form = digest_of(*_form(evaluation), *(_form(rival) if rival else ()))
    prefix = f"{SCORES}{form[:4].hex()}/"
    vector, withheld = _sections(evaluation, prefix)
    return vector | (_sections(rival, prefix + RIVAL)[0] if rival else {}), withheld


def _form(evaluation: Evaluation) -> tuple[object, ...]:
    outputs = len(evaluation.errors or [])
    return sorted(evaluation.metrics), outputs, 0 if outputs else _classes(evaluation)


def _sections(evaluation: Evaluation, prefix: str) -> tuple[Vector, dict[str, Reason]]:
    classes, errors = _classes(evaluation), evaluation.errors or []
    withheld = dict(evaluation.withheld)
    vector = counts(f"{prefix}samples", [evaluation.samples])
    for name, mean in evaluation.metrics.items():
        vector |= reals(f"{prefix}mean/{name}", [Fraction(mean) * evaluation.samples])
    if errors:
        sums: list[list[float | Fraction]] = [
            [*moments(e.count, e.target_mean, e.target_squares), e.squared, e.absolute]
            for e in errors
        ]
        vector |= reals(f"{prefix}errors", (value for column in sums for value in column))
    if classes:
        cells = [0] * classes**2
        for true, predicted, count in evaluation.confusion or ():
            cells[true * classes + predicted] = count
        vector |= counts(f"{prefix}confusion", cells)
    elif evaluation.confusion:
        withheld |= {n: "too_many_classes" for n in _OF_CONFUSION if n not in evaluation.metrics}
    for field in _HISTOGRAMS:
        if (columns := getattr(evaluation, field)) and (classes or field == "label_scores"):
            edges = _edges(len(columns), classes if field == "class_scores" else None)
            vector |= counts(f"{prefix}{field}/{len(columns)}", _binned(columns, edges))
    return vector, withheld


def pooled(sums: Figures, withheld: Mapping[str, Reason]) -> Evaluation:
    """From the sums of one form, named without its prefix. Raises ValueError if they are forged."""
    samples, reasons = sums["samples"][0], dict(withheld)
    fields: dict[str, Any] = {}
    metrics = {}
    for name, values in sums.items():
        field, _, rest = name.partition("/")
        if field == "mean":
            metrics[rest] = float(as_reals(values)[0] / max(samples, 1))
        elif field == "errors":
            fields[field] = _errors(as_reals(values))
        elif field == "confusion":
            classes = math.isqrt(len(values))
            cells = [(*divmod(cell, classes), count) for cell, count in enumerate(values) if count]
            if len(cells) <= MAX_CELLS:
                fields[field] = cells
            else:
                reasons |= dict.fromkeys((*_OF_CONFUSION, "auc"), "too_many_cells")
        elif field in _HISTOGRAMS:
            areas = [_area(*column) for column in np.reshape(values, (int(rest), 2, -1))]
            if max(ties for _, ties in areas) > MOST_TIES:
                reasons["auc"] = "too_close"
            else:
                fields[field] = [Histograms(positive=[], negative=[], auc=a) for a, _ in areas]
    reasons = {name: why for name, why in reasons.items() if name not in metrics}
    return Evaluation(samples=samples, metrics=metrics, withheld=reasons, **fields)


def _classes(evaluation: Evaluation) -> int:
    """The model's number, or 0 if it is unknown. The device's own would show in the size."""
    if not (evaluation.confusion and evaluation.class_scores):
        return 0
    classes = max(len(evaluation.class_scores), 2)
    return classes if all(max(cell[:2]) < classes for cell in evaluation.confusion) else 0


def _edges(columns: int, classes: int | None) -> Array:
    """Finest around a guess. A label's score may be a probability, or its logit."""
    logits = np.sinh(np.linspace(-4.9, 4.9, max(40, round(512 / math.sqrt(columns))))) / 2
    probabilities = 1 / (1 + np.exp(math.log((classes or 2) - 1) - logits))
    return probabilities if classes else np.sort(np.append(logits, probabilities))


def _binned(columns: Iterable[Histograms], edges: Array) -> list[int]:
    binned = []
    for bins in (side for column in columns for side in (column.positive, column.negative)):
        lows, highs, samples = np.reshape(bins, (-1, 3)).T
        places = np.searchsorted(edges, lows / 2 + highs / 2)
        binned += np.bincount(places, samples, len(edges) + 1).astype(np.int64).tolist()
    return binned


def _area(positive: Array, negative: Array) -> tuple[float | None, float]:
    """The AUC, and the share of pairs whose order is lost. In the end bins scores are 0 or 1."""
    positive, negative = positive.astype(np.float64), negative.astype(np.float64)
    if not (pairs := positive.sum() * negative.sum()):
        return None, 0.0
    area = (positive * (negative.cumsum() - negative / 2)).sum() / pairs
    return min(float(area), 1.0), float((positive * negative)[1:-1].sum() / pairs)


def _errors(sums: Sequence[Fraction]) -> list[Errors]:
    columns = []
    for at in range(0, len(sums), 5):
        count, mean, squares = from_moments(sums[at : at + 3])
        squared, absolute = map(float, sums[at + 3 : at + 5])
        columns.append(
            Errors(
                count=count,
                target_mean=mean,
                target_squares=squares,
                squared=squared,
                absolute=absolute,
            )
        )
    return columns
