"""Deadlines, heartbeats and rests: how long a job gives its devices."""

import math
import statistics
from collections.abc import Iterable, Mapping

from emberfl_aggregator.decisions import selection
from emberfl_aggregator.decisions.merging import robust
from emberfl_aggregator.decisions.rounds import Rules
from emberfl_shared.errors import EmberError
from emberfl_shared.job_spec import JobSpec, count_of

AUTO_FACTOR = 2.0  # times a typical device's work
LEAST_AUTO_DEADLINE = 300.0  # leaves a device with little work the time to reboot
# A fleet is uneven if its slow quartile needs this many times as long as its fast one, and this
# much longer, so that the jitter of brief work does not count.
UNEVEN_RATIO, UNEVEN_SECONDS, LEAST_TIMED = 1.5, 60.0, 8
LEAST_DIVERGED = 10  # devices, before it is put down to the job
LONGEST_REST = 3600.0
HEARTBEAT_SECONDS = 10.0
MISSED_HEARTBEATS = 3
LEAST_STUCK_SECONDS = 180.0


def check(spec: JobSpec, fleet_size: int) -> None:
    """Refuse a job that this aggregator or fleet could not run."""
    selection.rule_named(spec.selection_rule)
    robust.rule_named(spec.averaging)
    cohort = count_of(spec.devices_per_round, fleet_size)
    if fault := spec.fault_with_cohort(cohort):
        raise EmberError(f"with {fleet_size} devices, {fault}")
    if spec.reproducible and fleet_size < cohort:
        raise EmberError(
            f"a reproducible job draws from the devices enrolled when it is submitted: "
            f"{fleet_size} offer {spec.task!r}, but devices_per_round is {cohort}"
        )
    if fleet_size < spec.least_updates:
        raise EmberError(
            f"{spec.why_least_updates}, and only {fleet_size} devices offer {spec.task!r}"
        )


def typical(work_seconds: Iterable[float | None]) -> float | None:
    known = _known(work_seconds)
    return statistics.median(known) if known else None


def is_uneven(work_seconds: Iterable[float | None]) -> bool:
    """Whether a round that waits for all would mostly be waiting for its slowest."""
    known = _known(work_seconds)
    if len(known) < LEAST_TIMED:
        return False
    fast, _, slow = statistics.quantiles(known, method="inclusive")
    return slow > max(UNEVEN_RATIO * fast, fast + UNEVEN_SECONDS)


def deadline_for(spec: JobSpec, typical_work: float | None) -> float:
    if spec.deadline == "auto" and typical_work is not None:
        return max(AUTO_FACTOR * typical_work, LEAST_AUTO_DEADLINE)
    return spec.deadline_seconds


def reproducible_rules(spec: JobSpec, fleet_size: int, deadline: float) -> Rules:
    """It waits for its whole cohort, which is smaller only if the operator has removed some."""
    cohort = count_of(spec.devices_per_round, fleet_size)
    return Rules(cohort, max(1, min(cohort, fleet_size)), deadline)


def stuck_after(deadline: float, step_seconds: float | None) -> float:
    """The seconds without a move after which a device that checks in counts as silent."""
    return max(deadline, 3 * (step_seconds or 0), LEAST_STUCK_SECONDS)


def is_hopeless(divergences: Mapping[str, int], fleet_size: int) -> bool:
    """Whether a round's divergences, by device, are the job's fault and not a few devices'."""
    wanted = max(min(fleet_size, LEAST_DIVERGED), 1)
    return len(divergences) >= wanted and sum(divergences.values()) >= 2 * wanted


def rest_seconds(failures_in_a_row: int) -> float:
    return min(2.0 ** min(failures_in_a_row, 20), LONGEST_REST)


def _known(work_seconds: Iterable[float | None]) -> list[float]:
    return [seconds for seconds in work_seconds if seconds is not None and seconds < math.inf]
