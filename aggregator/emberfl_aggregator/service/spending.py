"""What rounds cost. A job keeps the sums too, which outlast its rounds' rows."""

from typing import Any

from sqlalchemy import select
from sqlmodel import Session, col, func

from emberfl_aggregator.service import queries
from emberfl_aggregator.store.tables import AssignmentRow, JobRow, RoundRow
from emberfl_shared.views import Spending


def add(session: Session, name: str, number: int, **amounts: float) -> None:
    """`amounts` are keys of `Spending`. The figures of a round that is thinned stay as they are."""
    if (job := session.get(JobRow, name)) and not job.deleted:
        sums = _sums(session, job)
        job.spent = sums | {key: (sums[key] or 0) + amount for key, amount in amounts.items()}
    if row := session.get(RoundRow, (name, number)):
        for key, amount in amounts.items():
            setattr(row, key, (getattr(row, key) or 0) + amount)


def keep_sums(session: Session, job: JobRow) -> None:
    job.spent = _sums(session, job)


def of_job(session: Session, job: JobRow) -> Spending:
    """With the work that is under way."""
    totals, keys = dict(_sums(session, job)), ("bytes_up", "bytes_down", "rescued_steps")
    sums = select(*(func.sum(getattr(AssignmentRow, key)) for key in keys))
    under_way = sums.where(col(AssignmentRow.job) == job.name, queries.IS_UNDECIDED)
    for key, amount in zip(keys, session.connection().execute(under_way).one(), strict=True):
        totals[key] += amount or 0
    return Spending(**totals)


def _sums(session: Session, job: JobRow) -> dict[str, Any]:
    if job.spent is not None:
        return job.spent
    sums = select(*(func.sum(getattr(RoundRow, key)).label(key) for key in Spending.model_fields))
    found = session.connection().execute(sums.where(col(RoundRow.job) == job.name)).one()
    return Spending(**found._asdict()).model_dump()
