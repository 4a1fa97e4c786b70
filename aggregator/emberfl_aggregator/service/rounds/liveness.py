"""What the rows say of how a job's devices are getting on."""

import math
from collections.abc import Sequence

from sqlmodel import Session, col, select

from emberfl_aggregator.decisions import schedule, stand_ins
from emberfl_aggregator.decisions.orchestration.liveness import is_stuck
from emberfl_aggregator.service import queries
from emberfl_aggregator.service.context import Transaction
from emberfl_aggregator.service.rounds import assignments, fault_history
from emberfl_aggregator.store.tables import (
    AssignmentRow,
    DeviceRow,
    JobRow,
    ParticipantRow,
    RoundRow,
)


def gone_silent(tx: Transaction, job: JobRow) -> list[AssignmentRow]:
    working = select(AssignmentRow).where(
        AssignmentRow.job == job.name, AssignmentRow.state == "working"
    )
    unheard = working.join(DeviceRow, queries.ITS_HOLDER).where(DeviceRow.expected_by < tx.now)
    silent = list(tx.session.exec(unheard))
    for assignment in silent:
        since = last_heard(assignment, tx.session.get_one(DeviceRow, assignment.holder))
        assignments.mark(assignment, "silent", since, assignment.step)
        assignments.tell(tx, assignment, "silent", f"went silent at step {assignment.step}")
    still = working.where(AssignmentRow.moved_at < tx.now - schedule.LEAST_STUCK_SECONDS)
    return silent + [a for a in tx.session.exec(still).all() if stuck(tx, a)]


def last_heard(assignment: AssignmentRow, device: DeviceRow) -> float:
    return max(assignment.moved_at, device.last_seen)


def stuck(tx: Transaction, assignment: AssignmentRow) -> bool:
    known = queries.participant_in(tx.session, assignment.job, assignment.device)
    return is_stuck(
        queries.spec_of(tx.session.get_one(JobRow, assignment.job)),
        queries.round_of(tx.session, assignment),
        assignment.step,
        known.step_seconds,
        tx.now - assignment.moved_at,
    )


def suspects(tx: Transaction, row: RoundRow, slower_than: float) -> Sequence[AssignmentRow]:
    in_trouble = col(AssignmentRow.state) == "silent"
    if slower_than < math.inf:
        in_trouble |= col(AssignmentRow.work_left) > slower_than
    found = tx.session.exec(
        select(AssignmentRow, DeviceRow)  # `prospect` will want the devices.
        .join(DeviceRow, queries.ITS_HOLDER)
        .where(AssignmentRow.job == row.job, AssignmentRow.round == row.number)
        .where(queries.IS_UNDECIDED, col(AssignmentRow.doubt).is_(None), in_trouble)
    )
    return [assignment for assignment, _ in found]


def prospect(tx: Transaction, assignment: AssignmentRow) -> stand_ins.Prospect:
    device = tx.session.get_one(DeviceRow, assignment.holder)
    online = device.expected_by >= tx.now  # One that has paused or hung still checks in.
    since = assignment.moved_at if online else last_heard(assignment, device)
    silent = tx.now - since if assignment.state == "silent" else 0
    return stand_ins.Prospect(silent, assignment.work_left, fault_history.risk_of(tx, device))


def work_seconds(session: Session, job: JobRow) -> list[float | None]:
    query = select(ParticipantRow.work_seconds).where(ParticipantRow.job == job.name)
    return list(session.exec(query))


def typical_work(session: Session, job: JobRow) -> float | None:
    return schedule.typical(work_seconds(session, job))
