"""Turns what is measured in seconds, bytes and joules into the program's unit, the step."""

import math
from functools import lru_cache

from emberfl_aggregator.decisions.planning.delays import CELLS, Model
from emberfl_aggregator.decisions.planning.inputs import Costs, Risk
from emberfl_shared.job_spec import JobSpec

# Energy costs twice as much at or below the first charge, and four times at the second.
LOW_CHARGE, VERY_LOW_CHARGE = 40.0, 20.0
# At or below this charge the battery itself is a fault to come, each percent lasting so long.
NEARLY_EMPTY, SECONDS_PER_PERCENT = 10.0, 120.0

# Data costs money and wakes the radio, however fast the link: a megabyte is worth so much training.
SECONDS_PER_MEGABYTE = 60.0

_LEAST_HAZARD, _MOST_HAZARD = 2.0**-40, 32.0
_MOST_STEPS = 2.0**50


def fault_rate(costs: Costs, risk: Risk) -> float:
    if costs.charge > NEARLY_EMPTY:
        return risk.fault_rate
    return risk.fault_rate + 1 / (max(costs.charge, 1) * SECONDS_PER_PERCENT)


def hazard(costs: Costs, risk: Risk, step: float) -> float:
    return min(max(fault_rate(costs, risk) * step, _LEAST_HAZARD), _MOST_HAZARD)


def energy_price(costs: Costs) -> int:
    return 4 if costs.charge <= VERY_LOW_CHARGE else 2 if costs.charge <= LOW_CHARGE else 1


def uploads_every_save(risk: Risk) -> bool:
    return risk.spool_loss > 0.85


def prices(spec: JobSpec, costs: Costs, risk: Risk, step: float) -> tuple[float, float]:
    """Of a save and of an upload. Where only uploaded saves are of use, the first has both."""
    save = (costs.save_seconds + costs.write_seconds) / step
    upload = costs.seconds_to_send(costs.checkpoint_bytes) / step
    if math.isinf(upload):
        upload = 0.0  # None is made.
    elif costs.joules_per_step and costs.joules_per_byte is not None:
        upload = costs.checkpoint_bytes * costs.joules_per_byte / costs.joules_per_step
    if save + upload == 0:
        # No real checkpoint is free, so nothing means "not known".
        save = 1.0 if spec.checkpoint_cost is None else spec.checkpoint_cost / step
    elif spec.checkpoint_cost is not None:
        scale = spec.checkpoint_cost / step / (save + upload)
        save, upload = save * scale, upload * scale
    if uploads_every_save(risk):
        save, upload = save + upload, 0.0
    elif spec.checkpoint_cost is None and costs.bandwidth != 0:
        upload += costs.checkpoint_bytes / 1e6 * SECONDS_PER_MEGABYTE / step
    return min(max(save, 1 / _MOST_STEPS), _MOST_STEPS), upload


def model(
    spec: JobSpec,
    costs: Costs,
    risk: Risk,
    step: float,
    slack: float,
    interval: int | None,
    precise: bool,
) -> Model:
    """Rounded, so that similar devices share a table."""
    cell = _cell(max(slack, spec.deadline_seconds / step - spec.steps))
    while cell > 1 and 0 <= slack < cell * CELLS / 8:
        cell = max(cell / 4, 1.0)
    rough = risk.learned and not precise  # A learned risk is too uncertain to repay finer tables.
    fine = 10**6 if precise else 1
    step_hazard = hazard(costs, risk, step)
    if rough:
        step = _rounded(step, 3)  # Once, or each value below would split the fleet somewhere else.
    save_price, upload_price = (0.0, 0.0) if interval else prices(spec, costs, risk, step)
    upload_time = costs.seconds_to_send(costs.checkpoint_bytes) / step
    return Model(
        steps=spec.steps,
        cell=cell,
        hazard=_rounded(step_hazard, 3 if rough else 6 * fine),
        outages=_outages(
            risk.downtimes,
            _rounded(risk.restart_seconds, 3 * fine),
            _rounded(step * cell, 4 * fine),
            cell,
            fine,
        ),
        spool_loss=1.0 if uploads_every_save(risk) else _rounded(risk.spool_loss, 1.5),
        stall=_rounded(costs.save_seconds / step, 3 * fine),
        upload_time=_rounded(upload_time, 1) if 0.5 < upload_time < math.inf else 0.0,
        save_price=_rounded(save_price, 3 * fine),
        upload_price=_rounded(upload_price, 1),
        miss_price=0.0 if interval else spec.miss_cost * spec.steps / energy_price(costs),
        fixed_interval=interval,
    )


def _cell(slack: float) -> float:
    return float(2 ** math.ceil(math.log2(min(max(slack / (CELLS - 1), 1), _MOST_STEPS))))


def _rounded(value: float, per_doubling: float) -> float:
    if value <= 0:
        return 0.0
    return math.pow(2, round(math.log2(min(value, _MOST_STEPS)) * per_doubling) / per_doubling)


@lru_cache(maxsize=4096)
def _outages(
    downtimes: tuple[float, ...], restart: float, cell_seconds: float, cell: float, fine: int
) -> tuple[float, ...]:
    return tuple(
        cell * _rounded(min((d + restart) / cell_seconds, CELLS), 4 * fine) for d in downtimes
    )
