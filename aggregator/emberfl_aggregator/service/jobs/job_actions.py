"""The operator's actions on jobs."""

from sqlmodel import Session, col, select
from sqlmodel import update as update_rows

from emberfl_aggregator.decisions import lanes, program, rounds, run_times, schedule
from emberfl_aggregator.decisions.kinds import KINDS
from emberfl_aggregator.decisions.orchestration import driver
from emberfl_aggregator.service import labels, queries
from emberfl_aggregator.service.actions import Actor, act, on_job
from emberfl_aggregator.service.context import Aggregator, Transaction
from emberfl_aggregator.service.jobs import initial_weights, job_changes
from emberfl_aggregator.service.models import model_files
from emberfl_aggregator.service.refusals import ConflictError, UnchangedError
from emberfl_aggregator.service.rounds import (
    assignments,
    masked_rounds,
    next_runs,
    round_clock,
    round_driver,
    runs,
    site_rounds,
    task_versions,
    unable,
)
from emberfl_aggregator.service.rounds.stored_job import StoredJob
from emberfl_aggregator.store.tables import AssignmentRow, JobRow, ParticipantRow, RoundRow
from emberfl_shared.durations import spoken
from emberfl_shared.errors import EmberError
from emberfl_shared.job_spec import JobChange, JobSpec
from emberfl_shared.settings_file import suggest, validate
from emberfl_shared.views import ENDED, JobState


def submit(aggregator: Aggregator, actor: str, spec: JobSpec) -> bool:
    """Whether the job is new. Submitting the same job again changes nothing."""
    run_times.check(spec.every)
    with aggregator.database.read() as session:
        if _already_submitted(session, spec):
            return False
        meant = validate(
            JobSpec, spec.model_dump() | {"target": labels.meant(session, spec.target)}
        )
        _roster(session, meant)  # Refuse before any weights are copied.
    start = initial_weights.job_fields(aggregator, spec)
    if has_statistics := bool(start.get("statistics")):
        meant = meant.model_copy(update={"statistics": True})  # Older agents would not read them.
    elif spec.statistics and spec.privacy.epsilon is not None:
        raise EmberError(
            "initial_weights brings no statistics, and under epsilon none can be gathered, as "
            "they are not noised; put the figures that the task needs under [params]"
        )
    with aggregator.transaction() as tx:
        if _already_submitted(tx.session, spec):
            return False
        if source := start.get("carried_from"):  # It may have been deleted meanwhile.
            queries.job_named(tx.session, source["job"])
        job = JobRow(
            name=spec.name,
            task=spec.task,
            task_version=spec.task_version,
            spec=meant.model_dump(mode="json"),
            submitted_spec=spec.model_dump(mode="json"),
            submitted_at=tx.now,
            roster=_roster(tx.session, meant),
            **start,
        )
        if spec.every:
            job.last_round = spec.rounds
            next_runs.plan(job, tx.now)
        tx.session.add(job)
        tx.session.flush()
        tx.tell("job_submitted", f"job {job.name} was submitted", actor=actor, job=job.name)
        first = program.first_round(meant, has_statistics=has_statistics)
        driver.open_round(StoredJob(tx, job, None), first)
    return True


def pause(aggregator: Aggregator, actor: Actor, name: str) -> None:
    with act(aggregator, actor, on_job(name), "job_paused", f"job {name} was paused") as tx:
        _unended(tx, name, unless="paused").state = "paused"
        queries.latest_round(tx.session, name).watched_at = tx.now
        _tell_cohort(tx, name, "held")


def resume(aggregator: Aggregator, actor: Actor, name: str) -> None:
    with act(aggregator, actor, on_job(name), "job_resumed", f"job {name} was resumed") as tx:
        job = queries.job_named(tx.session, name)
        if job.state == "failed":
            site_rounds.require_own(job)
            _revive(tx, job)
        else:
            _unended(tx, name, unless="running").state = "running"
            row = queries.latest_round(tx.session, name)
            if row.state == "open":
                round_clock.forgive_outage(tx, row, however_short=True)
            round_driver.drive(tx, row, rounds.Tick())
            _tell_cohort(tx, name, "released")


