"""A plan for one assignment, by the rule that its job names, with the reason for it."""

import math

from emberfl_aggregator.decisions.planning import paper_rule, pricing, program
from emberfl_aggregator.decisions.planning.delays import CELLS, Model
from emberfl_aggregator.decisions.planning.inputs import Costs, Position, Risk
from emberfl_shared.durations import spoken
from emberfl_shared.job_spec import JobSpec
from emberfl_shared.wire.protocol import Plan

MAX_SAVES = 64
KNOWN_AFTER = 20  # assignments' worth of work: one miss among them is five points
_ROUNDING = 1e-9  # Finishing exactly at the deadline counts.
_NOTICEABLE = 0.85  # An interval under this share of the steady one is the deadline's doing.


def plan(
    spec: JobSpec, costs: Costs, risk: Risk, position: Position, *, precise: bool = False
) -> Plan:
    """The miss probability is None only until a step has been timed.

    `precise` does without the rounding that lets similar devices share a table.
    """
    if costs.steps:
        spec = spec.model_copy(update={"steps": costs.steps})
    step = costs.step_seconds
    interval: int | None
    if spec.checkpoint == "never":
        interval, reason = None, "the job asks for no checkpoints"
    elif isinstance(spec.checkpoint, int):
        interval, reason = spec.checkpoint, "the job fixes the interval"
    elif not step:
        doubling = [2**i for i in range(spec.steps.bit_length() + 1)]
        reason = "its speed is not measured yet, so it saves early"
        uploads = spec.checkpoint == "paper" or pricing.uploads_every_save(risk)
        return Plan(
            interval=1, saves=doubling, upload_interval=1 if uploads else None, reason=reason
        )
    elif spec.checkpoint == "paper":
        interval, reason = _paper(spec, costs, risk, step)
    else:
        return _adaptive(spec, costs, risk, position, step, precise)
    if not step:
        return Plan(interval=interval, reason=reason)
    slack = _slack(spec, costs, position, step)
    model = pricing.model(spec, costs, risk, step, slack, interval or spec.steps, precise)
    miss = _miss_probability(model, program.solve(model), position, slack)
    guessed = _is_guess(spec.steps * step, risk, position, slack)
    return Plan(interval=interval, reason=reason, miss_probability=miss, guessed=guessed)


def _paper(spec: JobSpec, costs: Costs, risk: Risk, step: float) -> tuple[int, str]:
    p = -math.expm1(-risk.fault_rate * step)
    seconds = costs.save_seconds + costs.seconds_to_send(costs.checkpoint_bytes)
    if math.isinf(seconds):
        return spec.steps, "its bandwidth is zero, so nothing can be uploaded"
    budget = spec.margin * spec.deadline_seconds
    interval, feasible = paper_rule.optimal_interval(spec.steps, p, step, seconds, budget)
    verdict = (
        f"the longest interval whose mean round fits in {spoken(budget)}"
        if feasible
        else f"no interval fits the mean round in {spoken(budget)}, so this is the fastest one; "
        "lengthen the deadline or lower the steps"
    )
    return interval, f"{verdict} ({_facts(costs, risk.fault_rate, step)})"


def _adaptive(
    spec: JobSpec, costs: Costs, risk: Risk, position: Position, step: float, precise: bool
) -> Plan:
    slack = _slack(spec, costs, position, step)
    model = pricing.model(spec, costs, risk, step, slack, None, precise)
    table = program.solve(model)
    save_price, _ = pricing.prices(spec, costs, risk, step)
    steady = program.steady_interval(pricing.hazard(costs, risk, step), save_price)
    # Makes up for the rounding of the table's inputs.
    stretch = steady / program.steady_interval(model.hazard, model.save_price)
    saves = _saves(model, table, position, slack, stretch)
    interval = max(1, saves[0] - position.saved_step)

    gap = table.upload_gaps[table.upload_choice[_state(model, table, position.saved_step, slack)]]
    uploads = None if gap >= spec.steps or costs.bandwidth == 0 else max(1, math.ceil(gap))
    if costs.bandwidth == 0:
        verdict = "its bandwidth is zero, so it cannot deliver; it saves for when the link is back"
    elif slack < 0:
        verdict = (
            f"it needs {spoken(-slack * step)} more than the deadline leaves, even with no fault; "
            "it saves as suits late work. Lengthen the deadline or lower the steps"
        )
    else:
        verdict = f"with {spoken(slack * step)} to spare, " + _verdict(
            spec, saves, interval, steady
        )
    remarks = [verdict, *_remarks(costs, risk, interval, uploads)]
    if guessed := _is_guess(spec.steps * step, risk, position, slack):
        remarks.append("the fleet is too new for its faults to be more than a guess")
    return Plan(
        interval=interval,
        saves=saves,
        upload_interval=uploads,
        miss_probability=_miss_probability(model, table, position, slack),
        guessed=guessed,
        reason=f"{'; '.join(remarks)} ({_facts(costs, pricing.fault_rate(costs, risk), step)})",
    )


