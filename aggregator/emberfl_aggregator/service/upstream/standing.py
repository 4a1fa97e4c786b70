"""What a site tells its upstream of itself, all of which is read from its devices' rows."""

from collections.abc import Sequence
from importlib import metadata
from typing import NamedTuple

from sqlmodel import Session, col, select

from emberfl_aggregator.decisions.kinds import KINDS
from emberfl_aggregator.decisions.task_versions import most_common
from emberfl_aggregator.service import queries
from emberfl_aggregator.service.context import Aggregator
from emberfl_aggregator.service.devices import sites
from emberfl_aggregator.service.models import promotions
from emberfl_aggregator.service.rounds import left_out
from emberfl_aggregator.service.rounds.site_rounds import IS_FROM_ABOVE
from emberfl_aggregator.service.transfers.bases import SENDS_BASES
from emberfl_aggregator.store.tables import DeviceRow, JobRow, OfferRow
from emberfl_shared.text import printable
from emberfl_shared.updates.catalog import COMPRESSIONS
from emberfl_shared.wire.capabilities import FIRST_RECIPE_KEYS, SITE, Capabilities
from emberfl_shared.wire.promotion_parts import PROMOTION_PARTS, PROMOTION_REMOVAL
from emberfl_shared.wire.protocol import InstalledModels, Recipe, TaskCode
from emberfl_shared.wire.publications import TRUSTS
from emberfl_shared.wire.rival import SCORES_RIVAL
from emberfl_shared.wire.sites import (
    LONGEST_TROUBLE,
    MOST_FOLLOWED,
    MOST_TROUBLES,
    Members,
    SiteReport,
)

VERSION = metadata.version("emberfl")
MOST_TASKS = 100
# The site sees to these itself, whatever its devices can do.
_OWN = {SITE, SENDS_BASES, PROMOTION_PARTS, PROMOTION_REMOVAL, "recipe.dense_updates"} | {
    f"compression.{name}" for name in COMPRESSIONS
}
# These take both a device that can, and a site that knows how to pass them on.
_RELAYED = {SCORES_RIVAL, *(f"kind.{kind}" for kind in KINDS)} | {
    f"recipe.{key}" for key in Recipe.model_fields.keys() - FIRST_RECIPE_KEYS
}
_DEVICES_ALONE = ("task.", "params.", "extra.", "storage.", TRUSTS)


class Standing(NamedTuple):
    tasks: list[str]
    stalled: tuple[list[str], list[str]]  # tasks with no device online, and jobs that are paused
    capabilities: Capabilities
    task_codes: dict[str, TaskCode]
    shelf: InstalledModels
    report: SiteReport


def read(aggregator: Aggregator) -> Standing:
    now = aggregator.clock()
    with aggregator.database.read() as session:
        devices = members(session)
        offers = queries.offers_of(session, [device.name for device in devices])
        tasks = sorted({task for offered in offers.values() for task in offered})[:MOST_TASKS]
        by_task = {task: [d for d in devices if task in offers[d.name]] for task in tasks}
        promoted = promotions.from_above(session)
        newest = select(JobRow.name).where(IS_FROM_ABOVE).order_by(col(JobRow.submitted_at).desc())
        jobs = sorted(session.exec(newest.limit(MOST_FOLLOWED)))
        paused = sorted(session.exec(newest.where(JobRow.state == "paused")))
    dark = [
        task for task in tasks if not any(sites.members_of(d, now).online for d in by_task[task])
    ]
    codes = {task: _usual_code(task, offering) for task, offering in by_task.items()}
    lacking = {
        row.name: [d for d in by_task.get(row.task, ()) if not promotions.is_held(row, d.shelf)]
        for row in promoted
    }
    troubles = (d.shelf.get("error") for without in lacking.values() for d in without)
    return Standing(
        tasks,
        (dark, paused),
        _capabilities(devices, by_task),
        {task: code for task, code in codes.items() if code},
        InstalledModels(
            held=[promotions.as_stored(row) for row in promoted if not lacking[row.name]],
            error=next(filter(None, troubles), None),
        ),
        SiteReport(
            members=_count(devices, now),
            jobs=jobs,
            promoted=[promotions.as_stored(row) for row in promoted],
        ),
    )


def members(session: Session) -> Sequence[DeviceRow]:
    """The devices that may work for the upstream."""
    offering = col(DeviceRow.name).in_(select(OfferRow.device))
    return session.exec(select(DeviceRow).where(queries.IS_USABLE, offering)).all()


def _count(devices: Sequence[DeviceRow], now: float) -> Members:
    counts = [sites.members_of(device, now) for device in devices]
    troubles = {
        device.name: printable(" ".join(why.split()))[:LONGEST_TROUBLE]
        for device in devices
        if (why := left_out.why_away(device, now) or device.error)
    }
    return Members(
        devices=sum(count.devices for count in counts),
        online=sum(count.online for count in counts),
        troubles=dict(sorted(troubles.items())[:MOST_TROUBLES]),
    )


def _capabilities(
    devices: Sequence[DeviceRow], by_task: dict[str, list[DeviceRow]]
) -> Capabilities:
    """Whatever any device can do: the site leaves the others out, as the upstream would.

    An agent that has yet to say is taken to be as new as the site.
    """
    told = [queries.capabilities_of(device) for device in devices]
    can = {name for agent in told for name in (agent.can if agent else _RELAYED)}
    can = {name for name in can if name in _RELAYED or name.startswith(_DEVICES_ALONE)}
    missing = {
        task: offering[0].missing_extras[task]
        for task, offering in by_task.items()
        if all(task in device.missing_extras for device in offering)
    }
    return Capabilities(version=VERSION, can=sorted(can | _OWN), missing_extras=missing)


def _usual_code(task: str, offering: Sequence[DeviceRow]) -> TaskCode | None:
    """With the earlier versions that all who have it keep."""
    told = [TaskCode(**d.task_codes[task]) for d in offering if task in d.task_codes]
    plain = [TaskCode(version=code.version, digest=code.digest) for code in told if code.version]
    if (usual := most_common(plain)) is None:
        return told[0] if told else None
    same = [code for code in told if (code.version, code.digest) == (usual.version, usual.digest)]
    return TaskCode(
        version=usual.version,
        digest=usual.digest,
        needs=tuple(sorted({need for code in same for need in code.needs})),
        kept=tuple(mark for mark in same[0].kept if all(mark in code.kept for code in same)),
        validates=any(code.validates for code in same),
    )
