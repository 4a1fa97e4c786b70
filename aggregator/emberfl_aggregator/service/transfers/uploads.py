"""Uploads that resume from a byte offset. Each is named by its assignment and its SHA-256."""

import secrets
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from operator import methodcaller
from typing import Any

import humanize
from sqlalchemy import BigInteger, Row, String, bindparam, delete, insert, select, update
from sqlmodel import Session

from emberfl_aggregator.decisions.rounds import UNDECIDED
from emberfl_aggregator.service import queries, spending
from emberfl_aggregator.service.context import Aggregator, Transaction
from emberfl_aggregator.service.refusals import ConflictError, NotFoundError, TooLargeError
from emberfl_aggregator.store.repositories import Piece, StoredBytes
from emberfl_aggregator.store.tables import METADATA, AssignmentRow, JobRow
from emberfl_shared.errors import EmberError
from emberfl_shared.wire.layout import MAX_MODEL_BYTES

UPLOADS = "uploads"
# A checkpoint of a bf16 model with three float32 moments is seven times the model.
SIZE_FACTOR = 8
SIZE_ALLOWANCE = 80 << 20  # for a task's own state, and the pinned samples
LEAST_MEAN_SEGMENT, SPARE_SEGMENTS = 1 << 10, 1000  # Each one is a file and a row.

# These run for every megabyte, so they are built once, and make no objects of their rows.
_assignments, _uploads, _segments = (
    METADATA.tables[name] for name in ("assignments", "uploads", "segments")
)
_ID, _SHA256 = bindparam("of", type_=String), bindparam("named", type_=String)
_BYTES = bindparam("bytes", type_=BigInteger)
_THIS_UPLOAD = (_uploads.c.assignment == _ID, _uploads.c.sha256 == _SHA256)
_UPLOAD = (
    select(_uploads, *_assignments.c["device", "helper", "state", "job", "round", "ended_at"])
    .join(_assignments)
    .where(*_THIS_UPLOAD)
)
_PIECES = (
    select(*_segments.c["store", "key", "length"])
    .where(_segments.c.assignment == _ID, _segments.c.sha256 == _SHA256)
    .order_by(_segments.c.offset)
)
_ADD_UPLOAD, _ADD_SEGMENT = insert(_uploads), insert(_segments)
_ADVANCE = (
    update(_uploads)
    .where(*_THIS_UPLOAD)
    .values(offset=_uploads.c.offset + _BYTES, segments=_uploads.c.segments + 1)
)
_COUNT = (
    update(_assignments)
    .where(_assignments.c.id == _ID)
    .values(bytes_up=_assignments.c.bytes_up + _BYTES, moved_at=bindparam("now"))
)
_FORGET_SEGMENTS = (
    delete(_segments)
    .where(_segments.c.assignment == _ID, _segments.c.sha256 != _SHA256)
    .returning(*_segments.c["store", "key", "length"])
)
_FORGET_UPLOADS = delete(_uploads).where(_uploads.c.assignment == _ID, _uploads.c.sha256 != _SHA256)


@dataclass(frozen=True)
class Upload:
    device: str
    assignment: str
    sha256: str

    @property
    def key(self) -> dict[str, str]:
        return {"of": self.assignment, "named": self.sha256}


@dataclass(frozen=True)
class Position:
    offset: int
    length: int
    is_checkpoint: bool


@dataclass(frozen=True)
class Segment:
    upload: Upload
    offset: int
    piece: Piece


def create(aggregator: Aggregator, upload: Upload, length: int, *, is_checkpoint: bool) -> Position:
    """Begin an upload, or find it again."""
    with aggregator.transaction() as tx:
        assignment = queries.own_assignment(tx.session, upload.device, upload.assignment)
        is_base = _require_wanted(tx.session, assignment, upload)
        if known := _find(tx.session, upload):
            if known.length != length:
                raise ConflictError(f"this upload was begun with a length of {known.length}")
            return Position(known.offset, length, known.is_checkpoint)
        model_bytes = 0 if is_base else tx.session.get_one(JobRow, assignment.job).changing_bytes
        limit = SIZE_ALLOWANCE + (SIZE_FACTOR * model_bytes or MAX_MODEL_BYTES)
        if length > limit:
            raise TooLargeError(f"an upload for this job is at most {humanize.naturalsize(limit)}")
        # A device sends one thing at a time, so any other unfinished upload is abandoned.
        spent = [] if is_base else forget_all_but(tx, assignment.id, assignment.checkpoint)
        new = {"length": length, "is_checkpoint": is_checkpoint, "created_at": tx.now}
        tx.session.connection().execute(
            _ADD_UPLOAD, new | {"assignment": upload.assignment, "sha256": upload.sha256}
        )
    delete_blobs(aggregator, spent)
    return Position(0, length, is_checkpoint)