def _slack(spec: JobSpec, costs: Costs, position: Position, step: float) -> float:
    """The steps' worth of time that would be left over with no more faults or saves."""
    seconds = position.seconds_left - costs.seconds_to_send(costs.update_bytes)
    slack = seconds / step - max(spec.steps - position.step, 0)
    return max(slack, 0.0) if slack > -_ROUNDING * spec.steps else slack


def _state(model: Model, table: program.Table, saved: int, slack: float) -> tuple[int, int]:
    cell = int(min(slack / model.cell + _ROUNDING, CELLS - 1)) if slack >= 0 else -1
    return max(1, round((model.steps - saved) / table.stage)), cell


def _miss_probability(
    model: Model, table: program.Table, position: Position, slack: float
) -> float:
    if position.step >= model.steps:
        return float(slack < 0)
    on_time = table.on_time.item(_state(model, table, position.saved_step, slack))
    return round(min(max(1 - on_time, 0.0), 1.0), 4)


def _is_guess(work: float, risk: Risk, position: Position, slack: float) -> bool:
    """Whether too little has been seen for a forecast. A miss that is certain needs no record."""
    # A large fleet soon has the seconds, but nobody is missed before a first round has ended.
    untried = position.first_round and risk.own_seconds < 2 * work
    return slack >= 0 and (untried or risk.fleet_seconds < KNOWN_AFTER * work)


def _saves(
    model: Model, table: program.Table, position: Position, slack: float, stretch: float
) -> list[int]:
    """Where it saves if no fault comes. A whole list ends with the last step, which needs none."""
    saves: list[int] = []
    saved = position.saved_step
    while len(saves) < MAX_SAVES:
        interval = table.intervals[table.interval_choice.item(_state(model, table, saved, slack))]
        saved = max(saved + round(min(interval * stretch, model.steps)), saved + 1, position.step)
        if saved >= model.steps:
            return [*saves, model.steps]
        saves.append(saved)
        slack -= model.stall
    return saves


def _verdict(spec: JobSpec, saves: list[int], interval: int, steady: float) -> str:
    if saves[0] == spec.steps:
        return "a save would cost more than it is likely to rescue"
    if interval < _NOTICEABLE * steady - 0.5:
        return "it saves more often than energy alone asks, so that a fault still leaves time"
    if steady < _NOTICEABLE * (interval - 0.5) and interval > 1:
        return "it saves seldom, as saving uses that time up"
    return "it balances the cost of saving against the work that a fault would undo"


def _remarks(costs: Costs, risk: Risk, interval: int, uploads: int | None) -> list[str]:
    remarks = []
    if costs.bandwidth != 0 and (uploads is None or uploads > interval):
        often = f"every {uploads} steps" if uploads else "nothing before the update"
        remarks.append(f"it uploads {often}, as {risk.spool_loss:.0%} of faults lose its spool")
    if costs.charge <= pricing.NEARLY_EMPTY:
        remarks.append("its battery is nearly empty, so a cut is likely")
    elif pricing.energy_price(costs) > 1:
        remarks.append("its battery is low, so it spends less to make the deadline")
    return remarks


def _facts(costs: Costs, fault_rate: float, step: float) -> str:
    seconds = costs.save_seconds + costs.seconds_to_send(costs.checkpoint_bytes)
    facts = [f"{spoken(step)} a step"]
    if 0 < seconds < math.inf:
        facts.append(f"{spoken(seconds)} a checkpoint")
    if math.isinf(fault_rate):
        facts.append("a fault in every step")
    else:
        facts.append(f"a fault every {spoken(1 / fault_rate)}" if fault_rate else "no faults")
    return ", ".join(facts)
