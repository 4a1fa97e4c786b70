"""Copies a fleet's state from one set of stores to another: backup, restore, and moving."""

import secrets
import shutil
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

from sqlmodel import Session, col, delete, func, select, update

from emberfl_aggregator.service import inventory
from emberfl_aggregator.service.inventory import Findings, Item
from emberfl_aggregator.store.repositories import MAIN
from emberfl_aggregator.store.stores import OWNER_KEY, Places, Stores, claim, holding
from emberfl_aggregator.store.tables import (
    METADATA,
    ConstantRow,
    DeviceRow,
    EventRow,
    JobRow,
    SegmentRow,
)
from emberfl_shared.durable import read_chunks, write_durably
from emberfl_shared.errors import BadBlobError, EmberError
from emberfl_shared.trust import PROFILE_FILE

ROWS_AT_ONCE = 2000
_NEXT_OWNER = "copying"


def back_up(source: Places, folder: Path) -> Findings:
    if folder.exists() and any(folder.iterdir()):
        raise EmberError(f"{folder} is not empty; back up into a new folder")
    try:
        return _copy(source, Places(folder))
    except BaseException:
        for path in folder.glob("*"):  # so that it cannot be taken for a backup
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        raise


def restore(folder: Path, target: Places) -> Findings:
    with holding(folder):  # What an aggregator did after the copy would be lost.
        return _copy(Places(folder), target)


def _copy(source_places: Places, target_places: Places) -> Findings:
    """Blobs first, and all rows in one transaction, so an interrupted copy can be made again."""
    with inventory.existing(source_places) as source:
        target = Stores(replace(target_places, checkpoint_stores=()))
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

            with inventory.settled(source, target.uploads, fetch) as (snapshot, findings):
                _copy_rows(snapshot, target, fleet)
    profile, copy = source_places.state / PROFILE_FILE, target_places.state / PROFILE_FILE
    if profile.exists() and not copy.exists():
        write_durably(copy, read_chunks(profile))
    return findings


def _require_empty(target: Stores) -> None:
    with target.database.read() as session:
        constants = select(ConstantRow.name).where(ConstantRow.name != _NEXT_OWNER)
        queries = (constants, select(DeviceRow.name), select(JobRow.name))
        if any(session.exec(query).first() for query in queries):
            raise EmberError(
                f"{target.database.title} already holds a fleet; restore into an empty one"
            )


def _copy_rows(snapshot: Session, target: Stores, fleet: str) -> None:
    with target.database.write() as session:
        session.exec(delete(ConstantRow))
        for table in METADATA.sorted_tables:
            rows = snapshot.connection().execute(
                table.select().execution_options(yield_per=ROWS_AT_ONCE)
            )
            for some in rows.mappings().partitions():
                session.connection().execute(table.insert(), [dict(row) for row in some])
        session.get_one(ConstantRow, OWNER_KEY).value = fleet
        session.exec(update(SegmentRow).values(store=MAIN))
        if target.database.is_shared:
            counter = func.pg_get_serial_sequence(EventRow.__tablename__, "id")
            session.exec(select(func.setval(counter, func.max(col(EventRow.id)))))
