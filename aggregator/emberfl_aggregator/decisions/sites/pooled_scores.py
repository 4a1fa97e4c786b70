"""Several devices' evaluations as one, whose size does not grow with their number."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import accumulate, groupby
from typing import Any

from pydantic import ValidationError

from emberfl_aggregator.decisions import pooling, scoring
from emberfl_shared.wire.confusion import MAX_CELLS, Confusion
from emberfl_shared.wire.evaluation import (
    MAX_METRICS,
    MOST_NAMED,
    PREDICTIONS,
    Bin,
    Evaluation,
    Histograms,
    SiteShare,
    bin_depth,
    pool_errors,
)
from emberfl_shared.wire.protocol import Result


def pool(evaluations: Mapping[str, Evaluation], fleet: Collection[str]) -> Evaluation | None:
    """`fleet` names all the site's devices that the job is for."""
    if not evaluations:
        return None
    parts = [evaluations[name] for name in sorted(evaluations)]
    withheld = {name: why for part in parts for name, why in part.withheld.items()}
    plain: dict[str, Any] = {
        "samples": sum(part.samples for part in parts),
        "metrics": scoring.means(parts, {n for n, why in withheld.items() if why == "no_mean"}),
        "withheld": dict(list(withheld.items())[: 2 * MAX_METRICS - 1]),
        "site": share(evaluations, fleet),
    }
    confusion = pooling.pool_confusion(parts) if all(p.confusion for p in parts) else None
    if confusion and len(confusion) > MAX_CELLS:
        return _without_sums(plain, "too_many_cells")
    errors = [part.errors or [] for part in parts]
    try:
        return Evaluation(
            **plain,
            confusion=confusion,
            class_scores=_columns([part.class_scores or [] for part in parts], alike=True),
            label_scores=_columns([part.label_scores or [] for part in parts]),
            errors=[dict(pool_errors(c)) for c in pooling.columns(errors)] if all(errors) else None,
        )
    except ValidationError:
        return _without_sums(plain, "not_finite")


def share(answers: Mapping[str, Evaluation | Result], fleet: Collection[str]) -> SiteShare:
    missing, count = scoring.unheard(answers, fleet)
    devices = sum(answer.devices for answer in answers.values())
    return SiteShare(devices=devices, missing=missing[:MOST_NAMED], missing_count=count)


def pool_checks(checks: Iterable[Confusion | None]) -> Confusion | None:
    cells = pooling.add_confusions(check or [] for check in checks)
    return cells if 0 < len(cells) <= MAX_CELLS else None


def _without_sums(plain: dict[str, Any], why: str) -> Evaluation:
    return Evaluation(**plain | {"withheld": plain["withheld"] | {PREDICTIONS: why}})


def _columns(
    devices: Sequence[Sequence[Histograms]], *, alike: bool = False
) -> list[Histograms] | None:
    if not all(devices) or (alike and len(set(map(len, devices))) > 1):
        return None
    columns = pooling.columns(devices)
    depth = bin_depth(len(columns))
    return [
        Histograms(
            positive=_coarser([bin_ for part in parts for bin_ in part.positive], depth),
            negative=_coarser([bin_ for part in parts for bin_ in part.negative], depth),
            auc=pooling.auc(parts),
        )
        for parts in columns
    ]


def _coarser(bins: Sequence[Bin], depth: int) -> list[Bin]:
    """As on a device: cut by rank, finest in the tails, and a score that many share stays a tie."""
    in_order = sorted(bins, key=lambda bin_: (bin_[0] + bin_[1], bin_[0]))
    distinct = [_joined(list(same)) for _, same in groupby(in_order, key=lambda bin_: bin_[:2])]
    if len(distinct) <= 2 * depth:
        return distinct
    ranks = [0, *accumulate(count for *_, count in distinct)]
    places = [math.acos(1 - 2 * rank / ranks[-1]) * depth / math.pi for rank in ranks]

    def slot(n: int) -> tuple[int, int | None]:
        return int((places[n] + places[n + 1]) / 2), n if places[n + 1] - places[n] >= 1 else None

    runs = groupby(range(len(distinct)), key=slot)
    return [_joined([distinct[n] for n in run]) for _, run in runs]


def _joined(bins: Sequence[Bin]) -> Bin:
    lows, highs, counts = zip(*bins, strict=True)
    return min(lows), max(highs), sum(counts)
