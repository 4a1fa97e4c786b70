"""Keeps a round's clock from running while nobody was there to hear its devices."""

from sqlmodel import col, select, update

from emberfl_aggregator.service import queries
from emberfl_aggregator.service.context import Transaction
from emberfl_aggregator.store.tables import AssignmentRow, DeviceRow, RoundRow

# An open round notes this often that it is being watched. A longer gap, or a negative one,
# means that the aggregator was stopped or its clock was set, and devices are not charged for it.
WATCH_SECONDS = 5.0
OUTAGE_SECONDS = 10.0
CLOCK_SLACK = 1.0  # Replicas read the database's clock a little differently.
LONGEST_RETRY = 60.0  # of an agent that cannot reach the aggregator


def forgive_outage(tx: Transaction, row: RoundRow, *, however_short: bool = False) -> None:
    gap = tx.now - row.watched_at
    if however_short or not -CLOCK_SLACK < gap < WATCH_SECONDS:
        row.watched_at = tx.now
    if however_short or not -CLOCK_SLACK < gap < OUTAGE_SECONDS:
        row.deadline_at += gap
        row.stood_still += gap
        row.awaited = [
            (device, why, until + gap, *rest) for device, why, until, *rest in row.awaited
        ]
        # Devices have been backing off, and are not silent until they have had time to call.
        backing_off = min(max(gap, 0), LONGEST_RETRY)
        call_by = tx.now + backing_off + tx.heartbeats.silence_allowed(working=True)
        working = (AssignmentRow.job == row.job, AssignmentRow.state == "working")
        for assignment, device in tx.session.exec(
            select(AssignmentRow, DeviceRow).join(DeviceRow, queries.ITS_HOLDER).where(*working)
        ):
            assignment.moved_at, device.expected_by = assignment.moved_at + gap, call_by
        was_online = col(DeviceRow.expected_by).between(tx.now - gap, call_by)
        tx.session.exec(update(DeviceRow).where(was_online).values(expected_by=call_by))
