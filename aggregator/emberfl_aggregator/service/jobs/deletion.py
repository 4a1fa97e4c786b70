"""Deletes jobs. One commit hides a job for good; its rows and blobs then go a batch at a time.

Its row goes last, so that chores finish after a cut, and no new job takes the name meanwhile.
"""

from contextlib import suppress

from sqlalchemy import ColumnElement, Table, tuple_
from sqlalchemy import select as select_columns
from sqlmodel import Session, col, delete, select

from emberfl_aggregator.service import queries
from emberfl_aggregator.service.actions import Actor, act, on_job
from emberfl_aggregator.service.context import Aggregator, Transaction
from emberfl_aggregator.service.jobs import thinning
from emberfl_aggregator.service.models import job_updates, promotions
from emberfl_aggregator.service.refusals import ConflictError
from emberfl_aggregator.service.rounds import assignments
from emberfl_aggregator.service.transfers import bases
from emberfl_aggregator.store.tables import METADATA, AssignmentRow, FleetRow, JobRow
from emberfl_shared.views import ENDED

JOBS = "jobs"  # among the blobs
BATCH_ROWS, BATCH_BLOBS = 2_000, 20  # in one transaction
BATCHES = 20  # before other chores have their turn


def delete_job(aggregator: Aggregator, actor: Actor, name: str) -> None:
    with act(aggregator, actor, on_job(name), "job_deleted", f"job {name} was deleted") as tx:
        job = queries.job_named(tx.session, name)
        if job.state not in ENDED:
            raise ConflictError(f"job {name!r} is {job.state}; `emberfl job cancel` it first")
        _require_no_starter(tx.session, job)
        _hide(tx, job)
        fleet = tx.session.get(FleetRow, FleetRow.ONLY) or FleetRow()
        fleet.jobs_deleted += 1
        tx.session.add(fleet)
    with suppress(OSError):  # Chores try again.
        _free(aggregator, name)


def collect(aggregator: Aggregator) -> None:
    """Also the jobs behind `emberfl data` and `emberfl evaluate`, once they are old."""
    is_old = col(JobRow.submitted_at) < aggregator.clock() - aggregator.keep_history
    is_spent = ~queries.IS_LISTED & col(JobRow.state).in_(ENDED) & is_old
    due = select(JobRow).where(col(JobRow.deleted) | is_spent)
    with aggregator.database.read() as session:
        names = [job.name for job in session.exec(due.limit(BATCHES))]
    for name in names:
        with aggregator.transaction() as tx:
            if job := tx.session.exec(due.where(JobRow.name == name, ~col(JobRow.deleted))).first():
                _hide(tx, job)
        _free(aggregator, name)


def folders_of(name: str) -> list[str]:
    return [f"{JOBS}/{name}/{folder}" for folder in ("models", "layouts", "differences")]


def _require_no_starter(session: Session, job: JobRow) -> None:
    """Until it has its first model, a job leans on the base of the one that it began from."""
    starting = select(JobRow.name).where(
        col(JobRow.carried_from)["job"].as_string() == job.name,
        col(JobRow.initial_base).is_not(None),
        col(JobRow.state).not_in(("finished", "cancelled")),
    )
    if other := session.exec(starting).first():
        raise ConflictError(
            f"job {other!r} starts from {job.name!r}, and has no model of its own yet; "
            "wait for it, or delete that one first"
        )


def _hide(tx: Transaction, job: JobRow) -> None:
    promotions.outlive(tx, job)
    job_updates.bequeath(tx.session, job)
    if job.base_state == "stored":  # The other jobs that share it know so by this one's row.
        bases.mark_stored(tx, job.frozen)
    job.frozen = job.base_state = job.base_sender = job.initial_base = job.carried_from = None
    job.deleted = job.collected = tx.chores = True


def _free(aggregator: Aggregator, name: str) -> None:
    blobs = aggregator.blobs
    for _ in range(BATCHES):
        # Only what was listed beforehand goes, as a replica can lose its turn without noticing.
        keys = [f"{folder}/{key}" for folder in folders_of(name) for key in blobs.children(folder)]
        with aggregator.transaction() as tx:
            if not ((job := tx.session.get(JobRow, name)) and job.deleted):
                return
            for key in keys[:BATCH_BLOBS]:
                blobs.delete(key)
            if not (_delete_some_rows(tx, job) or keys[BATCH_BLOBS:]):
                for folder in folders_of(name):
                    blobs.settle(folder)
                if not aggregator.database.is_shared:
                    blobs.delete_below(f"{JOBS}/{name}")
                tx.session.delete(job)
                aggregator.models.unload(name)
                return
    aggregator.chores_due.set()


def _delete_some_rows(tx: Transaction, job: JobRow) -> bool:
    """Whether more may be left. The audit trail stays."""
    session = tx.session
    ids = session.exec(
        select(AssignmentRow.id).where(AssignmentRow.job == job.name).limit(BATCH_ROWS)
    ).all()
    assignments.forget(tx, job, col(AssignmentRow.id).in_(ids))
    return (
        len(ids) == BATCH_ROWS
        or _delete_batch(session, METADATA.tables["events"], job, thinning.is_disposable(session))
        or any(
            _delete_batch(session, table, job)
            for table in METADATA.sorted_tables
            if any(key.target_fullname == "jobs.name" for key in table.foreign_keys)
        )
    )


def _delete_batch(session: Session, table: Table, job: JobRow, *only: ColumnElement[bool]) -> bool:
    some = select_columns(*table.primary_key).where(table.c.job == job.name, *only)
    batch = delete(table).where(tuple_(*table.primary_key).in_(some.limit(BATCH_ROWS)))
    return session.connection().execute(batch).rowcount == BATCH_ROWS
