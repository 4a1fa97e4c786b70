"""A run is a job's training rounds and the evaluation after them. A repeating job has many."""

from emberfl_aggregator.decisions import program
from emberfl_aggregator.service import queries
from emberfl_aggregator.service.context import Transaction
from emberfl_aggregator.service.models import gate
from emberfl_aggregator.service.rounds import left_out
from emberfl_aggregator.store.tables import JobRow, RoundRow
from emberfl_shared.views import ENDED


def is_training(job: JobRow, latest: RoundRow) -> bool:
    is_still = job.state in ENDED or job.resting
    return not (is_still or program.has_finished_training(queries.spec_of(job), latest.number))


def set_last_round(job: JobRow, number: int) -> None:
    """Of the present run. A repeating job's later runs keep their length."""
    if job.last_round is None:
        job.spec = job.spec | {"rounds": number}
    else:
        job.last_round = number


def start_next_from(job: JobRow, model: str, number: int) -> None:
    """`model` is among the job's blobs. Its round `number` made it, or 0 if another job did."""
    job.restart_model, job.restart_round = model, number
    job.optimizer = job.typical_norm = None


def give_start(job: JobRow, opening: RoundRow) -> None:
    """The job holds on to that model until the run ends."""
    if job.restart_round is not None:
        opening.base_model, opening.started_from = job.restart_model, job.restart_round
        job.restart_round = None


def end(tx: Transaction, job: JobRow) -> None:
    """Its last round has closed."""
    job.restart_model, job.runs_done = None, job.runs_done + 1
    if promoted := gate.end_run(tx, job):
        start_next_from(job, *promoted)
    if job.next_run_at is None:
        job.left_out = left_out.find(tx.session, job, tx.now)._asdict()
        job.state = "finished"
        tx.tell("job_finished", f"job {job.name} finished", job=job.name)
    else:
        job.resting = tx.chores = True
        tx.tell("run_ended", f"run {job.runs_done} of {job.name} ended", job=job.name)
