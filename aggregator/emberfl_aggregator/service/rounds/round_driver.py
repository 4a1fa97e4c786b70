"""The service's ways into `decisions.orchestration`, each within the caller's transaction."""

from sqlmodel import col, select

from emberfl_aggregator.decisions import masking, rounds
from emberfl_aggregator.decisions.orchestration import driver, late_work, liveness
from emberfl_aggregator.decisions.orchestration.records import AssignmentState
from emberfl_aggregator.service import queries
from emberfl_aggregator.service.context import Transaction
from emberfl_aggregator.service.rounds import (
    adoption,
    budgets,
    masked_rounds,
    round_clock,
    task_versions,
)
from emberfl_aggregator.service.rounds.stored_job import StoredJob
from emberfl_aggregator.store.tables import AssignmentRow, JobRow, RoundRow


def drive(tx: Transaction, row: RoundRow, event: rounds.Event) -> None:
    driver.drive(StoredJob.of(tx, row), event)


def report(tx: Transaction, assignment: AssignmentRow, state: AssignmentState) -> None:
    row = queries.round_of(tx.session, assignment)
    if row.state != "open":
        row = queries.latest_round(tx.session, row.job)
    job = StoredJob.of(tx, row)
    if assignment.state == "delivered":
        driver.withdraw(job, assignment)
    else:
        driver.report(job, assignment, state)


def sweep(tx: Transaction, *, forgive: bool = False, only_wanting: bool = False) -> None:
    """Give every open round a tick, the one that has waited longest first.

    With `forgive`, even a short time since a round was last watched is not charged.
    """
    if not only_wanting:
        _follow_key_holders(tx)
    query = select(RoundRow).join(JobRow).where(RoundRow.state == "open", JobRow.state == "running")
    query = query.where(RoundRow.wanting) if only_wanting else query
    rows = tx.session.exec(query.order_by(col(RoundRow.opened_at))).all()
    for row in rows:  # First, as each job also looks at the others' work.
        round_clock.forgive_outage(tx, row, however_short=forgive)
    for row in rows:
        stored = tx.session.get_one(JobRow, row.job)
        if code := adoption.ready_if_stuck(tx, stored, row):
            _start_again(
                tx, row, f"it cannot close, and version {code.version} of the task is ready"
            )
        if row.wanting:
            task_versions.adopt_mended(tx, stored, row)
        job = StoredJob.of(tx, row)
        driver.drive(job, liveness.look(job))
        is_short = row.state == "open" and row.wanting and not stored.upstream
        if is_short and budgets.cannot_reach_quorum(tx, stored, row):
            _close_without_quorum(tx, stored, row)


def refit_quorums(tx: Transaction) -> None:
    """After a change in the devices that jobs may use."""
    for row in queries.unclosed_rounds(tx.session):
        driver.refit_quorum(StoredJob.of(tx, row), may_rise=True)


def reopen(tx: Transaction, row: RoundRow) -> None:
    row.stood_still += tx.now - (row.closed_at or tx.now)
    row.closed_at, row.trouble, row.watched_at = None, None, tx.now
    stored = tx.session.get_one(JobRow, row.job)
    if code := adoption.ready(tx, stored, row):
        adoption.adopt(tx, stored, row, code)
    job = StoredJob.of(tx, row)
    if row.masking:
        job.set_terms()
    driver.reopen(job)


def spoil(tx: Transaction, row: RoundRow, why: str) -> None:
    """A masked round's sum is of no use."""
    spoiled = masked_rounds.of(row).spoiled + 1
    masked_rounds.amend(row, spoiled=spoiled % masking.MOST_SPOILED)
    if spoiled < masking.MOST_SPOILED:
        _start_again(tx, row, why)
    else:
        tx.session.get_one(JobRow, row.job).grid = None  # It may follow the device at fault.
        fail_job(tx, row, f"round {row.number} was dropped {spoiled} times: {why}")


def fail_job(tx: Transaction, row: RoundRow, why: str) -> None:
    job = tx.session.get_one(JobRow, row.job)
    job.state, job.reason = "failed", why
    tx.tell("job_failed", f"job {job.name} failed: {why}", job=job.name)
    drop(tx, row, why)


def drop(tx: Transaction, row: RoundRow, why: str) -> None:
    if row.state == "open":  # The time for which it has been paused is not its own.
        round_clock.forgive_outage(tx, row)
    row.closed_at, tx.chores = tx.now, True
    driver.drop(StoredJob.of(tx, row), why)


def stop(tx: Transaction, job: JobRow, why: str) -> None:
    """Ends all its work. Between a site's rounds there is only late work."""
    row = queries.latest_round(tx.session, job.name)
    if row.state == "closed":
        late_work.call_off(StoredJob(tx, job, row), row.number + 1, why)
    else:
        drop(tx, row, why)


def _start_again(tx: Transaction, row: RoundRow, why: str) -> None:
    story = f"round {row.number} of {row.job} starts again: {why}"
    tx.tell("round_dropped", story, job=row.job, number=row.number)
    drop(tx, row, why)
    reopen(tx, row)


def _follow_key_holders(tx: Transaction) -> None:
    """Here, and not as one is revoked, since a restore can revoke one too."""
    if masked := [row for row in queries.unclosed_rounds(tx.session) if row.masking]:
        present = masked_rounds.key_holders(tx.session, drained_too=True)
        for row in masked:
            if lost := masked_rounds.of(row).lost(present):
                _start_again(tx, row, f"the key holder {lost[0]} is gone")
            elif masked_rounds.lacks_terms(row) and row.state == "open":
                StoredJob.of(tx, row).set_terms()


def _close_without_quorum(tx: Transaction, job: JobRow, row: RoundRow) -> None:
    """The devices that it would need have spent their privacy budgets."""
    counted = queries.counted_in(tx.session, job.name, row.number)
    if len(counted) >= queries.spec_of(job).least_updates:
        drive(tx, row, rounds.Forced("the other devices' privacy budgets are spent"))
        return
    drop(tx, row, "the privacy budget is spent")
    row.model, row.updates = row.base_model, 0
    driver.close(StoredJob(tx, job, row))
    budgets.end_training(tx, job, row)
    driver.open_round(StoredJob(tx, job, row), row.number + 1)
