"""A job's frozen tensors, its base. It is stored once for all jobs, whenever it has arrived.

Until then one device that holds it is asked to upload it, and training goes on without it.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from sqlmodel import Session, col, func, select, update

from emberfl_aggregator.service import queries
from emberfl_aggregator.service.context import Aggregator, Transaction
from emberfl_aggregator.service.refusals import ArrivingError, ConflictError
from emberfl_aggregator.store.models import base_key, model_key
from emberfl_aggregator.store.tables import (
    AssignmentRow,
    DeviceRow,
    JobRow,
    PromotionRow,
    UploadRow,
)
from emberfl_shared.errors import BadBlobError

SENDS_BASES = "base.send"  # what an agent says that it can do
ASK_AGAIN_SECONDS = 900.0  # after a device has said that it cannot send a base
NOT_YET = "the job's frozen tensors have yet to come from a device that holds them"
_IS_WANTED = col(JobRow.base_state).in_(("awaited", "lost"))


class NoSenderError(ConflictError):
    """A base has yet to arrive, and no device can upload it now."""


def key(job: JobRow) -> str:
    assert job.frozen
    return base_key(job.frozen) if job.base_state else model_key(job.name, job.frozen)


def is_stored(session: Session, job: JobRow) -> bool:
    """True also if nothing is frozen."""
    return job.base_state != "awaited" or _has_arrived(session, job.frozen)


def require_stored(session: Session, job: JobRow, now: float) -> None:
    if is_stored(session, job):
        return
    what = f"the frozen tensors of job {job.name!r}"
    sender = _sender(session, job.frozen, now)
    if sender is None:
        raise NoSenderError(
            f"{what} have yet to be uploaded, and no device that holds them is online and free "
            "to send them; `emberfl job export --trainable` does without them"
        )
    upload = session.get(UploadRow, (sender.id, job.frozen))
    done = upload.offset / max(upload.length, 1) if upload else 0
    raise ArrivingError(f"{sender.device} is uploading {what} ({done:.0%} so far)")


@contextmanager
def reading(aggregator: Aggregator, job: JobRow) -> Iterator[None]:
    """If the store turns out to have lost or damaged the base, a device is asked for it again.

    Readers go on trying meanwhile, as the store may come right by itself.
    """
    try:
        yield
    except (BadBlobError, FileNotFoundError):
        stored = (col(JobRow.frozen) == job.frozen, col(JobRow.base_state) == "stored")
        if job.base_state:
            with aggregator.transaction() as tx:
                tx.session.exec(update(JobRow).where(*stored).values(base_state="lost"))
        raise


def mark_stored(tx: Transaction, sha256: str | None) -> None:
    """For every job that shares it."""
    for job in tx.session.exec(select(JobRow).where(JobRow.frozen == sha256, _IS_WANTED)).all():
        job.base_state = "stored"
        _ask(tx, job, None)
    tx.chores = True


def awaited_uploads(session: Session) -> set[str]:
    """The assignments under which a part of a base has come."""
    awaited = select(JobRow.frozen).where(_IS_WANTED)
    return set(session.exec(select(UploadRow.assignment).where(col(UploadRow.sha256).in_(awaited))))


def needed(session: Session) -> tuple[set[str], set[str]]:
    """The hashes of those that a job or a promotion uses, and of those for assignments."""
    used, downloadable = set(), set()
    jobs = select(JobRow.frozen, JobRow.base_state, JobRow.initial_base, JobRow.state)
    for frozen, base_state, initial_base, state in session.exec(jobs):
        used.update([initial_base] if initial_base else [])
        if frozen and base_state:
            used.add(frozen)
            downloadable.update([] if state in ("finished", "cancelled") else [frozen])
    promoted = select(PromotionRow.frozen).where(col(PromotionRow.frozen).is_not(None))
    return {*used, *filter(None, session.exec(promoted))}, downloadable


def ask_senders(aggregator: Aggregator) -> None:
    """Sees to it that one device, if any can, is uploading each base that is awaited."""
    with aggregator.database.read() as session:
        awaited = set(session.exec(select(JobRow.frozen).where(_IS_WANTED)))
        due = [sha256 for sha256 in awaited if _is_due(session, sha256, aggregator.clock())]
    for sha256 in due:
        with aggregator.transaction() as tx:
            if _has_arrived(tx.session, sha256):
                mark_stored(tx, sha256)
                continue
            sender = _sender(tx.session, sha256, tx.now)
            for job in tx.session.exec(select(JobRow).where(JobRow.frozen == sha256)).all():
                _ask(tx, job, sender if sender and sender.job == job.name else None)


def pass_over(tx: Transaction, assignment: AssignmentRow) -> None:
    """Its device cannot send the base that it was asked for."""
    job = tx.session.get_one(JobRow, assignment.job)
    sharing = select(JobRow.name).where(JobRow.frozen == job.frozen)
    its_work = update(AssignmentRow).where(
        col(AssignmentRow.device) == assignment.device,
        col(AssignmentRow.job).in_(sharing),
        col(AssignmentRow.state) == "delivered",
    )
    tx.session.exec(its_work.values(lacks_base=True, moved_at=tx.now))
    story = f"{assignment.device} could not upload the frozen tensors of {job.name}"
    tx.tell("notice", story, job=job.name, device=assignment.device)
    _ask(tx, job, None)
    tx.chores = True


def _ask(tx: Transaction, job: JobRow, sender: AssignmentRow | None) -> None:
    before, job.base_sender = job.base_sender, sender.id if sender else None
    for changed in filter(None, {before} ^ {job.base_sender}):
        tx.wake.add(tx.session.get_one(AssignmentRow, changed).device)


def _has_arrived(session: Session, sha256: str | None) -> bool:
    stored = select(JobRow.name).where(JobRow.frozen == sha256, JobRow.base_state == "stored")
    return session.exec(stored.limit(1)).first() is not None


def _is_due(session: Session, sha256: str | None, now: float) -> bool:
    asked = set(session.exec(select(JobRow.base_sender).where(JobRow.frozen == sha256))) - {None}
    sender = _sender(session, sha256, now)
    return asked != ({sender.id} if sender else set()) or _has_arrived(session, sha256)


def _sender(session: Session, sha256: str | None, now: float) -> AssignmentRow | None:
    """Work that a device has delivered shows that it has had the base.

    The one that has been asked stays while it can. Then comes the one that has sent the most.
    """
    able = (
        select(AssignmentRow)
        .join(DeviceRow)
        .join(JobRow, col(JobRow.name) == AssignmentRow.job)
        .where(JobRow.frozen == sha256, _IS_WANTED, AssignmentRow.state == "delivered")
        .where(~col(AssignmentRow.of_namesake), AssignmentRow.round >= 0)
        .where(~col(AssignmentRow.lacks_base) | (AssignmentRow.moved_at < now - ASK_AGAIN_SECONDS))
        .where(~col(DeviceRow.revoked), col(DeviceRow.pause).is_(None))
        .where(DeviceRow.expected_by >= now)
        .where(col(DeviceRow.can).contains(queries.packed([SENDS_BASES])))
    )
    if asked := session.exec(able.where(AssignmentRow.id == JobRow.base_sender)).first():
        return asked
    its_upload = (col(UploadRow.assignment) == AssignmentRow.id) & (UploadRow.sha256 == sha256)
    best = able.outerjoin(UploadRow, its_upload).order_by(
        col(AssignmentRow.lacks_base),
        func.coalesce(UploadRow.offset, 0).desc(),
        col(AssignmentRow.assigned_at),
        col(AssignmentRow.id),
    )
    return session.exec(best.limit(1)).first()
