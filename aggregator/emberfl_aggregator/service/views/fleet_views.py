"""The operator's view of devices."""

import re
from collections import defaultdict
from collections.abc import Sequence
from functools import cache, partial
from typing import Any, get_args

from sqlalchemy import (
    ColumnElement,
    Row,
    Select,
    String,
    case,
    cast,
    false,
    func,
    null,
    or_,
    select,
    true,
)
from sqlmodel import Session, col

from emberfl_aggregator.decisions.needs import extras_named
from emberfl_aggregator.decisions.rounds import UNDECIDED
from emberfl_aggregator.service import paging, queries
from emberfl_aggregator.service.context import Aggregator, moment
from emberfl_aggregator.service.devices import clones
from emberfl_aggregator.service.labels import meant
from emberfl_aggregator.service.models import promotions
from emberfl_aggregator.service.rounds.quarantine import BARRED, quarantines
from emberfl_aggregator.service.views import round_views
from emberfl_aggregator.service.views.progress import Progress
from emberfl_aggregator.store.tables import (
    AssignmentRow,
    DeviceRow,
    JobRow,
    LabelRow,
    OfferRow,
    ParticipantRow,
    PromotionRow,
)
from emberfl_shared.display.states import natural
from emberfl_shared.durations import spoken
from emberfl_shared.fields import Meanings
from emberfl_shared.views import (
    DeviceDetail,
    DeviceFilter,
    DeviceState,
    DeviceView,
    FleetSummary,
    Page,
    Share,
)
from emberfl_shared.wire.conditions import TRAINS_ON, unit_of
from emberfl_shared.wire.troubles import PAUSE_MEANINGS

HISTORY = 50
KEY_HOLDER = "key-holder"  # A search for it finds them, as one for a state does.
_SHELF_TROUBLES = Meanings(promotions.TROUBLES)
_INTERVAL = col(AssignmentRow.plan)["interval"].as_integer()
_FAULTS = col(DeviceRow.power_cuts) + col(DeviceRow.crashes)
_SHOWN = (
    "name battery_percent on_mains bandwidth power_cuts quarantined drained last_seen error pause "
    "cloned_at celsius under_voltage shelf run task_codes processor warnings version "
    "missing_extras holder_key"
)
_QUARANTINED = col(DeviceRow.quarantined) | col(DeviceRow.name).in_(
    BARRED.with_only_columns(col(ParticipantRow.device))
)
_SET_ASIDE: dict[str, ColumnElement[bool]] = {
    "drained": col(DeviceRow.drained) & ~col(DeviceRow.revoked),
    "quarantined": _QUARANTINED & ~col(DeviceRow.revoked),
}
_ON_RUNNING_JOBS = (
    select(col(AssignmentRow.device)).join(JobRow).where(col(JobRow.state) == "running")
)
# One that is merely silent is at work again as soon as it checks in.
_IS_STUCK = col(DeviceRow.pause).is_(None) & col(DeviceRow.name).in_(
    _ON_RUNNING_JOBS.where(
        col(AssignmentRow.state) == "silent", col(AssignmentRow.problem).is_not(None)
    )
)


def list_devices(
    aggregator: Aggregator, wanted: DeviceFilter, window: paging.Window
) -> Page[DeviceView]:
    now = _judged_at(aggregator)
    keyed = select(col(DeviceRow.name), _sort_key(wanted, now)).select_from(DeviceRow)
    keyed = _with_latest(keyed) if wanted.sort == "interval" else keyed
    with aggregator.database.read() as session:
        matching = keyed.where(*_matches(session, wanted, now), *_tab(wanted, now))
        keys: dict[str, Any] = dict(session.connection().execute(matching).all())
        names = sorted(keys, key=natural, reverse=wanted.descending and wanted.sort == "name")
        if wanted.sort != "name":
            known = [name for name in names if keys[name] is not None]
            known.sort(key=keys.__getitem__, reverse=wanted.descending)
            names = known + [name for name in names if keys[name] is None]
        listed = names[window.offset :][: window.limit]
        return window.page(_views(session, listed, now), len(names))


def summarise(aggregator: Aggregator, among: DeviceFilter | None = None) -> FleetSummary:
    """Of the devices that match a filter's search and label."""
    now = _judged_at(aggregator)
    flags = {"in_trouble": _in_trouble(now) == 1, **_SET_ASIDE}
    ones = (case((flag, 1), else_=0).label(name) for name, flag in flags.items())
    with aggregator.database.read() as session:
        matches = _matches(session, among or DeviceFilter(), now)
        each = select(_state(now).label("state"), *ones).where(*matches).subquery()
        sums = select(each.c.state, func.count(), *(func.sum(each.c[name]) for name in flags))
        groups = session.connection().execute(sums.group_by(each.c.state)).all()
    states = {state: count for state, count, *_ in groups}
    totals: dict[str, Any] = {name: sum(g[2 + n] for g in groups) for n, name in enumerate(flags)}
    outage = aggregator.outage.cause()
    return FleetSummary(devices=sum(states.values()), states=states, outage=outage, **totals)


