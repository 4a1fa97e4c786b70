"""A device says how it is, and learns what to do."""

from sqlmodel import Session, col, delete, select, update

from emberfl_aggregator.decisions import rounds
from emberfl_aggregator.service import (
    assignments,
    clones,
    planning,
    promotions,
    queries,
    round_driver,
    watching,
)
from emberfl_aggregator.service.context import Aggregator, Change
from emberfl_aggregator.service.refusals import ConflictError
from emberfl_aggregator.store.tables import (
    AssignmentRow,
    DeviceRow,
    JobRow,
    OfferRow,
    ParticipantRow,
)
from emberfl_shared.protocol import (
    ERROR_MEANINGS,
    PAUSE_MEANINGS,
    Assignment,
    CheckIn,
    Orders,
    Plan,
    RemoteCheckpoint,
)

MAX_BASES = 8


def check_in(aggregator: Aggregator, name: str, message: CheckIn) -> Orders | None:
    """Orders if they are news to the device; otherwise the caller may hold the reply."""
    with aggregator.change() as change:
        device = change.session.get_one(DeviceRow, name)
        verdict = clones.judge(change, device, message.run)
        if verdict == "doubtful":
            return _orders(aggregator, change.session, name)
        if verdict != "barred":
            may_hold = _hear(change, device, message)
            return None if may_hold else _orders(aggregator, change.session, name)
    raise ConflictError(clones.REFUSAL)  # Out here, so that the clash is on record.


def _hear(change: Change, device: DeviceRow, message: CheckIn) -> bool:
    """Whether the device knows all that its orders would say, and is willing to wait."""
    name, restarted = device.name, device.run != message.run
    resumed = device.pause is not None and message.pause is None
    appeared = restarted or resumed or device.expected_by < change.now
    planning.record_telemetry(change, device, message.telemetry, restarted=restarted)
    in_hand = queries.open_assignments(change.session, name)
    for assignment in in_hand if restarted and device.run else ():
        _record_cut(change, assignment, device)
    if message.pause and message.pause != device.pause:
        change.tell("paused", f"{name} paused: {PAUSE_MEANINGS[message.pause]}", device=name)
    device.run, device.last_seen, device.pause = message.run, change.now, message.pause
    if restarted:
        _start_afresh(change, name, message)
    if message.shelf:
        device.shelf = message.shelf.model_dump(exclude={"awaited"})

    device.working_on = message.progress.assignment if message.progress else device.working_on
    device.expected_by = change.now + change.pace.silence_allowed(working=False)
    for assignment in in_hand:
        if appeared:
            assignment.moved_at = change.now
        if resumed:
            assignment.problem = None
        _hear_about(change, assignment, device, message, restarted=restarted)
    if appeared:
        round_driver.sweep(change)

    current = _current(change.session, name)
    if current and not message.pause:
        device.expected_by = change.now + change.pace.silence_allowed(working=True)
    believed = message.progress.assignment if message.progress else None
    awaited = message.shelf.awaited if message.shelf else []
    return (
        message.wait_seconds > 0
        and believed == (current.id if current else None)
        and promotions.lacked_by(change.session, device) == awaited
    )


def orders_for(aggregator: Aggregator, device: str) -> Orders:
    with aggregator.database.read() as session:
        return _orders(aggregator, session, device)


def set_offers(change: Change, device: str, tasks: list[str]) -> None:
    change.session.exec(delete(OfferRow).where(col(OfferRow.device) == device))
    change.session.add_all(OfferRow(task=task, device=device) for task in set(tasks))


def _start_afresh(change: Change, device: str, message: CheckIn) -> None:
    set_offers(change, device, message.tasks)
    # Its owner may have mended what made it fail.
    own_rows = col(ParticipantRow.device) == device
    change.session.exec(update(ParticipantRow).where(own_rows).values(rests_until=0))


