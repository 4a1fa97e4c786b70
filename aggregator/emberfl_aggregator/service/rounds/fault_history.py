"""Feeds what devices count into their own histories and the fleet's."""

from dataclasses import replace

from emberfl_aggregator.decisions.planning import History, Risk, came_back, learn, went_missing
from emberfl_aggregator.service.context import Transaction
from emberfl_aggregator.store.tables import AssignmentRow, DeviceRow, FleetRow
from emberfl_shared.wire.protocol import FaultCounters, Telemetry

BATCH_SECONDS = 60.0  # Less work than this waits, which spares the fleet's one row most writes.
# These bound what one device with a broken counter can teach the fleet.
MOST_AT_ONCE, MOST_UNHEARD_SECONDS = 20, 2 * BATCH_SECONDS


def hear(tx: Transaction, device: DeviceRow, telemetry: Telemetry, *, restarted: bool) -> None:
    """Call it before `last_seen` moves."""
    told = telemetry.model_dump(include=set(FaultCounters.model_fields))
    counted = device.counted or told
    news = FaultCounters(**{key: max(told[key] - counted.get(key, 0), 0) for key in told})
    faults = min(news.power_cuts + news.crashes, MOST_AT_ONCE)
    if not device.counted:
        device.counted = told
    presumed = device.history.get("presumed_down", 0)
    is_due = news.restarts or restarted or presumed or news.working_seconds >= BATCH_SECONDS
    if not (faults or is_due):
        return
    # Within a run a lower count is an overtaken message. A new run may have lost its counters.
    device.counted = told if restarted else {k: max(v, counted.get(k, 0)) for k, v in told.items()}
    if news == FaultCounters() and not presumed:
        return
    silence, rows = max(tx.now - device.last_seen, 0), (device, _fleet(tx))
    seconds = min(news.working_seconds, silence + MOST_UNHEARD_SECONDS)
    own, fleet = (History.from_json(row.history).worked(seconds) for row in rows)
    # The daemon outlives a crash of its trainer, so the device was never away.
    down = silence if restarted or presumed else 0
    for row, history in zip(rows, came_back(own, fleet, faults, down), strict=True):
        for i in range(min(news.restarts, MOST_AT_ONCE)):
            lost = i < news.spools_lost if i < news.spools_lost + news.spools_kept else None
            history = history.restarted(news.restart_seconds / news.restarts, lost)
        row.history = history.to_json()


def note_missed(tx: Transaction, assignment: AssignmentRow) -> None:
    """The fleet learns now of a device that fell silent at this work, and is not back."""
    device = tx.session.get_one(DeviceRow, assignment.device)
    if device.last_seen >= assignment.assigned_at and device.expected_by < tx.now:
        fleet = _fleet(tx)
        before = History.from_json(device.history), History.from_json(fleet.history)
        after = went_missing(*before, tx.now - device.last_seen)
        device.history, fleet.history = (history.to_json() for history in after)


def risk_of(tx: Transaction, device: DeviceRow) -> Risk:
    risk = learn(History.from_json(device.history), History.from_json(_fleet(tx).history))
    return replace(risk, spool_loss=1.0) if device.spool_in_memory else risk


def _fleet(tx: Transaction) -> FleetRow:
    if (fleet := tx.session.get(FleetRow, FleetRow.ONLY)) is None:
        tx.session.add(fleet := FleetRow())
    return fleet
