"""Whether a new model may replace the promoted one, by their scores on the same samples."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from emberfl_aggregator.decisions import labels, scoring
from emberfl_shared.display.figures import digits_for
from emberfl_shared.promote_settings import SIGNS, Promote
from emberfl_shared.views.models import Verdict
from emberfl_shared.views.scores import Scores
from emberfl_shared.wire.confusion import Confusion
from emberfl_shared.wire.evaluation import REASONS, Evaluation

# A score is much worse if it has lost so many points, or for an error, so much of itself.
MUCH_POINTS, MUCH_SHARE = 0.1, 0.25
SURE_SAMPLES = 100  # With fewer, chance does more, and those margins widen to match.
FEWEST_OF_CLASS = 10
GUESSING_R2 = 0.05  # Always naming the mean gives 0.
_BY_CLASS = ("f1", "precision", "recall")
NO_VALIDATION = (
    "if_better needs validation data, and no device has scored the model; give the task a "
    "validation_dataset, or leave if_better out"
)


class Pair(NamedTuple):
    new: Evaluation
    promoted: Evaluation


class Before(NamedTuple):
    """How the promoted model did when it was first scored."""

    metrics: Mapping[str, float]
    confusion: Confusion | None


class Judgement(NamedTuple):
    verdict: Verdict
    promoted: Scores  # on today's samples
    trouble: str | None  # if that has fallen


def why_unfit(metric: str, scores: Scores | None) -> str | None:
    """Why no run of this task could ever pass."""
    if scores is None:
        return NO_VALIDATION
    if scores.withheld.get(metric) == REASONS["no_mean"]:
        return f"if_better cannot go by {metric!r}: {REASONS['no_mean']}"
    if metric not in scores.metrics and metric not in scores.withheld:
        given = ", ".join(scores.metrics)
        return (
            f"if_better names the metric {metric!r}, which the task does not give; it has {given}"
        )
    return None


def judge(rule: Promote, sites: Mapping[str, Pair], before: Before, devices: int) -> Judgement:
    """Under secure aggregation, the one site is the sum of that many `devices`."""
    metric = str(rule.if_better)
    new = scoring.score(0, {site: pair.new for site, pair in sites.items()}, ())
    old = scoring.score(0, {site: pair.promoted for site, pair in sites.items()}, ())
    ours, theirs, was = (
        metrics.get(metric) for metrics in (new.metrics, old.metrics, before.metrics)
    )
    trouble = None
    if was is not None and theirs is not None and _is_much_worse(rule, theirs, was, old.samples):
        then, now = _figures(was, theirs)
        trouble = f"its {metric} has fallen from {then} to {now} on new data"

    if ours is None or theirs is None:
        why = (new if ours is None else old).withheld.get(metric, "the task does not give it")
        ships, reason = False, f"there is no {metric} to compare: {why}"
    else:
        is_better = rule.sign * (ours - theirs) > 0
        doubt = _why_renumbered(sites, old, before)
        if is_better and not doubt:
            doubt = _why_guessing(new) if trouble else None
            doubt = doubt or (_worst_site(rule, sites, theirs) if len(sites) > 1 else None)
        shown, against = _figures(ours, theirs)
        compared = "beats" if is_better else "does not beat"
        reason = f"{metric} {shown} {compared} the promoted model's {against}"
        reason += f", {'but' if is_better else 'and'} {doubt}" if doubt else ""
        ships = is_better and not doubt
    verdict = Verdict(
        ships=ships, reason=reason, new=ours, promoted=theirs, samples=new.samples, devices=devices
    )
    return Judgement(verdict, old, trouble)


def _why_renumbered(sites: Mapping[str, Pair], old: Scores, before: Before) -> str | None:
    each = {f" of {site}": pair.promoted.confusion for site, pair in sites.items()}
    for whose, confusion in ({"": old.confusion} | each).items():
        if confusion and (why := labels.why_renumbered(confusion, before.confusion)):
            return f"the validation labels{whose} look renumbered: {why}"
    return None


def _why_guessing(new: Scores) -> str | None:
    """On random labels both models are useless, and either may be ahead."""
    if new.confusion:
        is_useful = labels.beats_guessing(new.confusion)
    else:
        is_useful = new.metrics.get("r2", 1) > GUESSING_R2
    return None if is_useful else "it does no better than guessing, so the labels may be ruined"


def _worst_site(rule: Promote, sites: Mapping[str, Pair], usual: float) -> str | None:
    falls = []
    for site, pair in sites.items():
        ours, theirs = (_of_site(str(rule.if_better), report) for report in pair)
        if ours is None or theirs is None:
            continue
        if _is_much_worse(rule, ours, theirs, pair.new.samples, usual):
            falls.append((rule.sign * (ours - theirs), site, *_figures(ours, theirs)))
    if not falls:
        return None
    _, site, shown, against = min(falls)
    others = f", and on {len(falls) - 1:,} more" * (len(falls) > 1)
    return f"it is much worse on {site} ({shown} against {against}){others}"


def _of_site(metric: str, report: Evaluation) -> float | None:
    """One stray guess at a class that a site hardly has would sink an average over all classes."""
    if metric not in _BY_CLASS or not report.confusion:
        return scoring.score(0, {"site": report}, ()).metrics.get(metric)
    held, named, right = Counter[int](), Counter[int](), Counter[int]()
    for true, predicted, count in report.confusion:
        held[true] += count
        named[predicted] += count
        right[true] += count * (true == predicted)
    if not (classes := [c for c in held if held[c] >= FEWEST_OF_CLASS]):
        return right.total() / held.total()
    recall_share = {"f1": 0.5, "precision": 0, "recall": 1}[metric]
    wholes = {c: recall_share * held[c] + (1 - recall_share) * named[c] for c in classes}
    return sum(right[c] / (wholes[c] or 1) for c in classes) / len(classes)


def _is_much_worse(rule: Promote, now: float, was: float, samples: int, usual: float = 0) -> bool:
    """An error that is tiny beside the fleet's `usual` one may double and not matter."""
    in_points = SIGNS.get(str(rule.if_better)) == 1
    margin = MUCH_POINTS if in_points else MUCH_SHARE * max(abs(was), abs(usual))
    return rule.sign * (was - now) > margin * math.sqrt(max(SURE_SAMPLES / samples, 1))


def _figures(one: float, other: float) -> tuple[str, str]:
    digits = max(digits_for(one, one - other) - 2, 3)
    return f"{one:.{digits}g}", f"{other:.{digits}g}"
