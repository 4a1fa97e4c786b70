"""Deletes blobs that no row needs. It works from listings, so it also finds a crash's leftovers.

It runs on the thread that closes rounds, so it never sees a model whose row is still to come.
"""

import time
from collections.abc import Collection

from sqlalchemy import and_
from sqlmodel import Session, col, delete, select

from emberfl_aggregator.service import events, promotions, queries, weights
from emberfl_aggregator.service.context import Aggregator
from emberfl_aggregator.store.tables import AssignmentRow, JobRow, RoundRow, SegmentRow, UploadRow
from emberfl_shared.views import ENDED


def collect(aggregator: Aggregator) -> None:
    _collect_uploads(aggregator)
    _collect_models(aggregator)
    events.prune(aggregator)
    _collect_stale(aggregator, weights.INBOX, ())
    _collect_stale(aggregator, promotions.PROMOTED, promotions.current_hashes(aggregator))


def _collect_stale(aggregator: Aggregator, prefix: str, needed: Collection[str]) -> None:
    """Requests write these blobs, so a young one's row may be still to come."""
    for name in set(aggregator.blobs.children(prefix)).difference(needed):
        key = f"{prefix}/{name}"
        if time.time() - aggregator.blobs.written_at(key) > weights.INBOX_SECONDS:
            aggregator.blobs.delete(key)


def _collect_uploads(aggregator: Aggregator) -> None:
    listed = aggregator.blobs.children("uploads")  # Before the query, so that none is newer.
    with aggregator.change() as change:
        needed = {assignment for assignment, _ in _in_use(change.session)}
        spent = set(change.session.exec(select(UploadRow.assignment))) - needed
        for assignment in spent:
            for table in (SegmentRow, UploadRow):
                change.session.exec(delete(table).where(col(table.assignment) == assignment))
    for assignment in set(listed) - needed:
        aggregator.blobs.delete(f"uploads/{assignment}")


def _collect_models(aggregator: Aggregator) -> None:
    with aggregator.database.read() as session:
        bases = {base for _, base in _in_use(session) if base}
        for job in session.exec(select(JobRow).where(~col(JobRow.collected))).all():
            kept, ended = list(queries.kept_models(session, job).values()), job.state in ENDED
            pinned = [*filter(None, (job.frozen, job.initial)), *bases]
            stay = [*kept, *pinned, *([job.optimizer] if job.optimizer and not ended else [])]
            aggregator.models.keep_only(job.name, stay, [] if ended else kept[:1] + pinned)
            if ended:
                aggregator.models.load.cache_clear()
                with aggregator.change() as change:
                    change.session.get_one(JobRow, job.name).collected = True


def _in_use(session: Session) -> list[tuple[str, str | None]]:
    """The assignments that are open or still to be counted, each with its base model."""
    its_round = and_(
        col(RoundRow.job) == AssignmentRow.job, col(RoundRow.number) == AssignmentRow.round
    )
    query = select(AssignmentRow.id, RoundRow.base_model).join(RoundRow, its_round)
    in_use = list(session.exec(query.where(queries.IS_UNDECIDED)))
    for row in queries.unclosed_rounds(session):
        uncounted = (AssignmentRow.job == row.job, col(AssignmentRow.counted_in) >= row.number)
        in_use += session.exec(query.where(*uncounted))
    return in_use
