"""Records what devices measure, and asks the planner with it."""

from emberfl_aggregator.decisions.planning import Costs, History, Position, learn, plan
from emberfl_aggregator.service import queries
from emberfl_aggregator.service.context import Change
from emberfl_aggregator.store.tables import AssignmentRow, DeviceRow, JobRow
from emberfl_shared.protocol import Plan, Progress, Telemetry

UNMEASURED_RATIO = 0.6  # r of the lossless codec on a typical model


def record_telemetry(device: DeviceRow, telemetry: Telemetry) -> None:
    device.battery_percent, device.on_mains = telemetry.battery_percent, telemetry.on_mains
    device.bandwidth = telemetry.bandwidth or device.bandwidth
    device.power_cuts, device.crashes = telemetry.power_cuts, telemetry.crashes
    device.working_seconds = telemetry.working_seconds


def record_progress(change: Change, assignment: AssignmentRow, progress: Progress) -> None:
    assignment.step, assignment.saved_step = progress.step, progress.saved_step
    participant = queries.participant_in(change.session, assignment.job, assignment.device)
    participant.step_seconds = progress.step_seconds or participant.step_seconds
    participant.checkpoint_bytes = progress.checkpoint_bytes or participant.checkpoint_bytes


def replan(change: Change, assignment: AssignmentRow, device: DeviceRow) -> Plan:
    job = change.session.get_one(JobRow, assignment.job)
    participant = queries.participant_in(change.session, job.name, device.name)
    spec = queries.spec_of(job)
    size = participant.checkpoint_bytes or UNMEASURED_RATIO * job.changing_bytes
    costs = Costs(participant.step_seconds, 0.0, size, size, device.bandwidth)
    position = Position(assignment.step, assignment.saved_step, 0, spec.deadline)
    made = plan(spec, costs, learn(History(), History()), position)
    assignment.plan = made.model_dump()
    return made
