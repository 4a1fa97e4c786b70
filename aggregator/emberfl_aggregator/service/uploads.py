"""Uploads that resume from a byte offset. Each is named by its assignment and its SHA-256."""

import secrets
from collections.abc import Iterator
from dataclasses import dataclass

import humanize
from sqlmodel import Session, col, delete, select

from emberfl_aggregator.service import queries
from emberfl_aggregator.service.context import Aggregator, Change
from emberfl_aggregator.service.refusals import ConflictError, NotFoundError, TooLargeError
from emberfl_aggregator.store.blobs import BlobStore
from emberfl_aggregator.store.tables import AssignmentRow, JobRow, SegmentRow, UploadRow
from emberfl_shared.errors import BadBlobError
from emberfl_shared.layout import MAX_MODEL_BYTES

# A checkpoint of a bf16 model with three float32 moments is seven times the model.
SIZE_FACTOR = 8
SIZE_ALLOWANCE = 80 << 20  # for a task's own state, and the pinned samples


@dataclass(frozen=True)
class Upload:
    device: str
    assignment: str
    sha256: str

    @property
    def prefix(self) -> str:
        return f"uploads/{self.assignment}/{self.sha256}"


@dataclass(frozen=True)
class StoredBytes:
    """Blobs that read as one."""

    blobs: BlobStore
    parts: list[tuple[str, int]]  # key and length

    @property
    def length(self) -> int:
        return sum(length for _, length in self.parts)

    def stream(self, start: int = 0) -> Iterator[bytes]:
        for key, length in self.parts:
            if start < length:
                try:
                    yield from self.blobs.stream(key, start)
                except FileNotFoundError:
                    raise BadBlobError("a part of it is missing from the blob store") from None
            start = max(0, start - length)


def create(aggregator: Aggregator, upload: Upload, length: int) -> int:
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
        spent = forget_all_but(change, assignment, assignment.checkpoint)
        change.session.add(
            UploadRow(
                assignment=upload.assignment,
                sha256=upload.sha256,
                length=length,
                created_at=change.now,
            )
        )
    delete_blobs(aggregator, spent)
    return 0


def position(aggregator: Aggregator, upload: Upload) -> tuple[int, int]:
    """Offset and length."""
    with aggregator.database.read() as session:
        row = _row(session, upload)[1]
        return row.offset, row.length


def append(aggregator: Aggregator, upload: Upload, offset: int, content: bytes) -> None:
    # A random suffix keeps a stalled request from overwriting its successor's segment.
    key = f"{upload.prefix}/{offset}-{secrets.token_hex(4)}"
    aggregator.blobs.put(key, content)
    try:
        with aggregator.change() as change:
            assignment, row = _row(change.session, upload)
            require_offset(row.offset, offset)
            row.offset += len(content)
            assignment.bytes_up += len(content)
            assignment.moved_at = change.now
            change.session.add(
                SegmentRow(
                    assignment=upload.assignment,
                    sha256=upload.sha256,
                    offset=offset,
                    length=len(content),
                    key=key,
                )
            )
    except ConflictError:
        aggregator.blobs.delete(key)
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
        select(SegmentRow.key, SegmentRow.length)
        .where(SegmentRow.assignment == upload.assignment, SegmentRow.sha256 == upload.sha256)
        .order_by(col(SegmentRow.offset))
    )
    return StoredBytes(aggregator.blobs, list(segments))


def forget_all_but(change: Change, assignment: AssignmentRow, keep: str | None) -> list[Upload]:
    """Delete rows, and return the uploads whose blobs can go once that is committed."""
    query = select(UploadRow.sha256).where(UploadRow.assignment == assignment.id)
    hashes = [sha256 for sha256 in change.session.exec(query) if sha256 != keep]
    for table in (SegmentRow, UploadRow) if hashes else ():
        spent = (col(table.assignment) == assignment.id) & col(table.sha256).in_(hashes)
        change.session.exec(delete(table).where(spent))
    return [Upload(assignment.device, assignment.id, sha256) for sha256 in hashes]


def delete_blobs(aggregator: Aggregator, spent: list[Upload]) -> None:
    for upload in spent:
        aggregator.blobs.delete(upload.prefix)


def _row(session: Session, upload: Upload) -> tuple[AssignmentRow, UploadRow]:
    assignment = queries.open_assignment(session, upload.device, upload.assignment)
    row = session.get(UploadRow, (upload.assignment, upload.sha256))
    if row is None:
        raise NotFoundError("there is no such upload")
    return assignment, row
