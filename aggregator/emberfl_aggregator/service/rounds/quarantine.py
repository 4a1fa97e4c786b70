"""Each device's standing in a job: what speaks against its labels, and its quarantine."""

from collections.abc import Sequence
from functools import partial

from sqlmodel import Session, col, select

from emberfl_aggregator.decisions import labels
from emberfl_aggregator.decisions.orchestration.quarantine import review
from emberfl_aggregator.service import paging, queries
from emberfl_aggregator.service.context import Transaction
from emberfl_aggregator.service.rounds import assignments
from emberfl_aggregator.store.tables import (
    AssignmentRow,
    DeviceRow,
    JobRow,
    LabelCheckRow,
    ParticipantRow,
)
from emberfl_shared.views import ENDED

MOST_DOUBTS = 100
BARRED = (
    select(ParticipantRow)
    .join(JobRow)
    .where(ParticipantRow.barred, col(JobRow.state).not_in(ENDED))
)


def judge(tx: Transaction, job: JobRow, delivered: Sequence[AssignmentRow]) -> None:
    """By the label checks that came with these results."""
    session, checks = tx.session, {}
    for assignment in delivered if queries.spec_of(job).quarantines else ():
        result, name = assignment.result or {}, assignment.device
        if training := result.get("label_check"):
            validation = (result.get("evaluation") or {}).get("confusion")
            checks[name] = labels.Check(training=training, validation=validation)
            content = checks[name].model_dump()
            session.merge(
                LabelCheckRow(job=job.name, device=name, round=assignment.round, check=content)
            )
    if not checks:
        return
    latest = select(LabelCheckRow).where(LabelCheckRow.job == job.name)
    latest = latest.order_by(col(LabelCheckRow.round).desc(), LabelCheckRow.device)
    found = session.exec(latest.limit(labels.COMPARED_DEVICES))
    compared = {row.device: labels.Check(**row.check) for row in found}
    known = {name: queries.participant_in(session, job.name, name) for name in checks}
    standings = {name: labels.Standing.model_validate(known[name].standing) for name in checks}
    reviewed = review(queries.spec_of(job), checks, compared, standings, partial(_usable, tx, job))
    for assignment in delivered:
        if after := reviewed.get(assignment.device):
            participant = known[assignment.device]
            if after.is_barred and not participant.barred:
                assignments.tell(tx, assignment, "quarantined", f"quarantined: {after.reason}")
            elif participant.barred and not after.is_barred:
                assignments.tell(tx, assignment, "cleared", "its labels agree with the fleet's")
            participant.standing = after.model_dump(mode="json", exclude_defaults=True)
            participant.barred = after.is_barred


def _usable(tx: Transaction, job: JobRow) -> tuple[int, Sequence[str]]:
    online = queries.usable_by(job).where(DeviceRow.expected_by >= tx.now)
    return len(queries.fleet_of(tx.session, job)), tx.session.exec(online).all()


def doubts(session: Session, job: JobRow) -> dict[str, str]:
    reason = col(ParticipantRow.standing)["reason"].as_string()
    query = select(ParticipantRow.device, reason).where(
        ParticipantRow.job == job.name, reason != ""
    )
    first = query.order_by(~col(ParticipantRow.barred), col(ParticipantRow.device))
    return dict(session.exec(first.limit(MOST_DOUBTS)).all())


def why_unchecked(session: Session, job: JobRow) -> str | None:
    if not queries.spec_of(job).quarantines:
        return "quarantine is off"
    if job.local_start:
        return "the task has local_tensors, which learn a device's labels whether right or wrong"
    checked = paging.count(
        session, select(LabelCheckRow.device).where(LabelCheckRow.job == job.name)
    )
    if not checked:
        return "no device has sent a check, which takes a task whose predictions() gives classes"
    return "it takes three devices to tell whose labels are wrong" if checked < 3 else None


def quarantines(session: Session) -> dict[str, str]:
    """The devices that unended jobs keep out, and why."""
    return {row.device: f"in {row.job}, {row.standing['reason']}" for row in session.exec(BARRED)}


def vouch_for(tx: Transaction, device: str) -> None:
    """The jobs that keep it out take it back, and judge its labels no more."""
    for participant in tx.session.exec(BARRED.where(ParticipantRow.device == device)).all():
        participant.standing, participant.barred = {"state": "trusted"}, False
