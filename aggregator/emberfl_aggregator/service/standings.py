"""Each device's standing in a job: the evidence against it, and its quarantine."""

from collections.abc import Sequence

from sqlmodel import Session, col, select

from emberfl_aggregator.decisions import schedule
from emberfl_aggregator.decisions.merging.merge import Merged
from emberfl_aggregator.decisions.merging.suspicion import Standing
from emberfl_aggregator.service import assignments, paging, queries
from emberfl_aggregator.service.context import Change
from emberfl_aggregator.store.tables import AssignmentRow, DeviceRow, JobRow, ParticipantRow
from emberfl_shared.views import ENDED

BARRED = (
    select(ParticipantRow)
    .join(JobRow)
    .where(ParticipantRow.barred, col(JobRow.state).not_in(ENDED))
)


def of(session: Session, assignment: AssignmentRow) -> Standing:
    participant = session.get_one(ParticipantRow, (assignment.job, assignment.device))
    return Standing.model_validate(participant.standing)


def record(
    change: Change, job: JobRow, number: int, counted: Sequence[AssignmentRow], merged: Merged
) -> None:
    """What the merge of round `number` has shown of each device."""
    for n, assignment in enumerate(counted):
        participant = queries.participant_in(change.session, job.name, assignment.device)
        result = assignment.result or {}
        participant.samples, participant.loss = result.get("samples"), result.get("loss")
        participant.counted += not merged.verdicts.get(n)
        assignment.remark, assignment.summary = merged.remarks.get(n), None
        if n in merged.verdicts:
            standing = Standing.model_validate(participant.standing).after(
                merged.verdicts[n], number
            )
            barred = standing.bars(number + 1)
            if barred and not _can_spare_one(change, job):
                continue
            participant.standing, participant.barred = standing.model_dump(), barred
            if barred:
                assignments.tell(
                    change, assignment, "quarantined", f"quarantined: {standing.reason}"
                )
    for participant in change.session.exec(BARRED.where(ParticipantRow.job == job.name)).all():
        participant.barred = Standing.model_validate(participant.standing).bars(number + 1)


def _can_spare_one(change: Change, job: JobRow) -> bool:
    """A term ends only as rounds close, and the devices that are off may never be back for that."""
    spec, fleet_size = queries.spec_of(job), len(queries.fleet_of(change.session, job))
    online = queries.usable_by(job).where(DeviceRow.expected_by >= change.now)
    quorum = schedule.rules_for(spec, "train", fleet_size - 1).quorum
    return (
        schedule.can_spare_one(spec, fleet_size) and paging.count(change.session, online) > quorum
    )


def quarantines(session: Session) -> dict[str, str]:
    """The devices that unended jobs keep out, and why."""
    return {row.device: f"in {row.job}, {row.standing['reason']}" for row in session.exec(BARRED)}


def vouch_for(change: Change, device: str) -> None:
    """The jobs that keep it out take it back, and judge its labels no more."""
    for participant in change.session.exec(BARRED.where(ParticipantRow.device == device)).all():
        participant.standing, participant.barred = Standing(state="trusted").model_dump(), False
