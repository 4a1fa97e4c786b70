"""Starts a job training again: at the times of `every`, or when it is given more rounds."""

from sqlmodel import col, select, update

from emberfl_aggregator.decisions import run_times
from emberfl_aggregator.decisions.orchestration import driver
from emberfl_aggregator.service import queries
from emberfl_aggregator.service.context import Transaction
from emberfl_aggregator.service.models import gate
from emberfl_aggregator.service.rounds import assignments, round_clock, runs
from emberfl_aggregator.service.rounds.stored_job import StoredJob
from emberfl_aggregator.store.tables import (
    AssignmentRow,
    JobRow,
    ParticipantRow,
    RoundRow,
)

# A plan that was made this far in the future shows that the clock was wrong, and has been mended.
# After a smaller step back the job waits, so that no night runs twice.
WRONG_CLOCK_SECONDS = 86_400.0


def plan(job: JobRow, now: float) -> None:
    job.next_run_at = run_times.next_after(job.spec["every"], job.submitted_at, now)
    job.planned_at = now


def begin_due(tx: Transaction) -> None:
    """However many runs an outage or a pause has missed, one is made up for."""
    is_misdated = col(JobRow.planned_at) > tx.now + WRONG_CLOCK_SECONDS
    due = select(JobRow).where(
        JobRow.state == "running", (col(JobRow.next_run_at) <= tx.now) | is_misdated
    )
    for job in tx.session.exec(due).all():
        assert job.next_run_at is not None
        if job.next_run_at > tx.now:
            plan(job, tx.now)
        elif job.resting:
            _begin(tx, job)
        elif tx.now - job.next_run_at < round_clock.OUTAGE_SECONDS:
            _skip(tx, job)


def go_on(tx: Transaction, job: JobRow, last: int) -> None:
    """Open the round after `last`, which was the last to train."""
    job.resting = job.collected = False
    if promoted := gate.begin_run(tx, job):
        runs.start_next_from(job, *promoted)
    row = tx.session.get_one(RoundRow, (job.name, last))
    _fold_evaluation(tx, job, row)
    driver.open_round(StoredJob(tx, job, row), last + 1)


def _begin(tx: Transaction, job: JobRow) -> None:
    last = queries.last_round_of(job)
    job.rounds_before, job.last_round = last, last + job.spec["rounds"]
    job.run_began_at, job.epsilon_spent_in_run = tx.now, 0
    plan(job, tx.now)
    spent = (col(ParticipantRow.job) == job.name, col(ParticipantRow.budget_spent))
    tx.session.exec(update(ParticipantRow).where(*spent).values(budget_spent=False))
    tx.tell("run_began", f"run {job.runs_done + 1} of {job.name} began", job=job.name)
    go_on(tx, job, last)


def _skip(tx: Transaction, job: JobRow) -> None:
    """If it were made up for, a job with long runs would never let its devices rest."""
    if job.planned_at == (job.run_began_at or job.submitted_at):  # Once a run is enough to tell.
        story = f"job {job.name} skips runs until run {job.runs_done + 1} has ended"
        tx.tell("run_skipped", story, job=job.name)
    plan(job, tx.now)


def _fold_evaluation(tx: Transaction, job: JobRow, last: RoundRow) -> None:
    """It gives up its number, so that training rounds have no gaps. `last` has its scores."""
    session = tx.session
    later = select(RoundRow).where(RoundRow.job == job.name, RoundRow.number > last.number)
    for row in session.exec(later).all():
        last.bytes_up += row.bytes_up
        last.bytes_down += row.bytes_down
        if row.joules:
            last.joules = (last.joules or 0) + row.joules
        session.delete(row)
    assignments.forget(tx, job, col(AssignmentRow.round) > last.number)
    session.flush()
