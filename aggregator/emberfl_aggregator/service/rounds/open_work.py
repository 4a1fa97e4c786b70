"""Unfinished assignments, in the terms of `decisions.waiting`."""

from collections.abc import Iterator, Sequence

from sqlalchemy import Executable, and_, case
from sqlalchemy import select as select_columns
from sqlmodel import Session, col

from emberfl_aggregator.decisions import waiting
from emberfl_aggregator.service import queries
from emberfl_aggregator.store.tables import (
    AssignmentRow,
    JobRow,
    ParticipantRow,
    RoundRow,
)

_ITS_PARTICIPANT = and_(
    col(ParticipantRow.job) == AssignmentRow.job, col(ParticipantRow.device) == AssignmentRow.device
)
_ITS_ROUND = and_(
    col(RoundRow.job) == AssignmentRow.job, col(RoundRow.number) == AssignmentRow.round
)
_FIRST_DEADLINE = col(AssignmentRow.assigned_at) + col(RoundRow.deadline)
_WORK = (
    select_columns(
        col(AssignmentRow.device),
        col(AssignmentRow.round),
        col(AssignmentRow.moved_at),
        (col(AssignmentRow.state) == "working") & col(AssignmentRow.problem).is_(None),
        col(AssignmentRow.step),
        col(ParticipantRow.step_seconds),
        col(AssignmentRow.work_left),
        col(RoundRow.deadline),
        col(AssignmentRow.assigned_at),
        col(ParticipantRow.asked),
        col(ParticipantRow.counted),
        # Only work that has taken long can have been restarted for long.
        case((col(AssignmentRow.moved_at) > _FIRST_DEADLINE, col(AssignmentRow.marks))),
    )
    .select_from(AssignmentRow)
    .join(RoundRow, _ITS_ROUND)
    .join(ParticipantRow, _ITS_PARTICIPANT)
    .where(queries.IS_UNDECIDED, ~col(AssignmentRow.scores_only))
)


def due(session: Session, row: RoundRow) -> Iterator[waiting.Work]:
    # `+ 0` keeps SQLite to the index of states.
    made_by = col(AssignmentRow.round) + 0 <= row.due_from
    return _work(session, _WORK.where(col(AssignmentRow.job) == row.job, made_by))


def busy_elsewhere(session: Session, job: JobRow) -> dict[str, float]:
    """The devices that hold work of other running jobs, each with the time by which it is done."""
    query = (
        _WORK.join(JobRow, col(JobRow.name) == AssignmentRow.job)
        .where(col(JobRow.state) == "running", col(JobRow.name) != job.name)
        .where(col(AssignmentRow.problem).is_(None))  # One that is backing off takes other work.
    )
    return {
        work.device: work.allowed_until for work in _work(session, query) if not work.gets_nowhere
    }


def share_progress(in_hand: Sequence[AssignmentRow]) -> None:
    """Work that is queued on a device is not stuck while its other work moves."""
    latest = max((assignment.moved_at for assignment in in_hand), default=0)
    for assignment in in_hand:
        assignment.moved_at = latest


def _work(session: Session, query: Executable) -> Iterator[waiting.Work]:
    session.flush()
    for *columns, turns, counted, marks in session.connection().execute(query).all():
        restarts = [step for what, _, step in marks or () if what == "back"]
        yield waiting.Work(*columns, restarts, turns, counted)  # type: ignore[call-arg]