def cancel(aggregator: Aggregator, actor: Actor, name: str) -> None:
    story = f"job {name} was cancelled"
    with act(aggregator, actor, on_job(name), "job_cancelled", story) as tx:
        job = _unended(tx, name, unless="cancelled")
        job.state, job.collected, tx.chores = "cancelled", False, True
        round_driver.stop(tx, job, "the job was cancelled")
        job.resting = False


STEERING = {"pause": pause, "resume": resume, "cancel": cancel}


def update(aggregator: Aggregator, actor: Actor, name: str, wanted: JobChange) -> None:
    """A finished job goes on if it is given more rounds, or `every`."""
    run_times.check(wanted.every)
    changes = wanted.model_dump(exclude_none=True)
    listed = ", ".join(f"{key} = {value}" for key, value in changes.items())
    story = f"job {name} was changed: {listed}"
    with act(aggregator, actor, on_job(name), "job_updated", story, listed) as tx:
        job = queries.job_named(tx.session, name)
        site_rounds.require_own(job)
        if job.state != "finished" or job.spec.get("only"):
            _unended(tx, name)
        job_changes.apply(tx, job, changes)


def roll_back(aggregator: Aggregator, actor: Actor, name: str, number: int) -> None:
    """The open round ends with that round's model as its own, and the job gets one round more.

    Between the runs of a repeating job, the next run starts from that model.
    """
    subject, story = (
        on_job(name, minds_rounds=True),
        f"job {name} was rolled back to round {number}",
    )
    with act(aggregator, actor, subject, "job_rolled_back", story, number) as tx:
        job = queries.job_named(tx.session, name)
        site_rounds.require_own(job)
        row = queries.latest_round(tx.session, name)
        job.peering = None  # Peers are no longer offered the model that it drops.
        if job.resting:
            runs.start_next_from(job, model_files.kept_model(tx.session, job, number)[1], number)
            job.gate = None  # That holds whatever is promoted.
            return
        if job.next_run_at and job.state not in ENDED and not runs.is_training(job, row):
            raise ConflictError(f"job {name!r} is scoring its run; roll it back once it rests")
        if not runs.is_training(job, row):
            raise ConflictError(
                f"job {name!r} trains no more; export or promote round {number}, or start a new "
                "job from that export"
            )
        closed = select(RoundRow.rolled_back_to).where(
            RoundRow.job == name, RoundRow.state == "closed"
        )
        if tx.session.exec(closed.order_by(col(RoundRow.number).desc()).limit(1)).first() == number:
            raise UnchangedError(f"{story} already, and no round has closed since")
        model = model_files.kept_model(tx.session, job, number)[1]
        why = f"the operator rolled the job back to round {number}"
        round_driver.drop(tx, row, why)
        _discount(tx, job, number, why)
        row.model, row.updates = model, 0
        driver.close(StoredJob(tx, job, row))
        kept = queries.round_numbered(tx.session, name, number)
        row.rolled_back_to, row.metrics = number, kept.metrics
        row.scored_samples, row.scored_devices = kept.scored_samples, kept.scored_devices
        runs.set_last_round(job, queries.last_round_of(job) + 1)
        validate(JobSpec, job.spec)
        job.optimizer = job.typical_norm = None
        driver.open_round(StoredJob(tx, job, row), row.number + 1)


def close_round(aggregator: Aggregator, actor: Actor, name: str, number: int) -> None:
    subject = on_job(name, number, minds_rounds=True)
    story = f"round {number} of {name} was closed early"
    with act(aggregator, actor, subject, "round_forced", story, number) as tx:
        job, row = _unended(tx, name), _open_round(tx, name, number)
        if job.state == "paused":
            raise ConflictError(f"job {name!r} is paused; resume it first")
        needed = KINDS[row.kind].least_results(queries.spec_of(job))
        if (got := len(queries.counted_in(tx.session, name, number))) < needed:
            raise ConflictError(f"round {number} has {got} updates, and a model takes {needed}")
        round_driver.drive(tx, row, rounds.Forced())


