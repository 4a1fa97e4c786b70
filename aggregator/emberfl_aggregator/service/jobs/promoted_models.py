"""What a device may fetch of the models that are promoted for it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

from sqlmodel import Session, select

from emberfl_aggregator.service import queries, spending
from emberfl_aggregator.service.context import Aggregator
from emberfl_aggregator.service.models import promotions
from emberfl_aggregator.service.models.promotions import Making
from emberfl_aggregator.service.refusals import NotFoundError
from emberfl_aggregator.store.models import base_key, promoted_key
from emberfl_aggregator.store.repositories import MAIN, Piece, StoredBytes
from emberfl_aggregator.store.tables import DeviceRow, OfferRow, PromotionRow
from emberfl_shared.errors import BadBlobError
from emberfl_shared.wire.promotion_parts import PromotionParts


class Content(Protocol):
    @property
    def length(self) -> int: ...

    def stream(self, start: int = 0) -> Iterator[bytes]: ...


@dataclass(frozen=True)
class Download:
    content: Content
    of: PromotionRow


def model(aggregator: Aggregator, device: str, sha256: str) -> Download:
    with aggregator.database.read() as session:
        shelf = session.get_one(DeviceRow, device).shelf
        rows = [row for row in _due_to(session, device) if sha256 in (row.sha256, row.whole_sha256)]
        if not rows:
            raise NotFoundError("no such model is promoted for this device's tasks")
        row = min(rows, key=lambda row: promotions.is_held(row, shelf))  # Two names may share it.
        making = None if sha256 == row.sha256 else Making.model_validate(row.making)
    lost, key = (
        NotFoundError(f"the store has lost the model {row.name!r}"),
        promoted_key(row.sha256),
    )
    if aggregator.blobs.size(key) != row.size:
        raise lost
    if making is None:
        return _blob(aggregator, row, key, row.size)
    try:
        return Download(promotions.whole_file(aggregator, row, making), row)
    except (FileNotFoundError, BadBlobError):
        raise lost from None


def frozen(aggregator: Aggregator, device: str, name: str) -> Download:
    with aggregator.database.read() as session:
        row = _named(session, device, name)
    if not row.frozen or (size := promotions.size_of_base(aggregator, row.frozen)) is None:
        raise NotFoundError(f"the aggregator holds no frozen tensors of {name!r}")
    return _blob(aggregator, row, base_key(row.frozen), size)


def parts(aggregator: Aggregator, device: str, name: str) -> PromotionParts:
    with aggregator.database.read() as session:
        row = _named(session, device, name)
        making = row.making or {}
        return PromotionParts(
            promotion=promotions.as_stored(row),
            frozen=row.frozen,
            ties=making.get("ties", {}),
            local_shapes=making.get("local_shapes", {}),
            local_from=promotions.local_from(session, device, name, row.version),
        )


def count_sent(aggregator: Aggregator, download: Download, length: int) -> None:
    """As traffic of the promoted round."""
    if not (row := download.of).job_deleted:
        with aggregator.transaction() as tx:
            spending.add(tx.session, row.job, row.round, bytes_down=length)


def _blob(aggregator: Aggregator, row: PromotionRow, key: str, size: int) -> Download:
    return Download(StoredBytes(aggregator.uploads, [Piece(MAIN, key, size)]), row)


def _named(session: Session, device: str, name: str) -> PromotionRow:
    for row in _due_to(session, device):
        if row.name == name:
            return row
    raise NotFoundError("no model of that name is promoted for this device's tasks")


def _due_to(session: Session, device: str) -> list[PromotionRow]:
    tasks = session.exec(select(OfferRow.task).where(OfferRow.device == device)).all()
    return promotions.due(promotions.current(session), tasks, queries.labels_of(session, device))
