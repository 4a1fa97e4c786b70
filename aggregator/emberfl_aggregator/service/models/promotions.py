"""Which promoted models each device is to hold. `promoting` changes that.

Each is a blob of its own, so it stays when its job's models go. It holds only the tensors that
change, and a device adds the rest. Older agents are sent a whole file.
"""

import json
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any, NamedTuple

from pydantic import JsonValue
from sqlalchemy import ColumnElement, String, cast
from sqlalchemy.orm import defer
from sqlmodel import Session, col, select

from emberfl_aggregator.service import queries
from emberfl_aggregator.service.context import Aggregator, Transaction
from emberfl_aggregator.service.refusals import ConflictError
from emberfl_aggregator.service.transfers import bases
from emberfl_aggregator.store.models import base_key, promoted_key
from emberfl_aggregator.store.tables import DeviceRow, JobRow, PromotedLocalRow, PromotionRow
from emberfl_shared.display.states import natural
from emberfl_shared.errors import BadBlobError
from emberfl_shared.fields import Message
from emberfl_shared.splicing import Spliced, header_of
from emberfl_shared.system.durable import sha256_of
from emberfl_shared.wire.confusion import Confusion
from emberfl_shared.wire.job_updates import AcceptedUpdate
from emberfl_shared.wire.promotion_parts import PROMOTION_PARTS, PROMOTION_REMOVAL
from emberfl_shared.wire.protocol import Promotion

FROM_ABOVE = "(upstream)"  # the actor, at a site; no token has such a name
SERVED = ("current", "trial")
KEPT = (*SERVED, "previous")  # These have their blobs.
TROUBLES = {
    "damaged": "a promoted model keeps arriving damaged or not at all; promote it again",
    "disk_full": "its disk is too full for a promoted model",
    "name_taken": (
        "the site has a promoted model of its own under the name of one from above; withdraw "
        "that there, or promote under another name"
    ),
    "no_frozen": (
        "it cannot build a promoted model's frozen tensors, and the aggregator has yet to get them"
    ),
    "untrained": (
        "it has not trained its local_tensors for a promoted round, and so has not installed it; "
        "promote a later round that it has taken part in"
    ),
    "unwritable": "it cannot write promoted models to its models folder",
}
_STATE = col(PromotionRow.state)
_IN_ORDER = (
    select(PromotionRow)
    .options(defer(PromotionRow.making))  # type: ignore[arg-type]  # It can be large.
    .order_by(col(PromotionRow.name), col(PromotionRow.version))
)
_CURRENT = _IN_ORDER.where(_STATE.in_(SERVED))


class Making(Message):
    """What a version needs of its job, which may be deleted. Those of 0.2.0 have none."""

    layout_sha256: str
    params: dict[str, JsonValue]
    statistics: dict[str, Any]
    ties: dict[str, str]
    local_shapes: dict[str, tuple[int, ...]]
    confusion: Confusion | None = None  # when it was first scored


class Holders(NamedTuple):
    holding: list[str]
    lacking: list[str]
    untrained: list[str]  # those of the lacking that say so


def where(session: Session, *conditions: ColumnElement[bool]) -> Sequence[PromotionRow]:
    return session.exec(_IN_ORDER.where(*conditions)).all()


def current(session: Session) -> Sequence[PromotionRow]:
    """With those on trial."""
    return session.exec(_CURRENT).all()


def from_above(session: Session) -> Sequence[PromotionRow]:
    return where(session, _STATE == "current", col(PromotionRow.actor) == FROM_ABOVE)


def own_names(session: Session) -> set[str]:
    """Of the served models that no upstream, present or past, has given."""
    return {row.name for row in current(session) if FROM_ABOVE not in (row.actor or "")}


def kept(session: Session) -> Sequence[PromotionRow]:
    return where(session, _STATE.in_(KEPT))


def versions(session: Session, name: str) -> Sequence[PromotionRow]:
    return where(session, col(PromotionRow.name) == name)


def made_by(job: str) -> ColumnElement[bool]:
    return (col(PromotionRow.job) == job) & ~col(PromotionRow.job_deleted)


def of_job(session: Session, job: str) -> PromotionRow | None:
    """The latest of its models that devices are to hold."""
    rows = where(session, made_by(job), _STATE.in_(SERVED))
    return max(reversed(rows), key=lambda row: row.at or 0, default=None)


def kept_hashes(session: Session) -> set[str]:
    return {row.sha256 for row in kept(session)}


def spent_among(session: Session, hashes: Collection[str]) -> set[str]:
    """Those that a version has had, and that none needs any more."""
    had = select(PromotionRow.sha256).where(col(PromotionRow.sha256).in_(hashes))
    return set(session.exec(had)) - kept_hashes(session)


def due(
    served: Iterable[PromotionRow], tasks: Collection[str], labels: Collection[str]
) -> list[PromotionRow]:
    """To one device, out of `current`. A trial is the newest version, and so wins."""
    fitting = (row for row in served if row.task in tasks and set(_labels(row)) <= set(labels))
    return list({row.name: row for row in fitting}.values())


def lacked_by(device: DeviceRow, offered: Sequence[PromotionRow]) -> list[Promotion]:
    """Each in the form that its agent takes, if there is one."""
    lacked = [row for row in offered if not is_held(row, device.shelf)]
    if device.can is None:  # It has been asked.
        return [as_stored(row) for row in lacked if not row.in_parts]
    form = as_stored if queries.packed([PROMOTION_PARTS]) in device.can else as_whole
    return [promotion for promotion in map(form, lacked) if promotion]