def extend_round(
    aggregator: Aggregator, actor: Actor, name: str, number: int, seconds: float
) -> None:
    subject = on_job(name, number, minds_rounds=True)
    story = f"round {number} of {name} was extended by {spoken(seconds)}"
    with act(aggregator, actor, subject, "round_extended", story, (number, seconds)) as tx:
        round_driver.drive(tx, _open_round(tx, name, number), rounds.Extended(seconds))


def _revive(tx: Transaction, job: JobRow) -> None:
    job.state, job.reason, job.collected = "running", None, False
    own = update_rows(ParticipantRow).where(col(ParticipantRow.job) == job.name)
    tx.session.exec(own.values(rests_until=0, failures_in_a_row=0))
    round_driver.reopen(tx, queries.latest_round(tx.session, job.name))


def _discount(tx: Transaction, job: JobRow, kept: int, why: str) -> None:
    """The updates of the rounds after `kept` are no longer in the model."""
    later = select(AssignmentRow).where(
        AssignmentRow.job == job.name, col(AssignmentRow.counted_in) > kept
    )
    for assignment in tx.session.exec(later.where(col(AssignmentRow.remark).is_(None))).all():
        assignment.remark = why
        if not assignment.of_namesake:
            queries.participant_in(tx.session, job.name, assignment.device).counted -= 1


def _open_round(tx: Transaction, name: str, number: int) -> RoundRow:
    row = queries.round_numbered(tx.session, name, number)
    if row.state != "open":
        raise ConflictError(f"round {number} of {name!r} is no longer open")
    return row


def _unended(tx: Transaction, name: str, unless: JobState | None = None) -> JobRow:
    job = queries.job_named(tx.session, name)
    if job.state == unless:
        raise UnchangedError(f"job {name} is {unless} already")
    if job.state in ENDED:
        raise ConflictError(f"job {name!r} has ended: it is {job.state}")
    return job


def _tell_cohort(tx: Transaction, name: str, moment: lanes.Moment) -> None:
    for assignment in queries.undecided_in(tx.session, name):
        assignments.mark(assignment, moment, tx.now, assignment.step)
        tx.wake.add(assignment.device)


def _already_submitted(session: Session, spec: JobSpec) -> bool:
    job = session.get(JobRow, spec.name)
    if job is None:
        return False
    if job.deleted:
        raise ConflictError(f"the earlier job {spec.name!r} is still being deleted; try again soon")
    if job.upstream:
        raise ConflictError(f"a job of the upstream is already named {spec.name!r}")
    if job.state in ("cancelled", "failed") or JobSpec(**job.submitted_spec) != spec:
        raise ConflictError(f"a {job.state} job is already named {spec.name!r}; choose a new name")
    return True


def _roster(session: Session, spec: JobSpec) -> list[str] | None:
    devices = sorted(
        session.exec(queries.targeted(spec.task, spec.target).where(queries.IS_USABLE))
    )
    if not devices:
        offered = queries.tasks_offered(session)
        if spec.task in offered:
            raise EmberError(
                f"target: no device that offers {spec.task!r} has the labels "
                f"{', '.join(spec.target)}; give them with `emberfl device label`"
            )
        instead = f"the fleet offers {', '.join(offered)}" if offered else "join a device first"
        raise EmberError(
            f"no device offers the task {spec.task!r}{suggest(spec.task, offered)}; {instead}"
        )
    devices = unable.leave_out(session, spec, devices)
    devices = task_versions.with_named_version(session, spec, devices)
    task_versions.require_validation(session, spec, set(devices))
    schedule.check(spec, len(devices))
    masked_rounds.require_key_holder(session, spec)
    return devices if spec.reproducible else None
