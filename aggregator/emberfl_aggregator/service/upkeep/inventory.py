"""The blobs that a database needs, and whether its stores hold them intact."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass

from pydantic import Field, TypeAdapter, ValidationError
from sqlmodel import Session, col, func, select

from emberfl_aggregator.service.jobs import publications
from emberfl_aggregator.service.models import promotions
from emberfl_aggregator.service.transfers import bases
from emberfl_aggregator.service.upkeep import garbage_collection
from emberfl_aggregator.store.models import base_key, layout_key, model_key, promoted_key
from emberfl_aggregator.store.repositories import MAIN, Piece, Repositories
from emberfl_aggregator.store.stores import DATABASE_FILE, OWNER_KEY, Stores, StoreUrls, owner_of
from emberfl_aggregator.store.tables import (
    METADATA,
    ConstantRow,
    JobRow,
    PublicationRow,
    SegmentRow,
    UploadRow,
)
from emberfl_shared.errors import BadBlobError, EmberError
from emberfl_shared.fields import Message
from emberfl_shared.system.durable import sha256_of
from emberfl_shared.wire.layout import TensorSpec, layout_sha256

TRIES = 20
_ANY_LENGTH = 1 << 62


class Findings(Message):
    rows: int
    blobs: int
    blob_bytes: int
    faults: list[str] = Field(default_factory=list)
    lost_checkpoints: list[str] = Field(default_factory=list)  # Devices can do without these.
    notes: list[str] = Field(default_factory=list)


@dataclass(frozen=True)
class Item:
    title: str
    pieces: tuple[Piece, ...]
    sha256: str | None  # None for an upload that is under way
    is_checkpoint: bool = False
    is_layout: bool = False


@contextmanager
def existing(urls: StoreUrls) -> Iterator[Stores]:
    if not urls.database and not (urls.state / DATABASE_FILE).is_file():
        raise EmberError(f"{urls.state} holds no aggregator's state; name it with --state")
    stores = Stores(urls)
    with closing(stores.database):
        with stores.database.read() as session:
            if (fleet := session.get(ConstantRow, OWNER_KEY)) is None:
                raise EmberError(f"{stores.database.title} holds no fleet")
            _require_own_store(stores, fleet.value)
        yield stores


def _require_own_store(stores: Stores, fleet: str) -> None:
    if owner_of(stores.blobs) != fleet.encode():
        raise EmberError(
            f"{stores.blobs.title} is not the store that goes with {stores.database.title}; if its "
            "aggregator has a --store, give that to `verify` or `backup`, and restore the backup"
        )


def verify(urls: StoreUrls) -> Findings:
    with existing(urls) as stores, settled(stores, stores.uploads) as (session, findings):
        if stores.database.is_shared:
            return findings
        lines = session.connection().exec_driver_sql("PRAGMA integrity_check").scalars()
        faults = [f"the database is damaged: {line}" for line in lines if line != "ok"]
        return findings.model_copy(update={"faults": faults + findings.faults})


@contextmanager
def settled(
    source: Stores, judged: Repositories, fetch: Callable[[Item], Item] = lambda item: item
) -> Iterator[tuple[Session, Findings]]:
    """A snapshot, and what became of its items once fetched and checked in `judged`.

    A running aggregator collects blobs meanwhile, so an item counts as lost only if a later
    snapshot still needs it.
    """
    sizes: dict[Item, int | None] = {}
    for _ in range(TRIES):
        with source.database.read() as session:
            needed = items(session)
            fresh = [item for item in needed if item not in sizes]
            sizes |= {item: _intact_size(judged, fetch(item)) for item in fresh}
            if any(sizes[item] is None and not item.is_checkpoint for item in fresh):
                continue
            lost = [item for item in needed if sizes[item] is None]
            tables = METADATA.sorted_tables
            yield (
                session,
                Findings(
                    rows=sum(
                        session.exec(select(func.count()).select_from(t)).one() for t in tables
                    ),
                    blobs=sum(len(item.pieces) for item in needed if item not in lost),
                    blob_bytes=sum(sizes[item] or 0 for item in needed),
                    faults=[
                        f"{item.title} is missing or damaged"
                        for item in lost
                        if not item.is_checkpoint
                    ],
                    lost_checkpoints=[
                        f"{item.title} is gone" for item in lost if item.is_checkpoint
                    ],
                    notes=_awaited_bases(session),
                ),
            )
            return
    raise EmberError("rounds close faster than their blobs can be read; pause the jobs meanwhile")


def items(session: Session) -> list[Item]:
    """Those that last the shortest come first."""
    pieces = defaultdict(list)
    for segment in session.exec(select(SegmentRow).order_by(col(SegmentRow.offset))):
        piece = Piece(segment.store, segment.key, segment.length)
        pieces[segment.assignment, segment.sha256].append(piece)
    in_use = garbage_collection.with_needed_uploads(session)
    found = [
        Item(
            f"{'a checkpoint' if upload.is_checkpoint else 'an update'} of {upload.assignment}",
            tuple(pieces[upload.assignment, upload.sha256]),
            upload.sha256 if upload.offset == upload.length else None,
            upload.is_checkpoint,
        )
        for upload in session.exec(select(UploadRow))
        if upload.assignment in in_use
    ]
    for job in session.exec(select(JobRow).where(~col(JobRow.deleted))).all():
        for sha256 in sorted(garbage_collection.needed_models(session, job)[0]):
            title = f"the model {sha256[:12]} of job {job.name}"
            found.append(Item(title, _whole(model_key(job.name, sha256)), sha256))
        if layout := job.layout_sha256:
            title = f"the layout of job {job.name}"
            found.append(Item(title, _whole(layout_key(job.name, layout)), layout, is_layout=True))
    has_come = col(JobRow.base_state).in_(("stored", "lost"))
    stored = select(JobRow.frozen, func.min(JobRow.name)).where(has_come)
    for base, name in session.exec(stored.group_by(col(JobRow.frozen))):
        if base:
            title = f"the base {base[:12]} of job {name}"
            found.append(Item(title, _whole(base_key(base)), base))
    for code in session.exec(select(PublicationRow)):
        title = f"version {code.version} of the task {code.task}"
        found.append(Item(title, _whole(publications.archive_key(code.sha256)), code.sha256))
    return found + _promoted(session, {item.pieces for item in found})


def _promoted(session: Session, listed: set[tuple[Piece, ...]]) -> list[Item]:
    """With the bases that no job's row stands for."""
    found = {}
    for row in promotions.kept(session):
        title = f"the promoted model of job {row.job}"
        found[row.sha256] = Item(title, _whole(promoted_key(row.sha256)), row.sha256)
        job = None if row.job_deleted else session.get(JobRow, row.job)
        # A site fetches the base only once a device asks, and can do so again.
        is_from_above = row.actor and promotions.FROM_ABOVE in row.actor
        if row.frozen and not (is_from_above or (job and job.base_state)):
            found[row.frozen] = Item(
                f"the base of {title}", _whole(base_key(row.frozen)), row.frozen
            )
    return [item for item in found.values() if item.pieces not in listed]


def _awaited_bases(session: Session) -> list[str]:
    return [
        f"the frozen tensors of job {job.name} are on its devices only, until one has uploaded them"
        for job in session.exec(select(JobRow).where(JobRow.base_state == "awaited")).all()
        if not bases.is_stored(session, job)
    ]


def _whole(key: str) -> tuple[Piece, ...]:
    return (Piece(MAIN, key, _ANY_LENGTH),)


def _intact_size(repositories: Repositories, item: Item) -> int | None:
    size = 0

    def counted() -> Iterator[bytes]:
        nonlocal size
        for chunk in repositories.stream(item.pieces):
            size += len(chunk)
            yield chunk

    try:
        if item.is_layout:
            found = layout_sha256(
                TypeAdapter(dict[str, TensorSpec]).validate_json(b"".join(counted()))
            )
        else:
            found = sha256_of(counted())
    except (BadBlobError, ValidationError):
        return None
    return size if item.sha256 in (None, found) else None
