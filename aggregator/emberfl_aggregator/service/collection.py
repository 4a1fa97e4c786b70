"""Deletes blobs that no row needs. It works from listings, so it also finds a crash's leftovers.

It runs on the thread that closes rounds, so it never sees a model whose row is still to come.
"""

import time
from collections.abc import Collection

from sqlalchemy import and_
from sqlmodel import col, delete, select

from emberfl_aggregator.service import promotions, queries, weights
from emberfl_aggregator.service.context import Aggregator
from emberfl_aggregator.store.tables import AssignmentRow, JobRow, RoundRow, SegmentRow, UploadRow
from emberfl_shared.views import ENDED


def collect(aggregator: Aggregator) -> None:
    _collect_uploads(aggregator)
    _collect_models(aggregator)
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
    its_round = and_(
        col(RoundRow.job) == AssignmentRow.job, col(RoundRow.number) == AssignmentRow.round
    )
    needed = (
        select(AssignmentRow.id)
        .join(RoundRow, its_round)
        .where(col(RoundRow.state).in_(("open", "averaging")))
        .where(col(AssignmentRow.state).not_in(("failed", "missed")))
    )
    with aggregator.change() as change:
        spent = set(listed).difference(change.session.exec(needed))
        for table in (SegmentRow, UploadRow):
            change.session.exec(delete(table).where(col(table.assignment).not_in(needed)))
    for assignment in spent:
        aggregator.blobs.delete(f"uploads/{assignment}")


def _collect_models(aggregator: Aggregator) -> None:
    with aggregator.database.read() as session:
        for job in session.exec(select(JobRow).where(~col(JobRow.collected))).all():
            kept = list(queries.kept_models(session, job).values())
            pinned = [sha256 for sha256 in (job.frozen, job.initial) if sha256]
            ended = job.state in ENDED
            aggregator.models.keep_only(job.name, kept + pinned, [] if ended else kept[:1] + pinned)
            if ended:
                aggregator.models.load.cache_clear()
                with aggregator.change() as change:
                    change.session.get_one(JobRow, job.name).collected = True
