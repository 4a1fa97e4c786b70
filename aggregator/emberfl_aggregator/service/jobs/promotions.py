"""Models that the operator has chosen for the devices' own applications.

Each is a blob of its own, so it stays when the job's older models are collected. It holds only the
tensors that change, and a device adds the rest. Older agents are sent a whole file.
"""

import json
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from sqlalchemy import String, cast
from sqlmodel import Session, col, select

from emberfl_aggregator.service import queries
from emberfl_aggregator.service.actions import Actor, act, check, on_job
from emberfl_aggregator.service.context import Aggregator
from emberfl_aggregator.service.jobs import model_files
from emberfl_aggregator.service.transfers import bases
from emberfl_aggregator.store.tables import DeviceRow, JobRow, PromotionRow
from emberfl_shared.display.states import natural
from emberfl_shared.errors import BadBlobError
from emberfl_shared.splicing import Spliced
from emberfl_shared.system.durable import sha256_of
from emberfl_shared.tensors import safetensors_chunks
from emberfl_shared.views import Promoted, PromotionView
from emberfl_shared.wire.promotion_parts import PROMOTION_PARTS
from emberfl_shared.wire.protocol import Promotion

PROMOTED = "promoted"
MOST_NAMED = 100
TROUBLES = {
    "damaged": "a promoted model keeps arriving damaged or not at all; promote it again",
    "disk_full": "its disk is too full for a promoted model",
    "no_frozen": (
        "it cannot build a promoted model's frozen tensors, and the aggregator has yet to get them"
    ),
    "untrained": (
        "it has not trained its local_tensors for a promoted round, and so has not installed it; "
        "promote a later round that it has taken part in"
    ),
    "unwritable": "it cannot write promoted models to its models folder",
}


class _Holders(NamedTuple):
    holding: list[str]
    lacking: list[str]
    untrained: list[str]  # those of the lacking that say so


def promote(aggregator: Aggregator, actor: Actor, name: str, round_number: int | None) -> None:
    subject = on_job(name, minds_rounds=round_number is None)
    with aggregator.database.read() as session:  # By a repeat, its model may be old or gone.
        check(session, actor, subject, "model_promoted", round_number)
        job = queries.job_named(session, name)
        number, model = model_files.kept_model(session, job, round_number)
    tensors = aggregator.models.load(name, model)
    content = list(safetensors_chunks(tensors, model_files.metadata(job)))
    row = PromotionRow(
        job=name,
        task=job.task,
        target=job.spec["target"],
        round=number,
        sha256=sha256_of(content),
        size=sum(map(len, content)),
        in_parts=len(tensors) < len(aggregator.models.layout(name, job.layout_sha256)),
    )
    aggregator.blobs.put(key_of(row), content)
    row.whole_sha256, row.whole_size = _measure_whole(aggregator, job, row)
    story = f"round {number} of {name} was promoted"
    with act(
        aggregator, actor, replace(subject, number=number), "model_promoted", story, number
    ) as tx:
        tx.wake.update(_holders(tx.session, tx.session.merge(row)).lacking)


def offer_whole_files(aggregator: Aggregator) -> None:
    """Of the models that were promoted before the aggregator had their frozen tensors."""
    query = select(JobRow, PromotionRow).join(PromotionRow).where(PromotionRow.in_parts)
    query = query.where(col(PromotionRow.whole_sha256).is_(None), col(JobRow.local_start).is_(None))
    with aggregator.database.read() as session:
        waiting = session.exec(query).all()
    for job, seen in waiting:
        sha256, size = _measure_whole(aggregator, job, seen)
        if sha256:
            with aggregator.transaction() as tx:
                if (row := tx.session.get_one(PromotionRow, job.name)).sha256 == seen.sha256:
                    row.whole_sha256, row.whole_size = sha256, size
                    tx.wake.update(_holders(tx.session, row).lacking)


def whole_file(aggregator: Aggregator, job: JobRow, row: PromotionRow) -> Spliced:
    """It is never stored, or each job would add a copy of its frozen tensors."""
    keys = [key_of(row), bases.key(job)] if job.frozen else [key_of(row)]
    layout = aggregator.models.layout(job.name, job.layout_sha256)
    names = {name: spec.tied_to or name for name, spec in layout.items()}
    return Spliced([partial(aggregator.blobs.stream, key) for key in keys], names)