def in_trouble(aggregator: Aggregator) -> set[str]:
    troubled = select(col(DeviceRow.name)).where(_in_trouble(_judged_at(aggregator)) == 1)
    with aggregator.database.read() as session:
        return set(session.scalars(troubled))


def troubles_of(session: Session, names: list[str], now: float) -> dict[str, str | None]:
    return {view.name: view.trouble for view in _views(session, names, now)}


def show_device(aggregator: Aggregator, name: str) -> DeviceDetail:
    with aggregator.database.read() as session:
        queries.device_named(session, name)
        progress = Progress(aggregator, session)
        own = select(AssignmentRow).where(
            col(AssignmentRow.device) == name, ~col(AssignmentRow.of_namesake)
        )
        latest = own.order_by(
            col(AssignmentRow.assigned_at).desc(), col(AssignmentRow.round).desc()
        )
        parts = select(ParticipantRow).where(
            col(ParticipantRow.device) == name,
            (col(ParticipantRow.asked) > 0)
            | own.where(col(AssignmentRow.job) == ParticipantRow.job).exists(),
        )
        return DeviceDetail(
            **dict(_views(session, [name], progress.heard_until)[0]),
            jobs=[
                Share(
                    job=part.job,
                    asked=part.asked,
                    counted=part.counted,
                    standing=part.standing.get("state", "clear"),
                    doubt=part.standing.get("reason") or None,
                )
                for part in session.scalars(parts.order_by(col(ParticipantRow.job)))
            ],
            history=[
                round_views.assignment_view(progress, a)
                for a in session.scalars(latest.limit(HISTORY))
            ],
        )


def _judged_at(aggregator: Aggregator) -> float:
    return aggregator.outage.heard_until(aggregator.clock())


def _state(now: float) -> ColumnElement[str]:
    return case(
        (col(DeviceRow.revoked), "revoked"),
        (_is_offline(now), "offline"),
        (col(DeviceRow.pause).is_not(None), "paused"),
        (col(DeviceRow.name).in_(_ON_RUNNING_JOBS.where(queries.IS_UNDECIDED)), "training"),
        else_="idle",
    )


def _is_offline(now: float) -> ColumnElement[bool]:
    return col(DeviceRow.run).is_(None) | (col(DeviceRow.expected_by) < now)


def _in_trouble(now: float) -> ColumnElement[int]:
    """`_trouble` puts the same in words."""
    signs = or_(
        _is_offline(now),
        col(DeviceRow.error).is_not(None),
        col(DeviceRow.pause) != "outside_hours",
        col(DeviceRow.under_voltage),
        cast(col(DeviceRow.warnings), String) != "{}",
        col(DeviceRow.limited) & (cast(col(DeviceRow.missing_extras), String) != "{}"),
        _QUARANTINED,
        _IS_STUCK,
        col(DeviceRow.cloned_at) > now - clones.SHOWN_SECONDS,
        col(DeviceRow.shelf)["error"].as_string().is_not(None),
    )
    return case((col(DeviceRow.revoked), 0), (signs, 1), else_=0)


def _matches(session: Session, wanted: DeviceFilter, now: float) -> list[ColumnElement[bool]]:
    name, label = col(DeviceRow.name), col(LabelRow.label)
    labelled, offering = select(col(LabelRow.device)), select(col(OfferRow.device))
    conditions = [
        or_(
            name.icontains(word, autoescape=True),
            name.in_(labelled.where(label.icontains(word, autoescape=True))),
            name.in_(offering.where(col(OfferRow.task) == word)),
            col(DeviceRow.version) == word,
            _is_in(word.lower(), now),
        )
        for word in re.sub(r"\s*=\s*", "=", wanted.search).split()
    ]
    for one in meant(session, [wanted.label]) if wanted.label else ():
        keyed = label.startswith(f"{one}=", autoescape=True)
        conditions.append(name.in_(labelled.where((label == one) | keyed)))
    return conditions


def _tab(wanted: DeviceFilter, now: float) -> list[ColumnElement[bool]]:
    conditions = [_is_in(wanted.state, now)] if wanted.state else []
    return [*conditions, _in_trouble(now) == 1] if wanted.trouble else conditions


def _is_in(state: str, now: float) -> ColumnElement[bool]:
    if state == KEY_HOLDER:
        return col(DeviceRow.holder_key).is_not(None)
    if state in get_args(DeviceState):
        return _state(now) == state
    return _SET_ASIDE.get(state, false())


def _sort_key(wanted: DeviceFilter, now: float) -> Any:
    return {
        "name": null(),
        "state": _state(now),
        "trouble": -_in_trouble(now),
        "battery": col(DeviceRow.battery_percent),
        "bandwidth": col(DeviceRow.bandwidth),
        "faults": _FAULTS,
        "interval": _INTERVAL,
        "last_seen": col(DeviceRow.last_seen),
    }[wanted.sort]


