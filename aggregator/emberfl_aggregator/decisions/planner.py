"""How often a device should checkpoint, from what has been measured of it."""

import math
from dataclasses import dataclass

from emberfl_aggregator.decisions import paper_rule
from emberfl_shared.durations import spoken
from emberfl_shared.job_spec import JobSpec
from emberfl_shared.protocol import Plan

# A new device is taken to have had one fault in this much work, the rate of Kim & Lee's Table 2.
PRIOR_SECONDS = 12 * 3600.0


@dataclass(frozen=True)
class Measured:
    step_seconds: float | None  # T
    checkpoint_bytes: float  # r S
    bandwidth: float | None  # B
    faults: int
    working_seconds: float


def plan(spec: JobSpec, measured: Measured) -> Plan:
    if spec.checkpoint == "never":
        return Plan(interval=None, reason="the job asks for no checkpoints")
    if isinstance(spec.checkpoint, int):
        return Plan(interval=spec.checkpoint, reason="the job fixes the interval")
    if not measured.step_seconds or not measured.bandwidth:
        return Plan(interval=1, reason="its speed is not measured yet, so it saves early")

    fault_rate = (measured.faults + 1) / (measured.working_seconds + PRIOR_SECONDS)
    p = -math.expm1(-fault_rate * measured.step_seconds)
    upload_seconds = measured.checkpoint_bytes / measured.bandwidth
    budget = spec.margin * spec.deadline
    interval, feasible = paper_rule.optimal_interval(
        spec.steps, p, measured.step_seconds, upload_seconds, budget
    )
    verdict = (
        f"the longest interval whose mean round fits in {spoken(budget)}"
        if feasible
        else f"no interval fits the mean round in {spoken(budget)}, so this is the fastest one; "
        "lengthen the deadline or lower the steps"
    )
    facts = (
        f"{spoken(measured.step_seconds)} a step, {spoken(upload_seconds)} a checkpoint, "
        f"a fault every {spoken(1 / fault_rate)}"
    )
    return Plan(interval=interval, reason=f"{verdict} ({facts})")