def size_of_base(aggregator: Aggregator, job: JobRow) -> int | None:
    """None unless the aggregator holds it intact."""
    with aggregator.database.read() as session:
        if not (job.frozen and bases.is_stored(session, job)):
            return None
    with suppress(BadBlobError, FileNotFoundError), bases.reading(aggregator, job):
        return aggregator.models.verified_size(bases.key(job))
    return None


def key_of(row: PromotionRow) -> str:
    return f"{PROMOTED}/{row.sha256}"


def show(aggregator: Aggregator, name: str) -> PromotionView:
    with aggregator.database.read() as session:
        row = session.get_one(PromotionRow, name)
        holding, lacking, _ = _holders(session, row)
        return PromotionView(
            **dict(_as_whole(row) or as_stored(row)), held_by=holding, awaited_by=lacking
        )


def of_job(session: Session, job: str) -> Promoted | None:
    if (row := session.get(PromotionRow, job)) is None:
        return None
    holding, lacking, untrained = _holders(session, row)
    return Promoted(
        round=row.round,
        held_by=holding[:MOST_NAMED],
        held_count=len(holding),
        awaited_by=lacking[:MOST_NAMED],
        awaited_count=len(lacking),
        untrained=untrained[:MOST_NAMED] if session.get_one(JobRow, job).local_start else [],
    )


def lacked_by(device: DeviceRow, due: Sequence[PromotionRow]) -> list[Promotion]:
    """Each in the form that its agent takes, if there is one."""
    if device.can is None:  # It has been asked.
        return [as_stored(row) for row in due if not (row.in_parts or is_held(row, device.shelf))]
    form = as_stored if queries.packed([PROMOTION_PARTS]) in device.can else _as_whole
    lacked = (form(row) for row in due if not is_held(row, device.shelf))
    return [promotion for promotion in lacked if promotion]


def is_held(row: PromotionRow, shelf: Mapping[str, Any]) -> bool:
    return any(
        (held["job"], held["round"]) == (row.job, row.round)
        and held["sha256"] in (row.sha256, row.whole_sha256)
        for held in shelf.get("held", ())
    )


def current(session: Session) -> Sequence[PromotionRow]:
    return session.exec(select(PromotionRow).order_by(PromotionRow.job)).all()


def is_for(row: PromotionRow, tasks: Collection[str], labels: Collection[str]) -> bool:
    return row.task in tasks and all(label in labels for label in row.target)


def current_hashes(aggregator: Aggregator) -> set[str]:
    with aggregator.database.read() as session:
        return set(session.exec(select(PromotionRow.sha256)))


def as_stored(row: PromotionRow) -> Promotion:
    return Promotion.model_validate(row, from_attributes=True)


def _as_whole(row: PromotionRow) -> Promotion | None:
    if not row.in_parts:
        return as_stored(row)
    if row.whole_sha256 is None:
        return None
    return Promotion(job=row.job, round=row.round, sha256=row.whole_sha256, size=row.whole_size)


def _measure_whole(
    aggregator: Aggregator, job: JobRow, row: PromotionRow
) -> tuple[str | None, int]:
    """Its hash and size. With local tensors there is no whole file but each device's own."""
    if not row.in_parts or job.local_start or (job.frozen and not size_of_base(aggregator, job)):
        return None, 0
    whole = whole_file(aggregator, job, row)
    return sha256_of(whole.stream()), whole.length


def _holders(session: Session, row: PromotionRow) -> _Holders:
    """A fleet has few different shelves to parse."""
    targeted = queries.targeted(row.task, row.target).where(~col(DeviceRow.revoked))
    with_shelves = targeted.add_columns(cast(col(DeviceRow.shelf), String))
    texts: dict[str, str] = dict(session.connection().execute(with_shelves).all())
    shelves = {text: json.loads(text) for text in set(texts.values())}
    full = {text for text, shelf in shelves.items() if is_held(row, shelf)}
    names = sorted(texts, key=natural)
    lacking = [name for name in names if texts[name] not in full]
    return _Holders(
        [name for name in names if texts[name] in full],
        lacking,
        [name for name in lacking if shelves[texts[name]].get("error") == "untrained"],
    )
