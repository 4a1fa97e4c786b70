"""The operator's view of devices, and actions on them."""

from collections import defaultdict
from datetime import datetime, timezone

from sqlmodel import col, select

from emberfl_aggregator.decisions.rounds import UNDECIDED
from emberfl_aggregator.service import clones, deliveries, promotions, queries, round_driver
from emberfl_aggregator.service.context import Aggregator, Change
from emberfl_aggregator.store.tables import AssignmentRow, DeviceRow, JobRow, OfferRow, RoundRow
from emberfl_shared.protocol import PAUSE_MEANINGS, Promotion, Shelf
from emberfl_shared.views import DeviceState, DeviceView


def list_devices(aggregator: Aggregator) -> list[DeviceView]:
    now = aggregator.clock()
    with aggregator.database.read() as session:
        tasks = defaultdict(list)
        for device, task in session.exec(select(OfferRow.device, OfferRow.task)):
            tasks[device].append(task)
        busy = select(AssignmentRow.device).join(JobRow).where(JobRow.state == "running")
        working = set(session.exec(busy.where(col(AssignmentRow.state).in_(UNDECIDED))))
        rows = session.exec(
            select(DeviceRow, AssignmentRow)
            .outerjoin(AssignmentRow, col(AssignmentRow.id) == DeviceRow.latest_assignment)
            .order_by(DeviceRow.name)
        )
        promoted = promotions.by_task(session)
        views = []
        for row, latest in rows:
            offered = sorted(tasks[row.name])
            due = [promotion for task in offered for promotion in promoted[task]]
            views.append(_view(row, latest, row.name in working, offered, due, now))
        return views


def revoke(aggregator: Aggregator, name: str) -> None:
    with aggregator.change() as change:
        queries.device_named(change.session, name).revoked = True
        _take_work_away(change, name, "the operator revoked it")


def set_quarantine(aggregator: Aggregator, name: str, *, quarantined: bool) -> None:
    with aggregator.change() as change:
        queries.device_named(change.session, name).quarantined = quarantined
        if quarantined:
            _take_work_away(change, name, "the operator quarantined it")


def _take_work_away(change: Change, name: str, why: str) -> None:
    """Its updates that are not yet part of a model go too."""
    unclosed = select(RoundRow).where(col(RoundRow.state).in_(("open", "averaging")))
    for row in change.session.exec(unclosed).all():
        for assignment in queries.assignments_in(change.session, row):
            if assignment.device == name and assignment.state in (*UNDECIDED, "delivered"):
                deliveries.fail(change, assignment, why)
        round_driver.relax(change, row)
    change.wake.add(name)


def _state(device: DeviceRow, working: bool, now: float) -> DeviceState:
    if device.revoked:
        return "revoked"
    if device.run is None or device.expected_by < now:
        return "offline"
    if device.pause:
        return "paused"
    return "training" if working else "idle"


def _view(
    device: DeviceRow,
    latest: AssignmentRow | None,
    working: bool,
    tasks: list[str],
    due: list[Promotion],
    now: float,
) -> DeviceView:
    shelf, cloned = Shelf.model_validate(device.shelf), clones.is_cloned(device, now)
    shelf_trouble = promotions.TROUBLES[shelf.error] if shelf.error else None
    return DeviceView(
        name=device.name,
        state=_state(device, working, now),
        tasks=tasks,
        battery_percent=device.battery_percent,
        on_mains=device.on_mains,
        bandwidth=device.bandwidth,
        faults=device.power_cuts + device.crashes,
        power_cuts=device.power_cuts,
        quarantined=device.quarantined,
        last_seen=datetime.fromtimestamp(device.last_seen, timezone.utc),
        error=clones.WARNING if cloned else device.error or shelf_trouble,
        pause_reason=PAUSE_MEANINGS[device.pause] if device.pause else None,
        cloned=cloned,
        celsius=device.celsius,
        under_voltage=device.under_voltage,
        models={held.job: held.round for held in shelf.held},
        models_awaited={p.job: p.round for p in due if p not in shelf.held},
        job=latest.job if latest else None,
        step=latest.step if latest and latest.state in UNDECIDED else None,
        interval=latest.plan["interval"] if latest else None,
        interval_reason=latest.plan["reason"] if latest else None,
        miss_probability=(
            latest.plan["miss_probability"] if latest and latest.state in UNDECIDED else None
        ),
    )
