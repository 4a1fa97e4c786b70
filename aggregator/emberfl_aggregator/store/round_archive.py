"""The figures of thinned rounds, compressed in blocks of consecutive numbers."""

import json
import zlib
from collections.abc import Collection, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

from sqlmodel import Session, col, select

from emberfl_aggregator.store.tables import ArchiveRow, RoundRow

BLOCK_ROUNDS = 32  # Stored data depends on it.
# Only a round that is under way has a use for these.
_DROPPED = {
    "awaited",
    "base_model",
    "closer",
    "deadline_at",
    "masking",
    "typical_work",
    "watched_at",
}
# For the columns that were added after a block was written.
_DEFAULTS = {
    name: field.get_default(call_default_factory=True)
    for name, field in RoundRow.model_fields.items()
    if not field.is_required()
}


def last_in_block(number: int) -> int:
    return (_block_of(number) + 1) * BLOCK_ROUNDS


def add(session: Session, rows: Sequence[RoundRow]) -> None:
    """Rounds of one block, which follow those that it has."""
    job, number = rows[0].job, _block_of(rows[0].number)
    block = session.get(ArchiveRow, (job, number))
    records = [*(_unpack(block) if block else ()), *(r.model_dump(exclude=_DROPPED) for r in rows)]
    columns = {key: [it.get(key, _DEFAULTS.get(key)) for it in records] for key in records[-1]}
    packed = zlib.compress(json.dumps(columns, separators=(",", ":")).encode(), 9)
    session.merge(ArchiveRow(job=job, block=number, packed=packed))


def read(session: Session, job: str, numbers: Collection[int]) -> list[Any]:
    """Oldest first. Each has the attributes of its `RoundRow`, but for those that were dropped."""
    wanted, block = set(numbers), col(ArchiveRow.block)
    query = select(ArchiveRow).where(ArchiveRow.job == job, block.in_({*map(_block_of, wanted)}))
    return [
        SimpleNamespace(**_DEFAULTS | record)
        for row in (session.exec(query.order_by(block)) if wanted else ())
        for record in _unpack(row)
        if record["number"] in wanted
    ]


def _block_of(number: int) -> int:
    return (number - 1) // BLOCK_ROUNDS


def _unpack(block: ArchiveRow) -> Iterator[dict[str, Any]]:
    columns = json.loads(zlib.decompress(block.packed))
    return (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
