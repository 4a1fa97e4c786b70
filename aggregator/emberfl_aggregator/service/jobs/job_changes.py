"""`job update`: new settings for a job that runs, rests or has finished."""

from collections.abc import Mapping

from emberfl_aggregator.decisions import schedule
from emberfl_aggregator.decisions.orchestration import driver
from emberfl_aggregator.service import queries
from emberfl_aggregator.service.context import Transaction
from emberfl_aggregator.service.refusals import ConflictError, UnchangedError
from emberfl_aggregator.service.rounds import next_runs, runs
from emberfl_aggregator.service.rounds.stored_job import StoredJob
from emberfl_aggregator.store.tables import JobRow, RoundRow
from emberfl_shared.errors import EmberError
from emberfl_shared.job_spec import JobSpec
from emberfl_shared.settings_file import validate


def apply(tx: Transaction, job: JobRow, changes: Mapping[str, object]) -> None:
    before, spec = validate(JobSpec, job.spec), validate(JobSpec, {**job.spec, **changes})
    row, last = queries.latest_round(tx.session, job.name), queries.last_round_of(job)
    if not spec.every:
        _check_rounds(job, row, before, spec)
    if spec == before:
        raise UnchangedError(f"nothing was changed: job {job.name} has those settings already")
    _check_fleet(tx, job, before, spec)
    if spec.every:
        is_resized = spec.rounds != before.rounds and runs.is_training(job, row)
        job.last_round = max(job.rounds_before + spec.rounds, row.number) if is_resized else last
    job.spec = spec.model_dump(mode="json")
    if spec.every != before.every:
        next_runs.plan(job, tx.now)
    if job.state == "finished":
        job.state, job.left_out, job.resting = "running", None, True
        job.runs_done = max(job.runs_done, 1)  # Releases before 0.3.0 did not count.
        job.optimizer = None  # Its blob went when the job finished.
        if not spec.every:
            job.runs_done -= 1  # It is still the same run.
            next_runs.go_on(tx, job, last)
    elif not job.resting:
        driver.refit_quorum(StoredJob(tx, job, row), may_rise=False)


def _check_rounds(job: JobRow, row: RoundRow, before: JobSpec, spec: JobSpec) -> None:
    """Of a job that does not repeat."""
    name = job.name
    if runs.is_training(job, row):
        if spec.rounds < row.number:
            raise ConflictError(f"job {name!r} is already in round {row.number}")
    elif job.state != "finished":
        raise ConflictError(
            f"job {name!r} has finished training; give it more rounds after its final evaluation"
        )
    elif spec.privacy.epsilon:
        raise ConflictError(
            f"job {name!r} has spent its privacy budget, which more rounds do not raise; submit "
            f'a new job with initial_weights = "job:{name}"'
        )
    elif spec.rounds <= before.rounds:
        raise ConflictError(
            f"job {name!r} has finished; to go on, raise its rounds above {before.rounds}"
        )


def _check_fleet(tx: Transaction, job: JobRow, before: JobSpec, spec: JobSpec) -> None:
    fleet_size = len(queries.fleet_of(tx.session, job))
    # Only a submitted job may count on devices that have yet to join.
    if spec.quorum != before.quorum and (spec.quorum or 0) > fleet_size:
        raise EmberError(
            f"quorum ({spec.quorum}) is above the number of devices that the job can use "
            f"({fleet_size}), so no round would close"
        )
    schedule.check(spec, fleet_size)