def position(aggregator: Aggregator, upload: Upload) -> Position:
    with aggregator.database.read() as session:
        row = _wanted(session, upload)
    return Position(row.offset, row.length, row.is_checkpoint)


def store(
    aggregator: Aggregator,
    upload: Upload,
    offset: int,
    content: list[bytes],
    *,
    is_checkpoint: bool,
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
    upload, piece, execute = segment.upload, segment.piece, tx.session.connection().execute
    row = _wanted(tx.session, upload)
    require_offset(row.offset, segment.offset)
    require_room(row.length, row.offset + piece.length)
    if row.segments >= SPARE_SEGMENTS + row.offset // LEAST_MEAN_SEGMENT:
        raise TooLargeError("this upload has come in too many tiny parts")
    place = {"assignment": upload.assignment, "sha256": upload.sha256, "offset": segment.offset}
    execute(_ADD_SEGMENT, place | vars(piece))
    execute(_ADVANCE, upload.key | {"bytes": piece.length})
    execute(_COUNT, {"of": upload.assignment, "bytes": piece.length, "now": tx.now})
    if row.ended_at is not None:  # A base follows when the round's totals have been made.
        spending.add(tx.session, row.job, row.round, bytes_up=piece.length)


def require_room(length: int, end: int) -> None:
    if end > length:
        raise TooLargeError(f"the body runs past the upload's length of {length}")


def require_offset(actual: int, claimed: int) -> None:
    if actual != claimed:
        raise ConflictError(f"the upload is at offset {actual}, not {claimed}")


def finished(aggregator: Aggregator, session: Session, upload: Upload) -> StoredBytes:
    row = _find(session, upload)
    if row is None or row.offset < row.length:
        got = f"{row.offset} of {row.length} bytes have" if row else "nothing has"
        raise ConflictError(f"the upload is not finished: {got} arrived")
    segments = session.connection().execute(_PIECES, upload.key)
    return StoredBytes(aggregator.uploads, [Piece(*segment) for segment in segments])


def forget_all_but(tx: Transaction, assignment: str, keep: str | None) -> list[Piece]:
    """Delete rows, and return the blobs that can go once that is committed."""
    execute, kept = tx.session.connection().execute, {"of": assignment, "named": keep or ""}
    spent = [Piece(*segment) for segment in execute(_FORGET_SEGMENTS, kept)]
    execute(_FORGET_UPLOADS, kept)
    return spent


def delete_blobs(aggregator: Aggregator, spent: Iterable[Piece]) -> None:
    for piece in spent:
        aggregator.uploads.tidy(piece.store, methodcaller("delete", piece.key))


def _find(session: Session, upload: Upload) -> Row[Any] | None:
    return session.connection().execute(_UPLOAD, upload.key).first()


def _wanted(session: Session, upload: Upload) -> Row[Any]:
    row = _find(session, upload)
    if not (row and upload.device in (row.device, row.helper) and row.state in UNDECIDED):
        assignment = queries.own_assignment(session, upload.device, upload.assignment)
        _require_wanted(session, assignment, upload)
    if row is None:
        raise NotFoundError("there is no such upload")
    return row


def _require_wanted(session: Session, assignment: AssignmentRow, upload: Upload) -> bool:
    """Whether it is a base, the one thing that may come under an assignment that is over."""
    if assignment.state == "delivered":
        job = session.get_one(JobRow, assignment.job)
        if (job.base_sender, job.frozen) == (assignment.id, upload.sha256):
            return True
    queries.still_open(assignment)
    return False
