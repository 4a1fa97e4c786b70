"""Uploads that resume from a byte offset. Each is named by its assignment and its SHA-256."""

import secrets
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from operator import methodcaller

import humanize
from sqlalchemy import bindparam
from sqlmodel import Session, col, delete, select

from emberfl_aggregator.service import queries, spending
from emberfl_aggregator.service.context import Aggregator, Transaction
from emberfl_aggregator.service.refusals import ConflictError, NotFoundError, TooLargeError
from emberfl_aggregator.store.repositories import Piece, StoredBytes
from emberfl_aggregator.store.tables import AssignmentRow, JobRow, SegmentRow, UploadRow
from emberfl_shared.errors import EmberError
from emberfl_shared.wire.layout import MAX_MODEL_BYTES

UPLOADS = "uploads"
# A checkpoint of a bf16 model with three float32 moments is seven times the model.
SIZE_FACTOR = 8
SIZE_ALLOWANCE = 80 << 20  # for a task's own state, and the pinned samples
LEAST_MEAN_SEGMENT, SPARE_SEGMENTS = 1 << 10, 1000  # Each one is a file and a row.
_WITH_ASSIGNMENT = (
    select(AssignmentRow, UploadRow)
    .join(UploadRow)
    .where(AssignmentRow.id == bindparam("assignment"), AssignmentRow.device == bindparam("device"))
    .where(UploadRow.sha256 == bindparam("sha256"))
)


@dataclass(frozen=True)
class Upload:
    device: str
    assignment: str
    sha256: str


@dataclass(frozen=True)
class Segment:
    upload: Upload
    offset: int
    piece: Piece


def create(aggregator: Aggregator, upload: Upload, length: int, *, is_checkpoint: bool) -> int:
    """Begin an upload, or find it again. Returns its offset."""
    with aggregator.transaction() as tx:
        assignment = queries.own_assignment(tx.session, upload.device, upload.assignment)
        is_base = _require_wanted(tx.session, assignment, upload)
        if known := tx.session.get(UploadRow, (upload.assignment, upload.sha256)):
            if known.length != length:
                raise ConflictError(f"this upload was begun with a length of {known.length}")
            return known.offset
        model_bytes = 0 if is_base else tx.session.get_one(JobRow, assignment.job).changing_bytes
        limit = SIZE_ALLOWANCE + (SIZE_FACTOR * model_bytes or MAX_MODEL_BYTES)
        if length > limit:
            raise TooLargeError(f"an upload for this job is at most {humanize.naturalsize(limit)}")
        # A device sends one thing at a time, so any other unfinished upload is abandoned.
        spent = [] if is_base else forget_all_but(tx, assignment.id, assignment.checkpoint)
        tx.session.add(
            UploadRow(
                assignment=upload.assignment,
                sha256=upload.sha256,
                length=length,
                is_checkpoint=is_checkpoint,
                created_at=tx.now,
            )
        )
    delete_blobs(aggregator, spent)
    return 0


def position(aggregator: Aggregator, upload: Upload) -> UploadRow:
    with aggregator.database.read() as session:
        return _row(session, upload)[1]


def store(
    aggregator: Aggregator, upload: Upload, offset: int, content: bytes, *, is_checkpoint: bool
) -> Segment:
    """It counts once it has been recorded."""
    # A random suffix keeps a stalled request from overwriting its successor's segment.
    key = f"{UPLOADS}/{upload.assignment}/{offset}-{secrets.token_hex(8)}"
    piece = aggregator.uploads.put(
        key, content, assignment=upload.assignment, is_checkpoint=is_checkpoint
    )
    return Segment(upload, offset, piece)


def record(aggregator: Aggregator, segments: Sequence[Segment]) -> list[EmberError | None]:
    """Many devices' segments in one transaction. Gives each one's refusal, if any."""
    refusals: list[EmberError | None] = []
    with aggregator.transaction() as tx:
        for segment in segments:
            try:
                _record(tx, segment)
                refusals.append(None)
            except EmberError as refusal:
                refusals.append(refusal)
    delete_blobs(
        aggregator, (s.piece for s, refusal in zip(segments, refusals, strict=True) if refusal)
    )
    return refusals


def _record(tx: Transaction, segment: Segment) -> None:
    upload, piece = segment.upload, segment.piece
    assignment, row = _row(tx.session, upload)
    require_offset(row.offset, segment.offset)
    if row.segments >= SPARE_SEGMENTS + row.offset // LEAST_MEAN_SEGMENT:
        raise TooLargeError("this upload has come in too many tiny parts")
    row.offset, row.segments = row.offset + piece.length, row.segments + 1
    assignment.bytes_up += piece.length
    assignment.moved_at = tx.now
    if assignment.ended_at is not None:  # A base follows when the round's totals have been made.
        spending.add(tx.session, assignment.job, assignment.round, bytes_up=piece.length)
    tx.session.add(
        SegmentRow(
            assignment=upload.assignment,
            sha256=upload.sha256,
            offset=segment.offset,
            **asdict(piece),
        )
    )


def require_offset(actual: int, claimed: int) -> None:
    if actual != claimed:
        raise ConflictError(f"the upload is at offset {actual}, not {claimed}")


def finished(aggregator: Aggregator, session: Session, upload: Upload) -> StoredBytes:
    row = session.get(UploadRow, (upload.assignment, upload.sha256))
    if row is None or row.offset < row.length:
        got = f"{row.offset} of {row.length} bytes have" if row else "nothing has"
        raise ConflictError(f"the upload is not finished: {got} arrived")
    segments = session.exec(
        select(SegmentRow.store, SegmentRow.key, SegmentRow.length)
        .where(SegmentRow.assignment == upload.assignment, SegmentRow.sha256 == upload.sha256)
        .order_by(col(SegmentRow.offset))
    )
    return StoredBytes(aggregator.uploads, [Piece(*segment) for segment in segments])


def forget_all_but(tx: Transaction, assignment: str, keep: str | None) -> list[Piece]:
    """Delete rows, and return the blobs that can go once that is committed."""
    segments, uploads = (
        delete(table).where(col(table.assignment) == assignment, col(table.sha256) != (keep or ""))
        for table in (SegmentRow, UploadRow)
    )
    place = (col(SegmentRow.store), col(SegmentRow.key), col(SegmentRow.length))
    spent = [Piece(*segment) for segment in tx.session.exec(segments.returning(*place))]
    tx.session.exec(uploads)
    return spent


def delete_blobs(aggregator: Aggregator, spent: Iterable[Piece]) -> None:
    for piece in spent:
        aggregator.uploads.tidy(piece.store, methodcaller("delete", piece.key))


def _row(session: Session, upload: Upload) -> tuple[AssignmentRow, UploadRow]:
    found = session.exec(_WITH_ASSIGNMENT, params=asdict(upload)).first()
    if found is None:
        assignment = queries.own_assignment(session, upload.device, upload.assignment)
        _require_wanted(session, assignment, upload)
        raise NotFoundError("there is no such upload")
    _require_wanted(session, found[0], upload)
    return found[0], found[1]


def _require_wanted(session: Session, assignment: AssignmentRow, upload: Upload) -> bool:
    """Whether it is a base, the one thing that may come under an assignment that is over."""
    if assignment.state == "delivered":
        job = session.get_one(JobRow, assignment.job)
        if (job.base_sender, job.frozen) == (assignment.id, upload.sha256):
            return True
    queries.still_open(assignment)
    return False
