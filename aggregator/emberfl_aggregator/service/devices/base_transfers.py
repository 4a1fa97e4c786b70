"""Devices hand in a base that they were asked for, and learn how to build one."""

from sqlmodel import Session, col, select

from emberfl_aggregator.service import queries
from emberfl_aggregator.service.context import Aggregator
from emberfl_aggregator.service.devices import orders
from emberfl_aggregator.service.refusals import ConflictError, NotFoundError, OverError
from emberfl_aggregator.service.transfers import bases, uploads
from emberfl_aggregator.service.transfers.uploads import Upload
from emberfl_aggregator.store.models import base_key
from emberfl_aggregator.store.tables import AssignmentRow, JobRow, OfferRow
from emberfl_shared.errors import BadBlobError
from emberfl_shared.system.durable import sha256_of
from emberfl_shared.wire.protocol import Assignment


def accept(aggregator: Aggregator, device: str, assignment_id: str) -> None:
    """The blob comes first. After a crash the device is still asked, and says so again."""
    with aggregator.database.read() as session:
        assignment = queries.own_assignment(session, device, assignment_id)
        job = session.get_one(JobRow, assignment.job)
        if job.base_state == "stored":
            return
        if job.base_sender != assignment_id or job.frozen is None:
            raise OverError("this device is not asked for the frozen tensors")
        sent = uploads.finished(aggregator, session, Upload(device, assignment_id, job.frozen))
    try:
        is_intact = sha256_of(sent.stream()) == job.frozen
        if is_intact:
            aggregator.blobs.put(base_key(job.frozen), sent.stream())
    except BadBlobError:
        is_intact = False
    with aggregator.transaction() as tx:
        # Its update may have yet to be averaged.
        update = (assignment.result or {}).get("sha256")
        spent = uploads.forget_all_but(tx, assignment_id, update)
        if is_intact:
            bases.mark_stored(tx, job.frozen)
    uploads.delete_blobs(aggregator, spent)
    if not is_intact:
        raise ConflictError("the upload does not match its SHA-256; send it again")


def decline(aggregator: Aggregator, device: str, assignment_id: str) -> None:
    with aggregator.transaction() as tx:
        assignment = queries.own_assignment(tx.session, device, assignment_id)
        if tx.session.get_one(JobRow, assignment.job).base_sender == assignment_id:
            bases.pass_over(tx, assignment)


def how_to_build(aggregator: Aggregator, device: str, sha256: str) -> Assignment:
    """The work that made the first model of a job with this base."""
    with aggregator.database.read() as session:
        job = _job_with(session, device, sha256)
        # At a site another may have made it, and any later work says as much.
        work = select(AssignmentRow).where(AssignmentRow.job == job.name, AssignmentRow.round >= 0)
        if not (first := session.exec(work.order_by(col(AssignmentRow.round)).limit(1)).first()):
            raise NotFoundError("no device here has worked for a job with these frozen tensors")
        return orders.describe(session, first, [], aggregator.clock())


def _job_with(session: Session, device: str, sha256: str) -> JobRow:
    """The newest of those that are for this device."""
    sharing = select(JobRow).where(JobRow.frozen == sha256)
    for job in session.exec(sharing.order_by(col(JobRow.submitted_at).desc())).all():
        targeted = queries.targeted(job.task, job.spec["target"])
        if session.exec(targeted.where(OfferRow.device == device)).first():
            return job
    raise NotFoundError("no job for this device has these frozen tensors")
