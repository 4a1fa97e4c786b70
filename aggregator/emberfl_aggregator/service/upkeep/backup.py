"""Copies a fleet's state from one set of stores to another: backup, restore, and moving."""

import json
import secrets
import shutil
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

from sqlmodel import Session, col, delete, func, select, update

from emberfl_aggregator.service.access import revocations
from emberfl_aggregator.service.models import promotions
from emberfl_aggregator.service.upkeep import inventory
from emberfl_aggregator.service.upkeep.inventory import Findings, Item
from emberfl_aggregator.store.blobs import FolderStore
from emberfl_aggregator.store.repositories import MAIN
from emberfl_aggregator.store.stores import (
    OWNER_KEY,
    Stores,
    StoreUrls,
    blob_store,
    claim,
    holding,
    owner_of,
)
from emberfl_aggregator.store.tables import (
    METADATA,
    ConstantRow,
    DeviceRow,
    EventRow,
    JobRow,
    SegmentRow,
    SessionRow,
    TokenRow,
)
from emberfl_shared.errors import BadBlobError, EmberError
from emberfl_shared.system.durable import read_chunks, write_durably
from emberfl_shared.wire.trust import PROFILE_FILE

ROWS_AT_ONCE = 2000
_NEXT_OWNER = "copying"
_ORIGINAL = "original"  # where the state was that this is a copy of


def back_up(source: StoreUrls, folder: Path) -> Findings:
    if folder.exists() and any(folder.iterdir()):
        raise EmberError(f"{folder} is not empty; back up into a new folder")
    try:
        return _copy(source, StoreUrls(folder), restoring=False)
    except BaseException:
        for path in folder.glob("*"):  # so that it cannot be taken for a backup
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        raise


def restore(folder: Path, target: StoreUrls) -> Findings:
    with holding(folder):  # What an aggregator did after the copy would be lost.
        return _copy(StoreUrls(folder), target, restoring=True)


def _copy(source_urls: StoreUrls, target_urls: StoreUrls, *, restoring: bool) -> Findings:
    """Blobs first, and all rows in one transaction, so an interrupted copy can be made again."""
    with inventory.existing(source_urls) as source:
        target = Stores(replace(target_urls, checkpoint_stores=()))
        with closing(target.database):
            _require_empty(target)
            # With its original's name, a copy could open the live stores and collect their blobs.
            fleet = target.constant(_NEXT_OWNER, lambda: secrets.token_hex(16))
            claim(target.blobs, fleet)

            def fetch(item: Item) -> Item:
                with suppress(BadBlobError):
                    for piece in item.pieces:
                        target.blobs.put(piece.key, source.uploads.stream([piece]))
                return replace(item, pieces=tuple(replace(p, store=MAIN) for p in item.pieces))

            revoked, notes = _revoked_since(source, target) if restoring else (set(), [])
            revoked |= revocations.recorded(source)
            revocations.record(target, revoked)
            with (
                inventory.settled(source, target.uploads, fetch) as (snapshot, findings),
                target.database.write() as session,
            ):
                _copy_rows(snapshot, session, target.database.is_shared)
                original = [str(source.state.absolute()), source.blobs.title]
                session.merge(ConstantRow(name=_ORIGINAL, value=json.dumps(original)))
                session.get_one(ConstantRow, OWNER_KEY).value = fleet
                _drop_what_goes_stale(session)
                notes += revocations.enforce(session, revoked)
                notes += _promoted(session) if restoring else []
    profile, copy = source_urls.state / PROFILE_FILE, target_urls.state / PROFILE_FILE
    if profile.exists() and not copy.exists():
        write_durably(copy, read_chunks(profile))
    return findings.model_copy(update={"notes": [*findings.notes, *notes]})


def _require_empty(target: Stores) -> None:
    with target.database.read() as session:
        constants = select(ConstantRow.name).where(ConstantRow.name != _NEXT_OWNER)
        queries = (constants, select(DeviceRow.name), select(JobRow.name))
        if any(session.exec(query).first() for query in queries):
            raise EmberError(
                f"{target.database.title} already holds a fleet; restore into an empty one"
            )


def _revoked_since(backup: Stores, target: Stores) -> tuple[set[str], list[str]]:
    """By what is left of the original, by a state folder that was set aside, or a later backup."""
    parents = {state.absolute().parent for state in (backup.state, target.state)}
    beside = (found for parent in parents for found in parent.glob(f"*/{revocations.REVOKED}"))
    revoked = revocations.found_in(*(FolderStore(found.parent) for found in beside))
    with backup.database.read() as session:
        original = session.get(ConstantRow, _ORIGINAL)
    is_sure = False
    for place in json.loads(original.value) if original else ():
        with suppress(OSError, EmberError):
            store = blob_store(place)
            revoked |= revocations.found_in(store)
            is_sure |= store.title != target.blobs.title and owner_of(store) is not None
    doubt = (
        "if this is a backup, not all that was revoked since may be known: "
        "check `emberfl token list` and `emberfl fleet`"
    )
    return revoked, [] if is_sure else [doubt]


def _drop_what_goes_stale(session: Session) -> None:
    """Nobody can say later who has logged out, joined, or fetched another model."""
    session.exec(delete(SessionRow))
    session.exec(delete(TokenRow).where(col(TokenRow.kind) == "join"))
    session.exec(update(DeviceRow).values(shelf={}))


def _promoted(session: Session) -> list[str]:
    return [
        f"round {row.round} of {row.job} is the promoted one under the name {row.name}, and "
        "replaces any other on devices"
        for row in promotions.current(session)
    ]


def _copy_rows(snapshot: Session, session: Session, is_postgres: bool) -> None:
    session.exec(delete(ConstantRow))
    for table in METADATA.sorted_tables:
        rows = snapshot.connection().execute(
            table.select().execution_options(yield_per=ROWS_AT_ONCE)
        )
        for some in rows.mappings().partitions():
            session.connection().execute(table.insert(), [dict(row) for row in some])
    session.exec(update(SegmentRow).values(store=MAIN))
    if is_postgres:
        counter = func.pg_get_serial_sequence(EventRow.__tablename__, "id")
        session.exec(select(func.setval(counter, func.max(col(EventRow.id)))))
