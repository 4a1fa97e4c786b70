"""Uploads that resume from a byte offset. Each is named by its assignment and its SHA-256."""

import secrets
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from operator import methodcaller

import humanize
from sqlmodel import Session, col, delete, select

from emberfl_aggregator.service import queries
from emberfl_aggregator.service.context import Aggregator, Change
from emberfl_aggregator.service.refusals import ConflictError, NotFoundError, TooLargeError
from emberfl_aggregator.store.repositories import Piece, StoredBytes
from emberfl_aggregator.store.tables import AssignmentRow, JobRow, SegmentRow, UploadRow
from emberfl_shared.errors import EmberError
from emberfl_shared.layout import MAX_MODEL_BYTES

UPLOADS = "uploads"
# A checkpoint of a bf16 model with three float32 moments is seven times the model.
SIZE_FACTOR = 8
SIZE_ALLOWANCE = 80 << 20  # for a task's own state, and the pinned samples
LEAST_MEAN_SEGMENT, SPARE_SEGMENTS = 1 << 10, 1000  # Each one is a file and a row.


@dataclass(frozen=True)
class Upload:
    device: str
    assignment: str
    sha256: str


def create(aggregator: Aggregator, upload: Upload, length: int, *, is_checkpoint: bool) -> int:
    """Begin an upload, or find it again. Returns its offset."""
    with aggregator.change() as change:
        assignment = queries.open_assignment(change.session, upload.device, upload.assignment)
        if known := change.session.get(UploadRow, (upload.assignment, upload.sha256)):
            if known.length != length:
                raise ConflictError(f"this upload was begun with a length of {known.length}")
            return known.offset
        model_bytes = change.session.get_one(JobRow, assignment.job).changing_bytes
        limit = SIZE_ALLOWANCE + (SIZE_FACTOR * model_bytes or MAX_MODEL_BYTES)
        if length > limit:
            raise TooLargeError(f"an upload for this job is at most {humanize.naturalsize(limit)}")
        # A device sends one thing at a time, so any other unfinished upload is abandoned.
        spent = forget_all_but(change, assignment.id, assignment.checkpoint)
        change.session.add(
            UploadRow(
                assignment=upload.assignment,
                sha256=upload.sha256,
                length=length,
                is_checkpoint=is_checkpoint,
                created_at=change.now,
            )
        )
    delete_blobs(aggregator, spent)
    return 0


def position(aggregator: Aggregator, upload: Upload) -> UploadRow:
    with aggregator.database.read() as session:
        return _row(session, upload)[1]


def append(
    aggregator: Aggregator, upload: Upload, offset: int, content: bytes, *, is_checkpoint: bool
) -> None:
    # A random suffix keeps a stalled request from overwriting its successor's segment.
    key = f"{UPLOADS}/{upload.assignment}/{offset}-{secrets.token_hex(8)}"
    piece = aggregator.uploads.put(
        key, content, assignment=upload.assignment, is_checkpoint=is_checkpoint
    )
    try:
        with aggregator.change() as change:
            assignment, row = _row(change.session, upload)
            require_offset(row.offset, offset)
            row.offset, row.segments = row.offset + len(content), row.segments + 1
            if row.segments > SPARE_SEGMENTS + row.offset // LEAST_MEAN_SEGMENT:
                raise TooLargeError("this upload has come in too many tiny parts")
            assignment.bytes_up += len(content)
            assignment.moved_at = change.now
            change.session.add(
                SegmentRow(
                    assignment=upload.assignment,
                    sha256=upload.sha256,
                    offset=offset,
                    **asdict(piece),
                )
            )
    except EmberError:  # After any other failure, the row may yet have been committed.
        delete_blobs(aggregator, [piece])
        raise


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


def forget_all_but(change: Change, assignment: str, keep: str | None) -> list[Piece]:
    """Delete rows, and return the blobs that can go once that is committed."""
    segments, uploads = (
        delete(table).where(col(table.assignment) == assignment, col(table.sha256) != (keep or ""))
        for table in (SegmentRow, UploadRow)
    )
    place = (col(SegmentRow.store), col(SegmentRow.key), col(SegmentRow.length))
    spent = [Piece(*segment) for segment in change.session.exec(segments.returning(*place))]
    change.session.exec(uploads)
    return spent


def delete_blobs(aggregator: Aggregator, spent: Iterable[Piece]) -> None:
    for piece in spent:
        aggregator.uploads.tidy(piece.store, methodcaller("delete", piece.key))


def _row(session: Session, upload: Upload) -> tuple[AssignmentRow, UploadRow]:
    assignment = queries.open_assignment(session, upload.device, upload.assignment)
    row = session.get(UploadRow, (upload.assignment, upload.sha256))
    if row is None:
        raise NotFoundError("there is no such upload")
    return assignment, row
