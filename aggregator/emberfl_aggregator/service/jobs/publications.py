"""Signed task code, which the aggregator only passes on. It is for each device to verify."""

import hashlib

from sqlalchemy import String, cast
from sqlmodel import Session, col, select

from emberfl_aggregator.decisions.publishing import DIFFERS, FITS
from emberfl_aggregator.service import queries
from emberfl_aggregator.service.context import Aggregator
from emberfl_aggregator.service.refusals import ConflictError
from emberfl_aggregator.service.rounds import task_versions
from emberfl_aggregator.store.tables import DeviceRow, JobRow, PublicationRow
from emberfl_shared.errors import EmberError
from emberfl_shared.publishing import archives, signatures
from emberfl_shared.views import ENDED
from emberfl_shared.views.publications import PublishRequest
from emberfl_shared.wire.publications import Publication, key_id, rank

ARCHIVES = "tasks"
_REMEDY = "raise `version` in the task's class"


def archive_key(sha256: str) -> str:
    return f"{ARCHIVES}/{sha256}"


def publish(aggregator: Aggregator, actor: str, request: PublishRequest) -> bool:
    """Whether it is new. The same again has the devices that refused it try once more."""
    signed = request.publication
    if hashlib.sha256(request.archive).hexdigest() != signed.sha256:
        raise EmberError("the archive is not the one that was signed")
    if not signatures.is_signed(signed):
        raise EmberError("the signature is not that of the key which it names")
    archives.check(request.archive)
    with aggregator.database.read() as session:
        _is_new(session, request)
    aggregator.blobs.put(archive_key(signed.sha256), request.archive)
    with aggregator.transaction() as tx:
        if is_new := _is_new(tx.session, request):
            tx.session.add(
                PublicationRow(
                    task=signed.task,
                    key_id=key_id(signed.key),
                    version=signed.version,
                    sha256=signed.sha256,
                    signed=signed.model_dump(),
                    published_at=tx.now,
                    published_by=actor,
                )
            )
        story = f"version {signed.version} of {signed.task} was published{' again' * (not is_new)}"
        tx.tell("task_published", story, actor=actor)
        names = queries.targeted(signed.task, ()).where(~col(DeviceRow.revoked))
        tx.wake.update(tx.session.exec(names))
        has_tried = cast(col(DeviceRow.trials), String) != "{}"
        for device in tx.session.exec(
            select(DeviceRow).where(has_tried, col(DeviceRow.name).in_(names))
        ).all():
            forget_failures(device, signed.task)
    return is_new


def forget_failures(device: DeviceRow, task: str) -> None:
    if task in device.trials:
        passed = {
            version: {job: said for job, said in verdicts.items() if said in (FITS, DIFFERS)}
            for version, verdicts in device.trials[task].items()
        }
        device.trials = device.trials | {task: passed}


def latest(session: Session) -> list[PublicationRow]:
    """Of each task and key."""
    rows = sorted(session.exec(select(PublicationRow)), key=lambda r: (r.task, rank(r.version)))
    return list({(row.task, row.key_id): row for row in rows}.values())


def prune(aggregator: Aggregator) -> set[str]:
    """Drops the versions that are superseded and that no job runs. Returns the others' archives."""
    with aggregator.database.read() as session:
        if not _superseded(session):
            return set(session.exec(select(PublicationRow.sha256)))
    with aggregator.transaction() as tx:
        for row in _superseded(tx.session):
            tx.session.delete(row)
        return set(tx.session.exec(select(PublicationRow.sha256)))


def _superseded(session: Session) -> list[PublicationRow]:
    rows, newest = session.exec(select(PublicationRow)).all(), latest(session)
    unended = select(JobRow.task, JobRow.task_version).where(col(JobRow.state).not_in(ENDED))
    in_use = {(task, version) for task, version in session.exec(unended)} if rows else set()
    return [row for row in rows if row not in newest and (row.task, row.version) not in in_use]


def _is_new(session: Session, request: PublishRequest) -> bool:
    signed = request.publication
    task, version = signed.task, signed.version
    for row in latest(session):
        if (row.task, row.key_id) == (task, key_id(signed.key)):
            if Publication(**row.signed).signed_bytes() == signed.signed_bytes():
                return False
            if rank(row.version) >= rank(version):
                raise ConflictError(f"version {row.version} of {task} is published; {_REMEDY}")
    names = session.exec(queries.targeted(task, ()).where(~col(DeviceRow.revoked))).all()
    codes = {n: c for n, c in task_versions.held(session, task, names).items() if c and c.version}
    if codes and all(rank(code.version) > rank(version) for code in codes.values()):
        raise ConflictError(
            f"all devices have a higher version of {task} than {version}; {_REMEDY}"
        )
    for name, code in sorted(codes.items()):
        if code.version == version and request.digest not in (None, code.digest):
            raise ConflictError(f"{name} has other code as version {version} of {task}; {_REMEDY}")
    return True
