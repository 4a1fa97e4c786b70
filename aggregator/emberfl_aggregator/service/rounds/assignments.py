"""An assignment's own story: what happened to it on the way, and how it ends."""

from sqlalchemy import ColumnElement
from sqlmodel import col, delete, select

from emberfl_aggregator.decisions.kinds import KINDS
from emberfl_aggregator.decisions.lanes import Moment
from emberfl_aggregator.service import queries, spending
from emberfl_aggregator.service.context import Transaction
from emberfl_aggregator.service.rounds import fault_history
from emberfl_aggregator.store.tables import AssignmentRow, DeviceRow, JobRow, SegmentRow, UploadRow

MOST_SAVES_MARKED, MOST_MARKS = 120, 300


def mark(assignment: AssignmentRow, moment: Moment, at: float, step: int) -> None:
    room = MOST_SAVES_MARKED if moment in ("checkpoint", "uploaded") else MOST_MARKS
    if len(assignment.marks) < room or moment in ("held", "released"):  # They come in pairs.
        assignment.marks = [
            *assignment.marks,
            (moment, round(at - assignment.assigned_at, 2), step),
        ]


def tell(tx: Transaction, assignment: AssignmentRow, kind: str, what: str) -> None:
    job, number, device = assignment.job, assignment.round, assignment.device
    message = f"{device}, in round {number} of {job}: {what}"
    tx.tell(kind, message, job=job, number=number, device=device)


def record_end(tx: Transaction, assignment: AssignmentRow) -> None:
    if assignment.state != "delivered":
        assignment.summary = None
    if assignment.ended_at is None:
        assignment.ended_at = tx.now
        _add_to_totals(tx, assignment)
        if assignment.state == "missed":
            fault_history.note_missed(tx, assignment)
    tx.wake.update((assignment.device, assignment.holder))


def forget(tx: Transaction, job: JobRow, which: ColumnElement[bool]) -> None:
    """Deletes these assignments of the job. Their uploads' blobs are collected."""
    session, theirs = tx.session, (col(AssignmentRow.job) == job.name, which)
    ids = select(AssignmentRow.id).where(*theirs)
    if job.base_sender and session.exec(ids.where(AssignmentRow.id == job.base_sender)).first():
        job.base_sender = None
    for table in (SegmentRow, UploadRow):
        session.exec(delete(table).where(col(table.assignment).in_(ids)))
    session.exec(delete(AssignmentRow).where(*theirs))


def _add_to_totals(tx: Transaction, assignment: AssignmentRow) -> None:
    row = queries.round_of(tx.session, assignment)
    known = queries.participant_in(tx.session, assignment.job, assignment.device)
    amounts = {
        "bytes_up": assignment.bytes_up,
        "bytes_down": assignment.bytes_down,
        "rescued_steps": assignment.rescued_steps,
        "rescued_seconds": assignment.rescued_steps * (known.step_seconds or 0),
    }
    if known.joules_per_step and KINDS[row.kind].trains:
        per_byte = tx.session.get_one(DeviceRow, assignment.device).joules_per_byte or 0
        training = known.joules_per_step * (assignment.step + assignment.redone_steps)
        amounts["joules"] = training + per_byte * assignment.bytes_up
    spending.add(tx.session, row.job, row.number, **amounts)