def _with_latest(query: Select[Any]) -> Select[Any]:
    return query.outerjoin(AssignmentRow, col(AssignmentRow.id) == DeviceRow.latest_assignment)


def _views(session: Session, names: Sequence[str], now: float) -> list[DeviceView]:
    """From bare columns: whole rows would take several times as long for a large fleet."""
    connection = session.connection()
    # Thousands of names cost more to send than the few other devices' rows cost to read.
    fleet_size = paging.count(session, select(col(DeviceRow.name)))

    def listed(name: Any) -> ColumnElement[bool]:
        return true() if len(names) > fleet_size / 2 else col(name).in_(names)

    tasks: dict[str, list[str]] = defaultdict(list)
    labels: dict[str, list[str]] = defaultdict(list)
    for found, table, column in (
        (tasks, OfferRow, OfferRow.task),
        (labels, LabelRow, LabelRow.label),
    ):
        pairs = select(col(table.device), col(column)).where(listed(table.device))
        for device, value in connection.execute(pairs.order_by(col(column))):
            found[device].append(value)
    running = select(col(JobRow.name)).where(col(JobRow.state) == "running")
    columns = select(
        *(getattr(DeviceRow, name) for name in _SHOWN.split()),
        _state(now).label("state"),
        _in_trouble(now).label("in_trouble"),
        _IS_STUCK.label("stuck"),
        _FAULTS.label("faults"),
        col(AssignmentRow.job),
        col(AssignmentRow.job).in_(running).label("job_runs"),
        col(AssignmentRow.step),
        col(AssignmentRow.plan),
        col(AssignmentRow.state).label("progress"),
    ).select_from(DeviceRow)
    found_rows = connection.execute(_with_latest(columns).where(listed(DeviceRow.name)))
    rows = {row.name: row for row in found_rows}
    promoted, barred = promotions.current(session), quarantines(session)
    due = cache(partial(promotions.due, promoted))  # Few devices differ in tasks and labels.
    return [
        _view(rows[n], tasks[n], labels[n], due(tuple(tasks[n]), tuple(labels[n])), barred, now)
        for n in names
    ]


def _view(
    row: Row[Any],
    tasks: list[str],
    labels: list[str],
    promoted: Sequence[PromotionRow],  # those that are due to it
    barred: dict[str, str],
    now: float,
) -> DeviceView:
    device = row._asdict()
    shelf, plan, is_open = device["shelf"], device["plan"] or {}, device["progress"] in UNDECIDED
    cloned, held = clones.is_cloned(device["cloned_at"], now), shelf.get("held", ())
    quarantine = "by the operator" if device["quarantined"] else barred.get(device["name"])
    at_work = device["progress"] == "working" and device["job_runs"]
    has_forecast = at_work and not plan.get("guessed")
    device |= {
        "dismissable": bool(device["error"] or device["warnings"]),
        "tasks": tasks,
        "key_holder": device["holder_key"],
        "labels": labels,
        "quarantined": quarantine is not None,
        "quarantine_reason": quarantine,
        "error": clones.WARNING
        if cloned
        else device["error"] or (shelf.get("error") and _SHELF_TROUBLES[shelf["error"]]),
        "pause_reason": device["pause"] and PAUSE_MEANINGS[device["pause"]],
        "cloned": cloned,
        "processor": unit_of(device["processor"]),
        "trains_on": TRAINS_ON.get(device["processor"], device["processor"]),
        "models": {promotion["job"]: promotion["round"] for promotion in held},
        "models_awaited": {
            due.name: due.round for due in promoted if not promotions.is_held(due, shelf)
        },
        "step": device["step"] if is_open else None,
        "interval": plan.get("interval"),
        "interval_reason": plan.get("reason"),
        "miss_probability": plan.get("miss_probability") if has_forecast else None,
    }
    device["trouble"] = _trouble(device, now) if device["in_trouble"] else None
    device["last_seen"] = moment(device["last_seen"])
    return DeviceView.model_validate(device)


def _trouble(device: dict[str, Any], now: float) -> str:
    silence = f"not heard from for {spoken(max(now - device['last_seen'], 0))}"
    signs = (
        device["quarantine_reason"] and f"quarantined {device['quarantine_reason']}",
        device["state"] == "offline"
        and (silence if device["run"] else "it has joined, but never run"),
        device["error"]
        or (
            device["stuck"]
            and device["state"] == "training"
            and "it checks in, but makes no progress"
        ),
        *(f"{subject}: {warning.rstrip('.')}" for subject, warning in device["warnings"].items()),
        *(f"{task} needs {extras_named(them)}" for task, them in device["missing_extras"].items()),
        device["pause_reason"],
        device["under_voltage"] and device["pause"] != "under_voltage" and "under-voltage",
    )
    return "; ".join(filter(None, signs))
