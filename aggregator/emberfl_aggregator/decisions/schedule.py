"""Which round comes next in a job, under which rules, and when a failed device is tried again."""

import math

from emberfl_aggregator.decisions.rounds import Rules
from emberfl_shared.job_spec import JobSpec
from emberfl_shared.protocol import AssignmentKind

# Building a first model takes no training, so a dead device should not hold it up for long.
INITIALIZE_DEADLINE = 60.0
LONGEST_REST = 3600.0
HEARTBEAT_SECONDS = 10.0
MISSED_HEARTBEATS = 3
LEAST_STUCK_SECONDS = 180.0


def kind_of_round(spec: JobSpec, number: int) -> AssignmentKind | None:
    """Round 0 makes the first model, and the one after the last scores the final model."""
    if number == 0:
        return "initialize"
    if number <= spec.rounds:
        return "train"
    return "evaluate" if number == spec.rounds + 1 and spec.final_evaluation else None


def rules_for(spec: JobSpec, kind: AssignmentKind, fleet_size: int) -> Rules:
    """`fleet_size` counts the devices that offer the task, whether online or not."""
    if kind == "initialize":
        return Rules(1, 1, min(spec.deadline, INITIALIZE_DEADLINE))
    cohort = spec.devices_per_round
    if spec.reproducible:
        quorum = max(1, min(cohort, fleet_size))  # Fewer only if the operator has removed some.
    elif kind == "evaluate":
        quorum = 0
    else:
        # Half, so that the first device awake cannot run through the job on its own data.
        quorum = spec.quorum or max(1, math.ceil(min(cohort, fleet_size) / 2))
    return Rules(cohort, quorum, spec.deadline)


def is_stuck(still_seconds: float, deadline: float, step_seconds: float | None) -> bool:
    """Whether a device that checks in, but has not moved for this long, counts as silent."""
    return still_seconds > max(deadline, 3 * (step_seconds or 0), LEAST_STUCK_SECONDS)


def rest_seconds(failures_in_a_row: int) -> float:
    return min(2.0 ** min(failures_in_a_row, 20), LONGEST_REST)