def _record_cut(change: Change, assignment: AssignmentRow, device: DeviceRow) -> None:
    """Call it before `last_seen` moves."""
    assignments.mark(assignment, "cut", watching.last_heard(assignment, device), assignment.step)
    assignments.mark(assignment, "back", change.now, assignment.step)
    assignments.tell(change, assignment, "cut", f"back after a cut at about step {assignment.step}")


def _hear_about(
    change: Change,
    assignment: AssignmentRow,
    device: DeviceRow,
    message: CheckIn,
    *,
    restarted: bool,
) -> None:
    if assignment.state not in rounds.UNDECIDED:
        return  # Hearing about another assignment has closed a round, and ended this one.
    if restarted:
        assignment.step = assignment.saved_step
    if message.progress and message.progress.assignment == assignment.id:
        planning.record_progress(change, assignment, message.progress)
        if message.error:
            device.error = assignment.problem = ERROR_MEANINGS[message.error]
    if message.pause:
        # No fault: it keeps its place as one that is switched off does, and others may stand in.
        assignment.problem = f"paused: {PAUSE_MEANINGS[message.pause]}"
        if assignment.state == "working":
            assignments.mark(assignment, "silent", change.now, assignment.step)
            round_driver.report(change, assignment, rounds.Tick([device.name]))
    elif assignment.state == "silent" and watching.stuck(change, assignment):
        assignment.problem = assignment.problem or "it checks in, but makes no progress"
    elif restarted or assignment.state == "silent":
        if not restarted:
            assignments.mark(assignment, "heard", change.now, assignment.step)
        round_driver.report(change, assignment, rounds.Returned(device.name))
    planning.replan(change, assignment, device)


def _current(session: Session, device: str) -> AssignmentRow | None:
    """Of the open assignments in running jobs: the one in hand, or else the oldest."""
    in_hand = session.get_one(DeviceRow, device).working_on or ""
    return session.exec(
        select(AssignmentRow)
        .join(JobRow)
        .where(AssignmentRow.device == device, queries.IS_UNDECIDED, JobRow.state == "running")
        .order_by(col(AssignmentRow.id) != in_hand, col(AssignmentRow.assigned_at))
    ).first()


def _has_running_job(session: Session, device: str) -> bool:
    offered = select(OfferRow.task).where(OfferRow.device == device)
    query = select(JobRow.name).where(JobRow.state == "running", col(JobRow.task).in_(offered))
    return session.exec(query).first() is not None


def _orders(aggregator: Aggregator, session: Session, device: str) -> Orders:
    current = _current(session, device)
    return Orders(
        assignment=_describe(session, current, aggregator.clock()) if current else None,
        keep=[assignment.id for assignment in queries.open_assignments(session, device)],
        addresses=aggregator.addresses,
        job_running=current is not None or _has_running_job(session, device),
        heartbeat_seconds=aggregator.pace.heartbeat,
        idle_seconds=aggregator.pace.idle,
        promotions=promotions.lacked_by(session, session.get_one(DeviceRow, device)),
    )


def _describe(session: Session, assignment: AssignmentRow, now: float) -> Assignment:
    job = session.get_one(JobRow, assignment.job)
    spec, row = queries.spec_of(job), queries.round_of(session, assignment)
    kept = queries.kept_models(session, job).values()
    checkpoint = None
    if assignment.checkpoint:
        checkpoint = RemoteCheckpoint(step=assignment.checkpoint_step, sha256=assignment.checkpoint)
    return Assignment(
        id=assignment.id,
        kind=row.kind,
        job=job.name,
        round=row.number,
        attempt=assignment.attempt,
        recipe=spec.recipe(),
        plan=Plan.model_validate(assignment.plan),
        seconds_left=max(0.0, row.deadline_at - now),
        task_version=job.task_version,
        layout_sha256=job.layout_sha256,
        model=row.base_model,
        frozen=job.frozen,
        bases=[model for model in kept if model != row.base_model][:MAX_BASES],
        provided=job.provided,
        evaluation_samples=None if row.kind == "evaluate" else spec.evaluation_samples,
        checkpoint=checkpoint,
    )
