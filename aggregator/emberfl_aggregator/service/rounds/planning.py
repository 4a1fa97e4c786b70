"""Records what devices measure, and asks the planner with it."""

from collections.abc import Sequence

from emberfl_aggregator.decisions import candidates, lanes
from emberfl_aggregator.decisions.orchestration.plans import plan_for
from emberfl_aggregator.decisions.planning import Costs, write_seconds
from emberfl_aggregator.service import queries
from emberfl_aggregator.service.context import Transaction
from emberfl_aggregator.service.rounds import assignments, conditions, fault_history, liveness
from emberfl_aggregator.store.tables import AssignmentRow, DeviceRow, JobRow, ParticipantRow
from emberfl_shared.updates.catalog import update_ratio
from emberfl_shared.wire.protocol import Plan, Progress, Telemetry

MOST_STEPS = 10**9  # that are believed of a device
_RETURNS = {
    "cut": ("cut", "a power cut"),
    "crash": ("crashed", "a crash"),
    "silent": ("restarted", "a restart"),
}


def record_telemetry(
    tx: Transaction,
    device: DeviceRow,
    telemetry: Telemetry,
    in_hand: Sequence[AssignmentRow] | None = None,
    *,
    restarted: bool = False,
) -> None:
    """Call it before `run` and `last_seen` move."""
    _record_faults(tx, device, telemetry, in_hand, restarted=restarted)
    fault_history.hear(tx, device, telemetry, restarted=restarted)
    conditions.hear_processor(device, telemetry.processor)
    device.battery_percent, device.on_mains = telemetry.battery_percent, telemetry.on_mains
    device.bandwidth = telemetry.bandwidth or device.bandwidth
    device.joules_per_byte = telemetry.joules_per_byte or device.joules_per_byte
    device.celsius, device.under_voltage = telemetry.celsius, telemetry.under_voltage
    device.working_seconds = telemetry.working_seconds
    device.spool_in_memory = telemetry.spool_in_memory


def record_progress(tx: Transaction, assignment: AssignmentRow, progress: Progress) -> None:
    if progress.start is None and assignment.start is not None:
        return  # Back from a cut, it has not yet looked into its spool.
    participant = queries.participant_in(tx.session, assignment.job, assignment.device)
    steps = record_steps(tx, assignment, participant, progress.steps)
    if progress.start != assignment.start:
        # Word of a start can take a while, and a short round is over before it is sent.
        since = max(progress.step - progress.started_from, 0) * (progress.step_seconds or 0)
        at = max(tx.now - since, assignment.assigned_at)
        _record_start(tx, assignment, progress.start, min(progress.started_from, steps), at)
    elif progress.saved_step > assignment.saved_step:
        assignments.mark(assignment, "checkpoint", tx.now, progress.saved_step)
    if progress.step != assignment.step or progress.on_course:
        assignment.moved_at = tx.now
        device = tx.session.get_one(DeviceRow, assignment.holder)
        if assignment.problem and not device.pause:  # A pause begins with one last save.
            device.error = None if device.error == assignment.problem else device.error
            assignment.problem = None
    if progress.step >= steps > assignment.step:
        assignments.mark(assignment, "trained", tx.now, steps)
    assignment.step, assignment.saved_step = min(progress.step, steps), progress.saved_step
    participant.step_seconds = progress.step_seconds or participant.step_seconds
    participant.save_seconds = progress.save_seconds or participant.save_seconds
    participant.joules_per_step = progress.joules_per_step or participant.joules_per_step
    participant.checkpoint_bytes = progress.checkpoint_bytes or participant.checkpoint_bytes


def record_steps(
    tx: Transaction, assignment: AssignmentRow, participant: ParticipantRow, told: int | None
) -> int:
    """Returns the assignment's steps in all. In epochs that is 0 until its device has said."""
    if fixed := tx.session.get_one(JobRow, assignment.job).spec.get("steps"):
        return int(fixed)
    if told:
        assignment.steps = participant.steps = min(told, MOST_STEPS)
    return assignment.steps or 0


