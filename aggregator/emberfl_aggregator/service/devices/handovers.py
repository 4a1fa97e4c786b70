"""Split training: an assignment stays its device's, and passes into the hands of its helper.

A parcel of the front's outputs is an ordinary upload of that assignment, and goes when those do.
"""

from contextlib import suppress

from sqlmodel import Session, col, select, update
from sqlmodel.sql.expression import SelectOfScalar

from emberfl_aggregator.decisions.needs import needs_of, shortfall
from emberfl_aggregator.service import queries
from emberfl_aggregator.service.context import Aggregator, Transaction
from emberfl_aggregator.service.models import job_updates
from emberfl_aggregator.service.refusals import ConflictError, NotFoundError
from emberfl_aggregator.service.rounds import conditions, deliveries
from emberfl_aggregator.service.transfers import uploads
from emberfl_aggregator.store.repositories import StoredBytes
from emberfl_aggregator.store.tables import (
    AssignmentRow,
    DeviceRow,
    JobRow,
    OfferRow,
    ParticipantRow,
)
from emberfl_shared.views import ENDED
from emberfl_shared.wire.job_updates import JobUpdates
from emberfl_shared.wire.protocol import CheckIn
from emberfl_shared.wire.split import Handover, SplitRoles


def hear(tx: Transaction, device: DeviceRow, message: CheckIn) -> None:
    """Work goes back to its device once either owner has withdrawn."""
    if not (message.split or device.helper or device.helps):
        return
    roles = message.split or SplitRoles()
    if roles.helper != device.helper:
        tx.wake.update(filter(None, (device.helper, roles.helper)))
        _take_back(tx, device.name, device.helper)
    for name in set(device.helps).difference(roles.helps):
        _take_back(tx, name, device.name)
    device.helper, device.helps = roles.helper, roles.helps
    conditions.hear_unsplit(device, roles.unsplit)
    if roles.helps and (device.run != message.run or device.expected_by < tx.now):
        theirs = col(ParticipantRow.device).in_(_helped_by(device))  # They failed for lack of it.
        tx.session.exec(update(ParticipantRow).where(theirs).values(rests_until=0))


def worth_keeping(session: Session, device: DeviceRow) -> dict[str, list[str]]:
    """Its own and those that it helps, each with the jobs that may yet use its front's outputs."""
    names = [device.name] if device.helper else []
    if device.helps:
        names += session.exec(_helped_by(device))
    jobs: dict[str, list[str]] = {name: [] for name in names}
    if names:
        query = select(OfferRow.device, JobRow.name).join(JobRow, col(JobRow.task) == OfferRow.task)
        live = (col(OfferRow.device).in_(names), col(JobRow.state).not_in(ENDED))
        for name, job in session.exec(query.where(*live).order_by(col(JobRow.name))):
            jobs[name].append(job)
    return jobs


def hand_over(aggregator: Aggregator, name: str, assignment_id: str, handover: Handover) -> None:
    with aggregator.transaction() as tx:
        assignment = queries.own_assignment(tx.session, name, assignment_id)
        if not name == assignment.device == handover.device:
            raise ConflictError("a device can hand over only its own assignments")
        if assignment.helper:
            return  # The reply to the first one was lost.
        queries.still_open(assignment)
        if (named := tx.session.get_one(DeviceRow, name).helper) is None:
            raise ConflictError("this device has named no helper")
        helper = tx.session.get(DeviceRow, named)
        if why := _hindrance(tx, assignment, helper):
            deliveries.fail(tx, assignment, f"its helper {named} {why}")
        elif helper:
            assignment.handover = handover.model_dump()
            _pass_to(tx, assignment, helper)
    queries.still_open(assignment)


def parcel(aggregator: Aggregator, upload: uploads.Upload) -> StoredBytes:
    """If it is not here, the assignment goes back to its device, which is told to send it."""
    with aggregator.database.read() as session:
        _in_helpers_hands(session, upload)
        with suppress(ConflictError):
            stored = uploads.finished(aggregator, session, upload)
            if all(map(aggregator.uploads.holds, stored.pieces)):
                return stored
    with aggregator.transaction() as tx:
        assignment = _in_helpers_hands(tx.session, upload)
        assignment.handover = {**(assignment.handover or {}), "wanted": upload.sha256}
        spent = uploads.forget_all_but(tx, assignment.id, assignment.checkpoint)
        _pass_to(tx, assignment, tx.session.get_one(DeviceRow, assignment.device))
    uploads.delete_blobs(aggregator, spent)
    raise ConflictError(f"{assignment.device} has been asked for that parcel")


def updates_of(
    aggregator: Aggregator, helper: str, name: str, job: str, number: int | None
) -> JobUpdates:
    with aggregator.database.read() as session:
        if (device := session.get(DeviceRow, name)) is None or device.helper != helper:
            raise NotFoundError("no device of that name has named this one as its helper")
    return job_updates.read(aggregator, name, job, number)


def _helped_by(helper: DeviceRow) -> SelectOfScalar[str]:
    agreed = (DeviceRow.helper == helper.name, col(DeviceRow.name).in_(helper.helps))
    return select(DeviceRow.name).where(*agreed, ~col(DeviceRow.revoked))


def _hindrance(tx: Transaction, assignment: AssignmentRow, helper: DeviceRow | None) -> str | None:
    if helper is None:
        return "has not joined this aggregator"
    for state in ("revoked", "quarantined", "drained"):
        if getattr(helper, state):
            return f"has been {state}"
    if helper.expected_by < tx.now and not assignment.handover:  # Work that has begun waits for it.
        return "is offline"
    if assignment.device not in helper.helps or helper.name == assignment.device:
        return "has not admitted it; see `emberfl-agent helper admit`"
    job = tx.session.get_one(JobRow, assignment.job)
    needs = needs_of(queries.spec_of(job), job.task_needs)
    why = shortfall(job.task, needs, queries.capabilities_of(helper))
    return why and f"cannot do the job: {why}"


def _in_helpers_hands(session: Session, upload: uploads.Upload) -> AssignmentRow:
    assignment = queries.open_assignment(session, upload.device, upload.assignment)
    listed = (assignment.handover or {}).get("parcels", ())
    if assignment.helper != upload.device or upload.sha256 not in listed:
        raise NotFoundError("the assignment has no such parcel")
    return assignment


def _pass_to(tx: Transaction, assignment: AssignmentRow, holder: DeviceRow) -> None:
    tx.wake.update((assignment.holder, holder.name))
    assignment.helper = None if holder.name == assignment.device else holder.name
    assignment.moved_at = tx.now
    answer_by = tx.now + tx.heartbeats.silence_allowed(working=True)
    holder.expected_by = min(holder.expected_by, answer_by)


def _take_back(tx: Transaction, device: str, helper: str | None) -> None:
    if helper is None:
        return
    lent = select(AssignmentRow).where(AssignmentRow.device == device, queries.IS_UNDECIDED)
    for assignment in tx.session.exec(lent.where(AssignmentRow.helper == helper)).all():
        tx.wake.update((device, helper))
        assignment.helper = assignment.handover = None
        assignment.checkpoint, assignment.checkpoint_step = None, 0  # Only the helper can open it.
