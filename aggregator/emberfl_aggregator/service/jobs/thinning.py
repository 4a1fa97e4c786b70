"""Old rounds keep their figures, and lose what each device did in them.

A job's first model and its last rounds stay whole, so a short job is never thinned.
"""

from functools import cache

from sqlalchemy import ColumnElement, bindparam
from sqlalchemy.orm import aliased
from sqlmodel import Session, col, delete, select
from sqlmodel.sql.expression import SelectOfScalar

from emberfl_aggregator.service import events, queries, spending
from emberfl_aggregator.service.context import Aggregator, Transaction
from emberfl_aggregator.service.models import job_updates
from emberfl_aggregator.service.rounds import assignments
from emberfl_aggregator.store import round_archive
from emberfl_aggregator.store.tables import AssignmentRow, EventRow, JobRow, RoundRow, WebhookRow

WHOLE_ROUNDS = 20  # before those whose models are kept
BATCH_ASSIGNMENTS = 2_000  # in one transaction, unless a single round has more
BATCHES = 10  # before other chores have their turn


def thin(aggregator: Aggregator) -> None:
    for _ in range(BATCHES):
        before = aggregator.clock() - aggregator.keep_history
        with aggregator.database.read() as session:
            if not session.exec(_due(WHOLE_ROUNDS), params={"before": before}).first():
                return
        with aggregator.transaction() as tx:
            if job := tx.session.exec(_due(WHOLE_ROUNDS), params={"before": before}).first():
                _thin(tx, job, _next_rounds(tx, job, before))
    aggregator.chores_due.set()


def is_disposable(session: Session) -> ColumnElement[bool]:
    """An event that is not of the audit trail, nor the newest, whose id SQLite would use again."""
    routine = col(EventRow.actor).is_(None) & (col(EventRow.id) < events.latest_in(session))
    if hook := session.get(WebhookRow, WebhookRow.ONLY):
        return routine & (
            (col(EventRow.id) <= hook.sent_to) | col(EventRow.kind).not_in(events.POSTED)
        )
    return routine


@cache  # Building it takes longer than running it, and it runs after each round.
def _due(whole_rounds: int) -> SelectOfScalar[JobRow]:
    """A job whose oldest whole round may be thinned."""
    oldest, later = aliased(RoundRow), aliased(RoundRow)
    number = col(JobRow.thinned_to) + 1
    whole = whole_rounds + col(JobRow.spec)["keep_models"].as_integer()

    def is_round(row: type[RoundRow], at: ColumnElement[int]) -> SelectOfScalar[int]:
        return select(row.number).where(row.job == JobRow.name, row.number == at)

    is_old = is_round(oldest, number).where(col(oldest.closed_at) < bindparam("before"))
    is_far = is_round(later, number + whole).where(col(later.model).is_not(None))
    late_work = select(AssignmentRow.id).where(
        AssignmentRow.job == JobRow.name,
        queries.IS_UNDECIDED,
        col(AssignmentRow.round) + 0 <= number,  # `+ 0` keeps SQLite to the index of states.
    )
    # Nobody who ran a job on an earlier release has been told of this, unless they made it repeat.
    agreed = ~col(JobRow.predates_thinning) | col(JobRow.next_run_at).is_not(None)
    due = (~col(JobRow.deleted), agreed, is_old.exists(), is_far.exists(), ~late_work.exists())
    series = col(JobRow.upstream)["first"].as_integer()  # A site may have yet to send it up.
    return select(JobRow).where(*due, series.is_(None) | (series > number + 1)).limit(1)


def _next_rounds(tx: Transaction, job: JobRow, before: float) -> list[RoundRow]:
    session, number = tx.session, col(RoundRow.number)
    last = min(
        round_archive.last_in_block(job.thinned_to + 1),
        min(queries.kept_models(session, job)) - WHOLE_ROUNDS - 1,
        *(assignment.round - 1 for assignment in queries.undecided_in(session, job.name)),
        *([job.upstream["first"] - 2] if job.upstream else []),
    )
    query = select(RoundRow).where(
        RoundRow.job == job.name, number > job.thinned_to, number <= last
    )
    rows, size = list[RoundRow](), 0
    for row in session.exec(query.order_by(number)).all():
        size += row.updates + row.missed
        if rows and (size > BATCH_ASSIGNMENTS or (row.closed_at or before) >= before):
            break
        rows.append(row)
    return rows


def _thin(tx: Transaction, job: JobRow, rows: list[RoundRow]) -> None:
    session, last = tx.session, rows[-1].number
    spending.keep_sums(session, job)
    job_updates.keep_needed(session, job, last)
    job.thinned_to = last
    round_archive.add(session, rows)
    # Late work belongs to the round that counted it.
    counted_in = col(AssignmentRow.counted_in)
    is_thinned = counted_in.is_(None) | (counted_in + 0 <= last)
    assignments.forget(tx, job, col(AssignmentRow.round).between(1, last) & is_thinned)
    _forget_events(tx, job, rows[-1])
    for row in rows:
        session.delete(row)


def _forget_events(tx: Transaction, job: JobRow, last: RoundRow) -> None:
    """The job's, and those about devices from its time. Actions look for `joined`."""
    routine = delete(EventRow).where(is_disposable(tx.session), col(EventRow.kind) != "joined")
    number, its_own = col(EventRow.round), col(EventRow.job) == job.name
    meanwhile = (col(EventRow.at) >= job.submitted_at) & (col(EventRow.at) < last.closed_at)
    tx.session.exec(routine.where(its_own, (number <= last.number) | number.is_(None) & meanwhile))
    tx.session.exec(routine.where(col(EventRow.job).is_(None), meanwhile))