def update_bytes(job: JobRow) -> float:
    return update_ratio(queries.spec_of(job)) * job.changing_bytes


def costs_of(job: JobRow, device: DeviceRow, participant: ParticipantRow) -> Costs:
    estimate = update_bytes(job)
    size = participant.checkpoint_bytes or estimate
    return Costs(
        step_seconds=participant.step_seconds,
        save_seconds=participant.save_seconds or 0.0,
        write_seconds=write_seconds(size),
        checkpoint_bytes=size,
        update_bytes=min(size, estimate),  # A checkpoint holds the optimizer too.
        bandwidth=device.bandwidth,
        battery_percent=device.battery_percent,
        on_mains=device.on_mains,
        joules_per_step=participant.joules_per_step,
        joules_per_byte=device.joules_per_byte,
        steps=participant.steps,
    )


def record_speed(tx: Transaction, assignment: AssignmentRow, device: DeviceRow) -> Costs:
    job = tx.session.get_one(JobRow, assignment.job)
    participant = queries.participant_in(tx.session, job.name, assignment.device)
    spec, costs = queries.spec_of(job), costs_of(job, device, participant)
    participant.work_seconds = candidates.seconds_to_finish(spec, costs, 0)
    assignment.work_left = candidates.seconds_to_finish(spec, costs, assignment.step)
    return costs


def replan(tx: Transaction, assignment: AssignmentRow, device: DeviceRow) -> Plan:
    row = queries.round_of(tx.session, assignment)
    spec = queries.spec_of(tx.session.get_one(JobRow, row.job))
    costs = record_speed(tx, assignment, device)
    steps = (assignment.step, assignment.saved_step, assignment.checkpoint_step)
    made = plan_for(spec, row, costs, fault_history.risk_of(tx, device), steps, tx.now)
    if device.site is not None:
        made = Plan(interval=None, reason="it is a site, which keeps its devices' checkpoints")
    assignment.plan = made.model_dump()
    return made


def _record_faults(
    tx: Transaction,
    device: DeviceRow,
    told: Telemetry,
    in_hand: Sequence[AssignmentRow] | None,
    *,
    restarted: bool,
) -> None:
    """Only its counters tell a power cut from a crash, and both from a clean restart."""
    cut, crash = told.power_cuts > device.power_cuts, told.crashes > device.crashes
    # Within a run a lower count is an overtaken message. A new run may have lost its counters.
    device.power_cuts = told.power_cuts if restarted or cut else device.power_cuts
    device.crashes = told.crashes if restarted or crash else device.crashes
    if not device.run or not (restarted or crash):
        return
    if not (cut or crash):
        device.error = None  # Its owner may have mended the cause; if not, the next try shows it.
    if in_hand is None:
        in_hand = queries.open_assignments(tx.session, [device.name])[device.name]
    if not restarted:  # Only its trainer has crashed.
        in_hand = [a for a in in_hand if a.id == device.working_on] or in_hand
    moment: lanes.Moment = "cut" if cut else "crash" if crash else "silent"
    kind, what = _RETURNS[moment]
    for assignment in in_hand:
        step = assignment.step
        assignments.mark(assignment, moment, liveness.last_heard(assignment, device), step)
        assignments.mark(assignment, "back", tx.now, step)
        assignments.tell(tx, assignment, kind, f"back after {what} at about step {step}")


def _record_start(
    tx: Transaction, assignment: AssignmentRow, start: str | None, step: int, at: float
) -> None:
    if assignment.start is None and not step:
        assignments.mark(assignment, "start", at, 0)
    else:
        reached = max([assignment.step, *(at_step for _, _, at_step in assignment.marks[-2:])])
        if lanes.follows_a_fault(assignment.marks):
            assignment.rescued_steps = max(assignment.rescued_steps, step)
        assignment.redone_steps += max(reached - step, 0)
        assignments.mark(assignment, "resume", at, step)
        assignments.tell(tx, assignment, "resumed", f"resumed at step {step}")
    assignment.start = start
