"""The fleet's scores, from what each device measured.

A figure is the fleet's only if it rests on every scored device. Any other is withheld, with why.
"""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence

from emberfl_aggregator.decisions import pooling
from emberfl_shared.views.scores import (
    MAX_DEVICES,
    MAX_SHOWN_CELLS,
    RANKING,
    DeviceScore,
    Scores,
    WorstSite,
)
from emberfl_shared.wire.confusion import MAX_COUNT, Confusion
from emberfl_shared.wire.evaluation import MAX_METRICS, PREDICTIONS, REASONS, Evaluation
from emberfl_shared.wire.protocol import Result

MAX_NAMES = 2 * MAX_METRICS  # Devices need not report the same ones.
NAMED_DEVICES = 3
_UNDEFINED = {
    "auc": "it needs samples of at least two classes, scored alike by every device",
    "r2": "it needs at least two samples, and sums that do not overflow",
}


def score(number: int, evaluations: Mapping[str, Evaluation], fleet: Iterable[str]) -> Scores:
    """Of round `number`'s model. `fleet` names all the job's devices, scored or not."""
    reports = dict(sorted(evaluations.items()))
    kind = pooling.kind_of(reports.values())
    summed = {name: e for name, e in reports.items() if kind and pooling.has_sums(e, kind)}
    is_whole = len(summed) == len(reports)
    # What one device finds to be no mean is none on the others, whose samples did not show it.
    no_means = {n for e in reports.values() for n, why in e.withheld.items() if why == "no_mean"}
    averaged = means(list(reports.values()), no_means)
    exact = pooling.pooled(list(summed.values()), kind) if kind and is_whole else {}
    metrics = exact | averaged

    expected = pooling.METRICS[kind] if kind else ()
    told = {name for e in reports.values() for name in (*e.metrics, *e.withheld)}
    names = list(dict.fromkeys([*expected, *metrics, *sorted(told)]))[:MAX_NAMES]
    own = {}
    for device, report in reports.items():
        figures = {n: v for n, v in report.metrics.items() if n not in no_means}
        if kind and device in summed:
            sums = pooling.pooled([report], kind)
            figures = sums | {
                n: v for n, v in figures.items() if n in averaged or n not in expected
            }
        own[device] = {name: figures[name] for name in names if name in figures}

    lacking = [name for name in names if name not in metrics and not (kind and name == PREDICTIONS)]
    metric, ranked = _ranked(own)
    confusion = pooling.pool_confusion(summed.values()) if kind == "classes" and is_whole else []
    missing, missing_count = unheard(reports, fleet)
    return Scores(
        round=number,
        samples=sum(report.samples for report in reports.values()),
        metrics={name: metrics[name] for name in names if name in metrics},
        withheld={name: _why(name, reports, own, name in expected, is_whole) for name in lacking},
        devices={
            name: DeviceScore(
                samples=reports[name].samples, metrics=own[name], devices=reports[name].devices
            )
            for name in sorted(ranked[:MAX_DEVICES])
        },
        device_count=sum(report.devices for report in reports.values()),
        worst=(
            WorstSite(device=ranked[0], metric=metric, value=own[ranked[0]][metric])
            if metric
            else None
        ),
        missing=missing[:MAX_DEVICES],
        missing_count=missing_count,
        confusion=_fullest(confusion) or None,
        confusion_cells=len(confusion),
    )


def unheard(
    answers: Mapping[str, Evaluation | Result], fleet: Iterable[str]
) -> tuple[list[str], int]:
    """Names, and how many there are. A site's device goes by `SITE/DEVICE`."""
    own = set(fleet) - answers.keys()
    sites = {name: e.site for name, e in answers.items() if e.site}
    below = (f"{name}/{device}" for name, site in sites.items() for device in site.missing)
    return sorted([*own, *below]), len(own) + sum(site.missing_count for site in sites.values())


def score_sum(
    number: int, pooled: Evaluation, scored: Collection[str], fleet: Iterable[str]
) -> Scores:
    """From the masked sum of the `scored` devices' evaluations."""
    missing = sorted(set(fleet).difference(scored))
    counts = {"device_count": len(scored), "missing_count": len(missing)}
    scores = without_devices(score(number, {"some devices": pooled}, ()))
    return scores.model_copy(update={"missing": missing[:MAX_DEVICES], **counts})


def without_devices(scores: Scores) -> Scores:
    """Under [privacy]. Noise may have taken the accuracy out of its range."""
    metrics = dict(scores.metrics)
    if "accuracy" in metrics:
        metrics["accuracy"] = min(max(metrics["accuracy"], 0.0), 1.0)
    return scores.model_copy(update={"metrics": metrics, "devices": {}, "worst": None})


def means(reports: Sequence[Evaluation], no_means: set[str]) -> dict[str, float]:
    total = sum(report.samples for report in reports)
    found = {
        name: sum(report.metrics[name] * (report.samples / total) for report in reports)
        for name in sorted(reports[0].metrics.keys() - no_means if reports else ())
        if all(name in report.metrics for report in reports)
    }
    return {name: mean for name, mean in found.items() if math.isfinite(mean)}


def _ranked(own: Mapping[str, Mapping[str, float]]) -> tuple[str | None, list[str]]:
    """The metric that two or more devices can be compared by, and all devices, the worst first."""
    for metric, sign in RANKING.items():
        values = {device: sign * has[metric] for device, has in own.items() if metric in has}
        if len(values) > 1:
            return metric, sorted(own, key=lambda device: values.get(device, math.inf))
    return None, list(own)


def _why(
    name: str,
    reports: Mapping[str, Evaluation],
    own: Mapping[str, Mapping[str, float]],
    is_from_sums: bool,
    is_whole: bool,
) -> str:
    key = PREDICTIONS if is_from_sums and not is_whole else name
    reasons = {device: e.withheld[key] for device, e in reports.items() if key in e.withheld}
    is_told = not {"too_many_classes", "too_many_cells", "too_close"}.isdisjoint(reasons.values())
    if is_from_sums and is_whole and not is_told:
        return _UNDEFINED.get(name, "its sums overflow")
    if "no_mean" in reasons.values():
        return REASONS["no_mean"]
    if reasons:
        reason = next(iter(reasons.values()))
        return f"on {_listed([d for d in reasons if reasons[d] == reason])}, {REASONS[reason]}"
    if silent := [device for device in reports if name not in own[device]]:
        return f"{_listed(silent)} did not report it, so it is known for only some devices"
    return "its sums overflow"


def _listed(devices: Sequence[str]) -> str:
    more = len(devices) - NAMED_DEVICES
    return ", ".join(devices[:NAMED_DEVICES]) + (f" and {more:,} more" if more > 0 else "")


def _fullest(cells: Confusion) -> Confusion:
    kept = sorted(cells, key=lambda cell: -cell[2])[:MAX_SHOWN_CELLS]
    return sorted((true, predicted, min(count, MAX_COUNT)) for true, predicted, count in kept)
