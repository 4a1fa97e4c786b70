"""Look-ups that several services share."""

from collections.abc import Sequence

from sqlmodel import Session, col, func, select

from emberfl_aggregator.decisions.rounds import UNDECIDED
from emberfl_aggregator.service.refusals import NotFoundError, OverError
from emberfl_aggregator.store.tables import (
    AssignmentRow,
    DeviceRow,
    JobRow,
    OfferRow,
    ParticipantRow,
    RoundRow,
)
from emberfl_shared.job_spec import JobSpec
from emberfl_shared.settings_file import suggest

IS_UNDECIDED = col(AssignmentRow.state).in_(UNDECIDED)
IS_USABLE = ~col(DeviceRow.revoked) & ~col(DeviceRow.quarantined)


def job_named(session: Session, name: str) -> JobRow:
    if job := session.get(JobRow, name):
        return job
    names = session.exec(select(JobRow.name))
    raise NotFoundError(f"there is no job {name!r}{suggest(name, names)}")


def device_named(session: Session, name: str) -> DeviceRow:
    if device := session.get(DeviceRow, name):
        return device
    names = session.exec(select(DeviceRow.name))
    raise NotFoundError(f"there is no device {name!r}{suggest(name, names)}")


def spec_of(job: JobRow) -> JobSpec:
    return JobSpec.model_validate(job.spec)


def own_assignment(session: Session, device: str, assignment_id: str) -> AssignmentRow:
    """Another device's assignment looks just like one that does not exist."""
    assignment = session.get(AssignmentRow, assignment_id)
    if assignment is None or assignment.device != device:
        raise NotFoundError("this device has no such assignment")
    return assignment


def open_assignment(session: Session, device: str, assignment_id: str) -> AssignmentRow:
    return still_open(own_assignment(session, device, assignment_id))


def still_open(assignment: AssignmentRow) -> AssignmentRow:
    if assignment.state not in UNDECIDED:
        raise OverError(f"the assignment is over: {assignment.problem or assignment.state}")
    return assignment


def open_assignments(session: Session, device: str) -> Sequence[AssignmentRow]:
    """Oldest first."""
    query = select(AssignmentRow).where(AssignmentRow.device == device, IS_UNDECIDED)
    return session.exec(query.order_by(col(AssignmentRow.assigned_at))).all()


def assignments_in(session: Session, round_: RoundRow) -> Sequence[AssignmentRow]:
    """By device, and then by attempt."""
    return session.exec(
        select(AssignmentRow)
        .where(AssignmentRow.job == round_.job, AssignmentRow.round == round_.number)
        .order_by(col(AssignmentRow.device), col(AssignmentRow.attempt))
    ).all()


def round_of(session: Session, assignment: AssignmentRow) -> RoundRow:
    return session.get_one(RoundRow, (assignment.job, assignment.round))


def latest_round(session: Session, job: str) -> RoundRow:
    query = select(RoundRow).where(RoundRow.job == job).order_by(col(RoundRow.number).desc())
    return session.exec(query.limit(1)).one()


def kept_models(session: Session, job: JobRow) -> dict[int, str]:
    """Model hashes by round, newest first."""
    rows = session.exec(
        select(RoundRow.number, RoundRow.model)
        .where(RoundRow.job == job.name, col(RoundRow.model).is_not(None))
        .order_by(col(RoundRow.number).desc())
        .limit(spec_of(job).keep_models)
    )
    return {number: model for number, model in rows if model}


def devices_offering(session: Session, task: str) -> Sequence[str]:
    query = select(DeviceRow.name).join(OfferRow).where(OfferRow.task == task, IS_USABLE)
    return session.exec(query.order_by(DeviceRow.name)).all()


def fleet_of(session: Session, job: JobRow) -> list[str]:
    """The devices that a job may use."""
    offering = devices_offering(session, job.task)
    return list(offering) if job.roster is None else sorted(set(job.roster).intersection(offering))


def tasks_offered(session: Session) -> Sequence[str]:
    query = select(func.distinct(OfferRow.task)).join(DeviceRow).where(IS_USABLE)
    return sorted(session.exec(query))


def participant_in(session: Session, job: str, device: str) -> ParticipantRow:
    participant = session.get(ParticipantRow, (job, device))
    if participant is None:
        session.add(participant := ParticipantRow(job=job, device=device))
    return participant
