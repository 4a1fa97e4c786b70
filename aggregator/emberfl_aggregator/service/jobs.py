"""The operator's actions on jobs."""

import logging

from sqlmodel import Session

from emberfl_aggregator.decisions import first_model, rounds
from emberfl_aggregator.service import queries, round_driver, weights
from emberfl_aggregator.service.context import Aggregator, Change
from emberfl_aggregator.service.refusals import ConflictError
from emberfl_aggregator.store.tables import JobRow
from emberfl_shared.errors import EmberError
from emberfl_shared.job_spec import JobChange, JobSpec
from emberfl_shared.settings_file import suggest, validate
from emberfl_shared.tensors import Tensors
from emberfl_shared.views import ENDED

log = logging.getLogger(__name__)


def submit(aggregator: Aggregator, spec: JobSpec) -> bool:
    """Whether the job is new. Submitting the same job again changes nothing."""
    with aggregator.database.read() as session:
        if _already_submitted(session, spec):
            return False
        _roster(session, spec)  # Refuse before any weights are copied.
    tensors = _initial_tensors(aggregator, spec)
    initial = aggregator.models.save(spec.name, tensors) if tensors else None
    with aggregator.change() as change:
        if _already_submitted(change.session, spec):
            return False
        job = JobRow(
            name=spec.name,
            task=spec.task,
            spec=spec.model_dump(mode="json"),
            submitted_spec=spec.model_dump(mode="json"),
            submitted_at=change.now,
            roster=_roster(change.session, spec),
            initial=initial,
            provided=sorted(tensors),
        )
        change.session.add(job)
        change.session.flush()
        round_driver.open_next(change, job, 0, None)
    log.info("job %s submitted", spec.name)
    return True


def pause(aggregator: Aggregator, name: str) -> None:
    with aggregator.change() as change:
        job = _unended(change, name)
        if job.state == "running":
            job.state = "paused"
            queries.latest_round(change.session, name).watched_at = change.now
            _wake_cohort(change, name)


def resume(aggregator: Aggregator, name: str) -> None:
    with aggregator.change() as change:
        job = _unended(change, name)
        if job.state == "paused":
            job.state = "running"
            row = queries.latest_round(change.session, name)
            round_driver.drive(change, row, rounds.Tick(), forgive=True)
            _wake_cohort(change, name)


def cancel(aggregator: Aggregator, name: str) -> None:
    with aggregator.change() as change:
        if queries.job_named(change.session, name).state != "cancelled":
            _unended(change, name).state = "cancelled"
            row = queries.latest_round(change.session, name)
            round_driver.drop(change, row, "the job was cancelled")


def update(aggregator: Aggregator, name: str, wanted: JobChange) -> None:
    with aggregator.change() as change:
        job = _unended(change, name)
        spec = validate(JobSpec, job.spec | wanted.model_dump(exclude_none=True))
        row = queries.latest_round(change.session, name)
        if row.kind == "evaluate":
            raise ConflictError(f"job {name!r} has finished training")
        if spec.rounds < row.number:
            raise ConflictError(f"job {name!r} is already in round {row.number}")
        if job.roster is not None:
            _require_enough(spec, len(job.roster))
        job.spec = spec.model_dump(mode="json")
        round_driver.relax(change, row)


def _unended(change: Change, name: str) -> JobRow:
    job = queries.job_named(change.session, name)
    if job.state in ENDED:
        raise ConflictError(f"job {name!r} has ended: it is {job.state}")
    return job


def _wake_cohort(change: Change, name: str) -> None:
    row = queries.latest_round(change.session, name)
    change.wake.update(a.device for a in queries.assignments_in(change.session, row))


def _already_submitted(session: Session, spec: JobSpec) -> bool:
    job = session.get(JobRow, spec.name)
    if job is None:
        return False
    if job.state in ("cancelled", "failed") or JobSpec(**job.submitted_spec) != spec:
        raise ConflictError(f"a {job.state} job is already named {spec.name!r}; choose a new name")
    return True


def _roster(session: Session, spec: JobSpec) -> list[str] | None:
    devices = list(queries.devices_offering(session, spec.task))
    if not devices:
        offered = queries.tasks_offered(session)
        instead = f"the fleet offers {', '.join(offered)}" if offered else "join a device first"
        raise EmberError(
            f"no device offers the task {spec.task!r}{suggest(spec.task, offered)}; {instead}"
        )
    if not spec.reproducible:
        return None
    _require_enough(spec, len(devices))
    return devices


def _require_enough(spec: JobSpec, roster_size: int) -> None:
    if roster_size < spec.devices_per_round:
        raise EmberError(
            f"a reproducible job draws from the devices enrolled when it is submitted: "
            f"{roster_size} offer {spec.task!r}, but devices_per_round is {spec.devices_per_round}"
        )


def _initial_tensors(aggregator: Aggregator, spec: JobSpec) -> Tensors:
    tensors = weights.named(aggregator, spec.initial_weights) if spec.initial_weights else {}
    return first_model.without(tensors, spec.reinitialize)
