"""A job's time left, as the least and the most that it may be. Far apart, they give no figure."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from emberfl_aggregator.decisions.schedule import LEAST_TIMED
from emberfl_shared.job_spec import JobSpec

MOST_APART = 3.0  # Their geometric mean is then within a factor of two of both.
HABIT = 3  # So many long rounds among the latest are no accident, and more will come.
JITTER = 0.25  # of one round
OVERRUN = 1.5  # times as long as expected, a round is held up by something


class Bounds(NamedTuple):
    least: float
    most: float


class Took(NamedTuple):
    """A closed round's seconds, without pauses, outages and the wait for other jobs."""

    work: float  # for the devices that delivered and are still there, and for averaging
    whole: float  # with the wait for those that did not deliver


@dataclass(frozen=True)
class Course:
    """What a running job has ahead of it."""

    pace: Bounds | None  # the seconds of one round, were it the only job
    rounds: int  # to train, the open one too
    evaluates: bool
    fleet: frozenset[str]  # its devices that are online
    cohort: int
    age: float  # of the open round
    worked: float | None  # on the open round; None while it queues behind other jobs
    held_up: bool  # by a device that is off or failing
    patience: float  # for which the open round may still wait
    absence: float  # for which a later round may wait for a device that has just gone


def may_gain_spares(spec: JobSpec, cohort: int, timed: int, online: int) -> bool:
    """Whether its rounds may yet get much quicker, once enough devices are timed to look uneven."""
    is_left_open = spec.over_select is None and spec.most_staleness > 0 and not spec.close_at
    return is_left_open and timed < LEAST_TIMED <= online and online > cohort + 1


def has_just_gained_spares(spares: Sequence[int]) -> bool:
    """`spares` is by round, from the open one back. Too few have them to show the new pace."""
    with_spares = [age for age, count in enumerate(spares) if count > 0]
    return bool(with_spares) and with_spares[-1] < min(HABIT, len(spares) - 1)


def pace(past: Sequence[Took], typical: float | None, slowest: float) -> Bounds | None:
    """`past` is newest first. The others are seconds a round, by the devices' measured steps."""
    if not past:
        return None
    always_waits = sum(took.whole > 2 * took.work for took in past) >= HABIT
    times = [took.whole if always_waits else took.work for took in past]
    ordinary = [time for time in times if time <= 2 * statistics.median_low(times)]
    mean = statistics.fmean(times if len(times) - len(ordinary) >= HABIT else ordinary)
    least = min(mean, max(times[:2]))
    if len(past) == 1 and typical:  # A first round also loads torch and the data.
        least = min(least, typical)
    return Bounds(least, max(mean, past[0].whole, slowest))


def estimate(own: Course, others: Sequence[Course]) -> float | None:
    """Jobs that need the same devices take turns, round by round, until one of them ends."""
    if own.pace is None or not own.rounds:
        return None
    (least, most), worked, turns = own.pace, own.worked or 0, own.rounds + own.evaluates
    soonest = max(least - worked, 0) + (own.rounds - 1) * least
    latest = max(most - worked, 0) + (turns - 1) * most
    queue = 0.0
    for other, share in _rivals(own, others):
        if other.pace is None:
            return None
        ahead = 0 if other.held_up else max(min(other.rounds, turns) - 1, 0)
        soonest += share.least * ahead * other.pace.least
        latest += share.most * min(other.rounds + other.evaluates, turns) * other.pace.most
        queue += other.pace.most
    overruns = worked > OVERRUN * most or own.age > OVERRUN * (most + queue)
    latest += max(own.absence, own.patience if own.held_up or overruns else 0)
    is_narrow = 0 < latest + JITTER * most <= MOST_APART * (soonest - JITTER * least)
    return math.sqrt(soonest * latest) if is_narrow else None


def _rivals(own: Course, others: Sequence[Course]) -> list[tuple[Course, Bounds]]:
    """Each with the share of its rounds that this job sits out.

    That is at least what the lack of devices for all forces. It may be more, since a seat is kept
    for a busy device whose turn it is, and such a device may have to serve several jobs first.
    """
    takes = [
        (other, min(other.cohort / len(other.fleet), 1) * shared / len(own.fleet))
        for other in others
        if (shared := len(own.fleet & other.fleet))
    ]
    if not takes:
        return []
    taken, spare = sum(part for _, part in takes), max(1 - own.cohort / len(own.fleet), 0)
    forced = max(1 - spare / taken, 0)
    return [(other, Bounds(forced * part, min(2 * part, 1))) for other, part in takes]
