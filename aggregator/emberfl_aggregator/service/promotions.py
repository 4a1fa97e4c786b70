"""Models that the operator has chosen for the devices' own applications.

Each is a blob of its own, so it stays when the job's older models are collected.
"""

from collections import defaultdict

from sqlmodel import Session, col, select

from emberfl_aggregator.service import weights
from emberfl_aggregator.service.context import Aggregator
from emberfl_aggregator.service.refusals import NotFoundError
from emberfl_aggregator.service.uploads import StoredBytes
from emberfl_aggregator.store.tables import DeviceRow, JobRow, OfferRow, PromotionRow
from emberfl_shared.durable import sha256_of
from emberfl_shared.protocol import Promotion, Shelf
from emberfl_shared.tensors import to_safetensors
from emberfl_shared.views import PromotionView

PROMOTED = "promoted"
TROUBLES = {
    "damaged": "a promoted model keeps arriving damaged or not at all; promote it again",
    "disk_full": "its disk is too full for a promoted model",
    "unwritable": "it cannot write promoted models to its models folder",
}


def promote(aggregator: Aggregator, name: str, round_number: int | None) -> PromotionView:
    number, tensors = weights.whole_model(aggregator, name, round_number)
    content = to_safetensors(tensors)
    promotion = Promotion(job=name, round=number, sha256=sha256_of([content]), size=len(content))
    aggregator.blobs.put(f"{PROMOTED}/{promotion.sha256}", content)
    with aggregator.change() as change:
        task = change.session.get_one(JobRow, name).task
        change.session.merge(PromotionRow(task=task, **dict(promotion)))
        offering = select(DeviceRow).join(OfferRow).where(OfferRow.task == task)
        devices = change.session.exec(offering.where(~col(DeviceRow.revoked))).all()
        holding = {device.name for device in devices if promotion in _held_by(device)}
        lacking = {device.name for device in devices} - holding
        change.wake.update(lacking)
    return PromotionView(**dict(promotion), held_by=sorted(holding), awaited_by=sorted(lacking))


def lacked_by(session: Session, device: DeviceRow) -> list[Promotion]:
    due = _due_to(session, device.name)
    held = _held_by(device) if due else []
    return [promotion for promotion in due if promotion not in held]


def by_task(session: Session) -> defaultdict[str, list[Promotion]]:
    promoted = defaultdict(list)
    for row in session.exec(select(PromotionRow)):
        promoted[row.task].append(_message(row))
    return promoted


def current_hashes(aggregator: Aggregator) -> set[str]:
    with aggregator.database.read() as session:
        return set(session.exec(select(PromotionRow.sha256)))


def stored(aggregator: Aggregator, device: str, sha256: str) -> StoredBytes:
    with aggregator.database.read() as session:
        promotion = next((p for p in _due_to(session, device) if p.sha256 == sha256), None)
    if promotion is None:
        raise NotFoundError("no such model is promoted for this device's tasks")
    key = f"{PROMOTED}/{sha256}"
    if aggregator.blobs.size(key) != promotion.size:
        raise NotFoundError(f"the store has lost the promoted model of {promotion.job!r}")
    return StoredBytes(aggregator.blobs, [(key, promotion.size)])


def _due_to(session: Session, device: str) -> list[Promotion]:
    offered = select(OfferRow.task).where(OfferRow.device == device)
    query = select(PromotionRow).where(col(PromotionRow.task).in_(offered))
    return [_message(row) for row in session.exec(query.order_by(PromotionRow.job))]


def _held_by(device: DeviceRow) -> list[Promotion]:
    return Shelf.model_validate(device.shelf).held


def _message(row: PromotionRow) -> Promotion:
    return Promotion.model_validate(row, from_attributes=True)
