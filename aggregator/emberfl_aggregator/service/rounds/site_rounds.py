"""Where the rounds of a job from above differ from the aggregator's own."""

from sqlmodel import Session, col, select

from emberfl_aggregator.decisions.orchestration import driver
from emberfl_aggregator.decisions.sites.mirror import UPLINK
from emberfl_aggregator.service import queries
from emberfl_aggregator.service.context import Transaction
from emberfl_aggregator.service.refusals import ConflictError
from emberfl_aggregator.service.rounds.stored_job import StoredJob
from emberfl_aggregator.store.tables import JobRow, RoundRow
from emberfl_shared.views import ENDED

IS_FROM_ABOVE = col(JobRow.upstream)["first"].as_integer().is_not(None) & ~col(JobRow.deleted)


def open_next(tx: Transaction, job: JobRow, closed: RoundRow) -> None:
    """At a site that is for the uplink to decide. Until then the job has no open round."""
    if job.upstream:
        tx.wake.add(UPLINK)
    else:
        driver.open_round(StoredJob(tx, job, closed), closed.number + 1)


def still_to_open(session: Session) -> list[tuple[str, int]]:
    """The jobs and numbers of the rounds that late work may already be put down for."""
    unended = select(JobRow.name).where(IS_FROM_ABOVE, col(JobRow.state).not_in(ENDED))
    latest = (queries.latest_round(session, name) for name in session.exec(unended).all())
    return [(row.job, row.number + 1) for row in latest if row.state == "closed"]


def require_own(job: JobRow) -> None:
    if job.upstream:
        raise ConflictError(f"job {job.name!r} is the upstream's; do that there")
