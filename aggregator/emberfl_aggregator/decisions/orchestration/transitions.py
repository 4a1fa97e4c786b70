"""Every change of state that a round or an assignment can go through."""

from emberfl_aggregator.decisions.orchestration.records import (
    A,
    AssignmentState,
    Job,
    RoundRecord,
    RoundState,
)
from emberfl_aggregator.decisions.rounds import UNDECIDED

ROUND_MOVES: dict[RoundState, set[RoundState]] = {
    "open": {"averaging", "dropped"},
    "averaging": {"closed", "dropped", "open"},  # open again if an update is withdrawn
    "dropped": {"open", "closed"},  # to begin again, and by a rollback
    "closed": set(),
}
ASSIGNMENT_MOVES: dict[AssignmentState, set[AssignmentState]] = {
    "working": {"silent", "delivered", "failed", "missed"},
    "silent": {"working", "delivered", "failed", "missed"},
    "delivered": {"failed", "missed"},  # withdrawn before it was part of a model
    "failed": set(),
    "missed": set(),
}


def move_round(record: RoundRecord, to: RoundState) -> None:
    if to != record.state and to not in ROUND_MOVES[record.state]:
        raise RuntimeError(f"round {record.number} cannot go from {record.state} to {to}")
    record.state = to


def move_assignment(
    job: Job[A], assignment: A, to: AssignmentState, counted_in: int | None = None
) -> None:
    if to == assignment.state:
        return
    if to not in ASSIGNMENT_MOVES[assignment.state]:
        raise RuntimeError(f"an assignment cannot go from {assignment.state} to {to}")
    assignment.state, assignment.counted_in = to, counted_in
    if to not in UNDECIDED:
        job.ended(assignment)


def miss(job: Job[A], assignment: A, why: str) -> None:
    assignment.problem = why
    move_assignment(job, assignment, "missed")
