"""Asks the planner about one assignment, with the time that its round leaves it."""

from emberfl_aggregator.decisions import candidates, waiting
from emberfl_aggregator.decisions.orchestration.records import RoundRecord
from emberfl_aggregator.decisions.planning import Costs, Position, Risk, plan
from emberfl_shared.job_spec import JobSpec
from emberfl_shared.wire.protocol import Plan


def plan_for(
    spec: JobSpec,
    made_for: RoundRecord,
    costs: Costs,
    risk: Risk,
    steps: tuple[int, int, int],
    now: float,
) -> Plan:
    """`steps` has the one reached, the one saved and the one uploaded."""
    deadline, deadline_at = made_for.deadline, made_for.deadline_at
    if waiting.waits_for_slow(spec, made_for.number, made_for.due_from):
        work = candidates.seconds_to_finish(spec, costs, 0)
        deadline_at += waiting.own_deadline(deadline, work) - deadline
    seconds_left = max(deadline_at - now, 0) if made_for.state == "open" else 0
    position = Position(*steps, seconds_left, first_round=made_for.number == 1)
    return plan(spec.with_deadline(deadline), costs, risk, position)
