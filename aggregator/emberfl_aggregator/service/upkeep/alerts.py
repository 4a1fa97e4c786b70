"""Stalls and devices' troubles are states, not events. Those that last become events here."""

from collections.abc import Collection

from sqlmodel import select

from emberfl_aggregator.service.context import Aggregator, Transaction
from emberfl_aggregator.service.views import fleet_views, job_views
from emberfl_aggregator.store.tables import AlertRow, AlertSubject
from emberfl_shared.display.states import natural

PATIENCE = 30  # heartbeats. These devices lose power all the time, and a reboot is no news.
NAMED_DEVICES = 10


def look(aggregator: Aggregator) -> None:
    """Each spell of trouble is told once, by whichever replica finds that it has lasted."""
    stalled = {job.name: job.reason for job in job_views.unended(aggregator) if job.stalled}
    troubled = fleet_views.in_trouble(aggregator)
    with aggregator.transaction() as tx:
        for job in _lasting(tx, "job", stalled):
            tx.tell("job_stalled", f"job {job} is stalled in {stalled[job]}", job=job)
        if devices := _lasting(tx, "device", troubled):  # A site may go dark all at once.
            named = fleet_views.troubles_of(tx.session, devices[:NAMED_DEVICES], tx.now)
            rest = len(devices) - len(named)
            causes = [f"{name}: {trouble}" for name, trouble in named.items()]
            count = "a device is" if len(devices) == 1 else f"{len(devices)} devices are"
            tx.tell(
                "devices_in_trouble",
                f"{count} in trouble; " + "; ".join(causes + [f"and {rest} more"] * bool(rest)),
                device=devices[0] if len(devices) == 1 else None,
            )


def _lasting(tx: Transaction, subject: AlertSubject, names: Collection[str]) -> list[str]:
    rows = tx.session.exec(select(AlertRow).where(AlertRow.subject == subject))
    known, due = {row.name: row for row in rows}, []
    for name in known.keys() - names:
        tx.session.delete(known[name])
    for name in names:
        if (row := known.get(name)) is None:
            tx.session.add(AlertRow(subject=subject, name=name, since=tx.now))
        elif not row.told and abs(tx.now - row.since) >= PATIENCE * tx.heartbeats.heartbeat:
            row.told = True
            due.append(name)
    return sorted(due, key=natural)
