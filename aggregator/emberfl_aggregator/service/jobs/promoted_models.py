"""What a device may fetch of the models that are promoted for it."""

from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Protocol

from sqlmodel import Session, select

from emberfl_aggregator.service import queries
from emberfl_aggregator.service.context import Aggregator
from emberfl_aggregator.service.jobs import job_updates, promotions
from emberfl_aggregator.service.refusals import NotFoundError
from emberfl_aggregator.service.transfers import bases
from emberfl_aggregator.store.repositories import MAIN, Piece, StoredBytes
from emberfl_aggregator.store.tables import DeviceRow, JobRow, OfferRow, PromotionRow, RoundRow
from emberfl_shared.errors import BadBlobError
from emberfl_shared.wire.layout import local
from emberfl_shared.wire.promotion_parts import PromotionParts


class Content(Protocol):
    @property
    def length(self) -> int: ...

    def stream(self, start: int = 0) -> Iterator[bytes]: ...


@dataclass(frozen=True)
class Download:
    content: Content
    job: str
    round: int  # whose traffic it counts as


def model(aggregator: Aggregator, device: str, sha256: str) -> Download:
    with aggregator.database.read() as session:
        shelf = session.get_one(DeviceRow, device).shelf
        rows = [row for row in _due_to(session, device) if sha256 in (row.sha256, row.whole_sha256)]
        if not rows:
            raise NotFoundError("no such model is promoted for this device's tasks")
        row = min(rows, key=lambda row: promotions.is_held(row, shelf))  # Two jobs may share it.
        job = session.get_one(JobRow, row.job)
    lost = NotFoundError(f"the store has lost the promoted model of {row.job!r}")
    key = promotions.key_of(row)
    if aggregator.blobs.size(key) != row.size:
        raise lost
    if sha256 == row.sha256:
        return _blob(aggregator, row, key, row.size)
    try:
        return Download(promotions.whole_file(aggregator, job, row), row.job, row.round)
    except (FileNotFoundError, BadBlobError):
        raise lost from None


def frozen(aggregator: Aggregator, device: str, name: str) -> Download:
    with aggregator.database.read() as session:
        row, job = _of_job(session, device, name)
    if (size := promotions.size_of_base(aggregator, job)) is None:
        raise NotFoundError(f"the aggregator holds no frozen tensors of {name!r}")
    return _blob(aggregator, row, bases.key(job), size)


def parts(aggregator: Aggregator, device: str, name: str) -> PromotionParts:
    with aggregator.database.read() as session:
        row, job = _of_job(session, device, name)
        start = job_updates.start_at(session, device, job, row.round) if job.local_start else None
    layout = aggregator.models.layout(name, job.layout_sha256)
    shapes = {key: tensor.shape for key, tensor in local(layout).items()}
    # What another job left must be trained here first, unless it carries over just as it is.
    fits = (
        start is not None
        and start.classes in (None, job_updates.classes_of(job))
        and not any(fnmatchcase(key, pattern) for key in shapes for pattern in start.reinitialize)
    )
    return PromotionParts(
        promotion=promotions.as_stored(row),
        frozen=job.frozen,
        ties={key: tensor.tied_to for key, tensor in layout.items() if tensor.tied_to},
        local_shapes=shapes,
        local_from=start.accepted if start and fits else None,
    )


def count_sent(aggregator: Aggregator, download: Download, length: int) -> None:
    with aggregator.transaction() as tx:
        tx.session.get_one(RoundRow, (download.job, download.round)).bytes_down += length


def _blob(aggregator: Aggregator, row: PromotionRow, key: str, size: int) -> Download:
    return Download(StoredBytes(aggregator.uploads, [Piece(MAIN, key, size)]), row.job, row.round)


def _of_job(session: Session, device: str, name: str) -> tuple[PromotionRow, JobRow]:
    for row in _due_to(session, device):
        if row.job == name:
            return row, session.get_one(JobRow, name)
    raise NotFoundError("no model of that job is promoted for this device's tasks")


def _due_to(session: Session, device: str) -> list[PromotionRow]:
    tasks = session.exec(select(OfferRow.task).where(OfferRow.device == device)).all()
    labels = queries.labels_of(session, device)
    return [row for row in promotions.current(session) if promotions.is_for(row, tasks, labels)]
