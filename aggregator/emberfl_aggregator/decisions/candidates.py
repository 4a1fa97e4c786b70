"""What is known of a device, put in the terms that selection and stand-ins use."""

from typing import Protocol

from emberfl_aggregator.decisions.planning import Costs, Position, Risk, plan
from emberfl_aggregator.decisions.selection import Candidate
from emberfl_shared.job_spec import JobSpec


class Record(Protocol):
    """A device's past in one job."""

    last_round: int
    samples: int | None
    loss: float | None


def seconds_to_finish(spec: JobSpec, costs: Costs, step: int) -> float | None:
    if not costs.step_seconds:
        return None
    transfers = 1 if step else 2  # The way down is taken to be as fast as the way up.
    sending = transfers * costs.seconds_to_send(costs.update_bytes)
    return max((costs.steps or spec.steps) - step, 0) * costs.step_seconds + sending


def candidate(
    spec: JobSpec,
    name: str,
    record: Record,
    costs: Costs,
    risk: Risk,
    round_number: int,
    seconds_left: float,
    *,
    busy: bool = False,
) -> Candidate:
    miss, samples_a_step = None, spec.batch_size * spec.accumulate
    if costs.step_seconds and spec.selection_rule != "fedfm":
        miss = plan(spec, costs, risk, Position(0, 0, 0, seconds_left)).miss_probability
    return Candidate(
        name=name,
        rounds_waited=round_number - record.last_round,
        work_seconds=seconds_to_finish(spec, costs, 0),
        finish_chance=None if miss is None else 1 - miss,
        transfer_seconds=costs.seconds_to_send(costs.update_bytes),
        seconds_per_sample=costs.step_seconds and costs.step_seconds / samples_a_step,
        samples=record.samples,
        loss=record.loss,
        charge=costs.charge,
        busy=busy,
    )