def spent_on(
    device: DeviceRow,
    offered: Sequence[PromotionRow],
    versions_of: Callable[[str], Sequence[PromotionRow]],
) -> list[str]:
    can_remove = queries.packed([PROMOTION_REMOVAL]) in (device.can or "")
    return spent_in(device.shelf, offered, versions_of) if can_remove else []


def spent_in(
    shelf: Mapping[str, Any],
    offered: Sequence[PromotionRow],
    versions_of: Callable[[str], Sequence[PromotionRow]],
) -> list[str]:
    """The names of those that its holder is to remove, as nothing will replace them.

    One that this aggregator has never heard of stays: it may be back from an older backup.
    """
    others = {held["job"] for held in shelf.get("held", ())} - {r.name for r in offered}
    return [
        name
        for name in sorted(others)
        if (rows := [row for row in versions_of(name) if row.state != "rejected"])
        and not any(row.state in KEPT and is_held(row, shelf) for row in rows)
    ]


def is_held(row: PromotionRow, shelf: Mapping[str, Any]) -> bool:
    return any(
        (held["job"], held["round"]) == (row.name, row.round)
        and held["sha256"] in (row.sha256, row.whole_sha256)
        for held in shelf.get("held", ())
    )


def holders(session: Session, row: PromotionRow) -> Holders:
    """Of the devices that it is due to. A fleet has few different shelves to parse."""
    targeted = queries.targeted(row.task, _labels(row)).where(~col(DeviceRow.revoked))
    with_shelves = targeted.add_columns(cast(col(DeviceRow.shelf), String))
    texts: dict[str, str] = dict(session.connection().execute(with_shelves).all())
    its_trial = (col(PromotionRow.name) == row.name, _STATE == "trial")
    for trial in where(session, *its_trial) if row.state == "current" else ():
        for name in session.exec(queries.targeted(trial.task, _labels(trial))):
            texts.pop(name, None)
    shelves = {text: json.loads(text) for text in set(texts.values())}
    full = {text for text, shelf in shelves.items() if is_held(row, shelf)}
    names = sorted(texts, key=natural)
    lacking = [name for name in names if texts[name] not in full]
    return Holders(
        [name for name in names if texts[name] in full],
        lacking,
        [name for name in lacking if shelves[texts[name]].get("error") == "untrained"],
    )


def local_from(session: Session, device: str, name: str, version: int) -> AcceptedUpdate | None:
    row = session.get(PromotedLocalRow, (device, name, version))
    return AcceptedUpdate.model_validate(row, from_attributes=True) if row else None


def as_stored(row: PromotionRow) -> Promotion:
    return Promotion(
        job=row.name, round=row.round, sha256=row.sha256, size=row.size, in_parts=row.in_parts
    )


def as_whole(row: PromotionRow) -> Promotion | None:
    if not row.in_parts:
        return as_stored(row)
    if row.whole_sha256 is None:
        return None
    return Promotion(job=row.name, round=row.round, sha256=row.whole_sha256, size=row.whole_size)


def offer_whole_files(aggregator: Aggregator) -> None:
    """To older agents, once the frozen tensors are here. With local ones there is no such file."""
    unmeasured = (col(PromotionRow.in_parts).is_(True), col(PromotionRow.whole_sha256).is_(None))
    with aggregator.database.read() as session:
        rows = where(session, _STATE.in_(SERVED), *unmeasured)
        waiting = [(row, Making.model_validate(row.making)) for row in rows]
    for seen, making in waiting:
        if making.local_shapes or (seen.frozen and not size_of_base(aggregator, seen.frozen)):
            continue
        with suppress(BadBlobError, FileNotFoundError):  # Devices report a lost one.
            whole = whole_file(aggregator, seen, making)
            sha256 = sha256_of(whole.stream())
            with aggregator.transaction() as tx:
                row = tx.session.get_one(PromotionRow, (seen.name, seen.version))
                row.whole_sha256, row.whole_size = sha256, whole.length
                tx.wake.update(holders(tx.session, row).lacking)


def whole_file(aggregator: Aggregator, row: PromotionRow, making: Making) -> Spliced:
    """It is never stored, or each job would add a copy of its frozen tensors."""
    keys = [promoted_key(row.sha256), *([base_key(row.frozen)] if row.frozen else [])]
    sources = [partial(aggregator.blobs.stream, key) for key in keys]
    names = {name: name for source in sources for name in header_of(source).entries}
    return Spliced(sources, names | making.ties)


def size_of_base(aggregator: Aggregator, sha256: str) -> int | None:
    """None unless the aggregator holds it intact."""
    using = select(JobRow).where(JobRow.frozen == sha256, JobRow.base_state == "stored")
    with aggregator.database.read() as session:
        job = session.exec(using.limit(1)).first()
    watched = bases.reading(aggregator, job) if job else nullcontext()
    with suppress(BadBlobError, FileNotFoundError), watched:
        return aggregator.models.verified_size(base_key(sha256))
    return None


def outlive(tx: Transaction, job: JobRow) -> None:
    """As the job is deleted. Another may take its name."""
    for row in where(tx.session, made_by(job.name)):
        if row.state in KEPT and not bases.is_stored(tx.session, job):
            raise ConflictError(
                f"the promoted model {row.name!r} needs the frozen tensors of {job.name!r}, which "
                "have yet to be uploaded; bring one of its devices online, or withdraw the model"
            )
        row.job_deleted = True


def _labels(row: PromotionRow) -> list[str]:
    return [*row.target, *row.first] if row.state == "trial" else row.target
