"""Reading the event log, whose entries with an actor are the audit trail."""

from sqlmodel import Session, col, delete, func, select

from emberfl_aggregator.service.context import Aggregator, moment
from emberfl_aggregator.store.tables import EventRow
from emberfl_shared.views import EventFilter, EventView

KEPT_EVENTS = 100_000
PRUNE_BATCH = 1_000
# The kinds that a webhook is told of.
POSTED = (
    *("job_stalled", "job_failed", "job_finished", "devices_in_trouble", "webhook_set"),
    *("model_promoted", "model_rejected", "model_degraded", "model_rolled_back", "model_withdrawn"),
)


def list_events(
    aggregator: Aggregator,
    topic: EventFilter,
    limit: int,
    after: int | None = None,
    before: int | None = None,
) -> list[EventView]:
    """Oldest first: the first ones past `after`, or without it the latest."""
    number, query = col(EventRow.id), select(EventRow)
    if topic.job:
        query = query.where(EventRow.job == topic.job)
    if topic.device:
        query = query.where(EventRow.device == topic.device)
    if topic.audit:
        query = query.where(col(EventRow.actor).is_not(None))
    if before is not None:
        query = query.where(number < before)
    query = (
        query.order_by(number.desc())
        if after is None
        else query.where(number > after).order_by(number)
    )
    with aggregator.database.read() as session:
        views = [
            EventView(**row.model_dump() | {"at": moment(row.at)})
            for row in session.exec(query.limit(limit))
        ]
    return sorted(views, key=lambda view: view.id)


def latest_id(aggregator: Aggregator) -> int:
    with aggregator.database.read() as session:
        return latest_in(session)


def latest_in(session: Session) -> int:
    return session.exec(select(func.max(EventRow.id))).one() or 0


def prune(aggregator: Aggregator) -> None:
    routine, newest = col(EventRow.actor).is_(None), latest_id(aggregator)
    with aggregator.database.read() as session:
        oldest = session.exec(select(func.min(EventRow.id)).where(routine)).one()
    if oldest and newest - oldest > KEPT_EVENTS + PRUNE_BATCH:
        with aggregator.transaction() as tx:
            tx.session.exec(
                delete(EventRow).where(routine, col(EventRow.id) <= newest - KEPT_EVENTS)
            )
