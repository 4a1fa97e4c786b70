"""The dynamic program over (work left, slack left). Times and prices are in steps.

From each state it picks the interval with the least

    steps redone + the price of saves and uploads + miss_price x P(miss)

A device whose slack has run out goes on at the least energy, since late work may still count.
"""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from emberfl_aggregator.decisions.planning import delays
from emberfl_aggregator.decisions.planning.delays import CELLS, Floats, Model

MAX_STAGES = 50
CACHED_TABLES = 4096  # of about 16 KB each

# The intervals on offer, as multiples of the steady one. On a tie the earlier one wins.
_MULTIPLES = 1.25 ** np.array([0, -1, 1, -2, 2, -3, -4, -5, -6, -7, -8, -10, -13, -17, 4, 7])
_TIE_BREAK = 1e-7


@dataclass(frozen=True)
class Table:
    """Its arrays are indexed by stages left and cells of slack; cell -1 is no slack at all."""

    stage: float  # steps in each
    intervals: list[float]  # the last is infinite: no more saves
    upload_gaps: list[float]
    interval_choice: NDArray[np.uint8]
    upload_choice: NDArray[np.uint8]
    on_time: NDArray[np.float16]


def steady_interval(hazard: float, price: float) -> float:
    """The interval of least energy with no deadline: Young's, with Daly's higher-order terms."""
    ratio = min(price * hazard / 2, 1.0)
    return math.sqrt(2 * price / hazard) * (1 - math.sqrt(ratio) / 3) ** 2


@lru_cache(maxsize=CACHED_TABLES)
def solve(model: Model) -> Table:
    stages = min(model.steps, MAX_STAGES)
    stage = model.steps / stages
    gaps, intervals = _upload_gaps(model), _intervals(model)

    # A move covers whole stages, so in a long round it may hold many saves, or part of one.
    spans = np.maximum(np.rint(intervals / stage), 1).astype(int)
    repeats = spans * stage / intervals
    wasted, delay = delays.passing(model, intervals, repeats, gaps)
    uploads = np.maximum(1 / np.maximum(gaps[:, None], intervals) - 1 / model.steps, 0)
    price = wasted + repeats * (model.save_price + model.upload_price * uploads * intervals)
    moves = delays.chances(delay * delays.exactly(model, repeats * model.stall))

    rests = np.arange(1, stages + 1) * stage
    finish_price, finish_delay = delays.passing(model, rests, np.ones(stages), gaps)
    finish_on_time = np.minimum(delays.chances(finish_delay).cumsum(axis=-1), 1)
    if model.fixed_interval:
        finish_price[:, np.arange(1, stages + 1) > spans[0]] = np.inf

    cost, on_time, choice = _backwards(model, spans, price, moves, finish_price, finish_on_time)
    best_gap = cost.argmin(axis=1, keepdims=True)
    return Table(
        stage=stage,
        intervals=[*intervals.tolist(), math.inf],
        upload_gaps=gaps.tolist(),
        interval_choice=np.take_along_axis(choice, best_gap, 1)[:, 0],
        upload_choice=best_gap[:, 0].astype(np.uint8),
        on_time=np.take_along_axis(on_time, best_gap, 1)[:, 0].astype(np.float16),
    )


def _backwards(
    model: Model,
    spans: NDArray[np.int_],
    price: Floats,
    moves: Floats,
    finish_price: Floats,
    finish_on_time: Floats,
) -> tuple[Floats, Floats, NDArray[np.uint8]]:
    """The least cost, its chance of being on time and its move, by (stages left, gap, cell)."""
    gaps, stages = finish_price.shape
    count = len(spans)
    # What each move leads to, filled in from the state where it ends. The last move finishes.
    costs = np.full((stages + 1 + min(spans.max(), stages), gaps, count + 1, CELLS + 1), np.inf)
    chances = np.zeros_like(costs)
    chances[1 : stages + 1, :, -1, :-1] = finish_on_time.swapaxes(0, 1)
    costs[1 : stages + 1, :, -1] = finish_price.T[..., None] + model.miss_price * (
        1 - chances[1 : stages + 1, :, -1]
    )
    cost, on_time = np.zeros((2, stages + 1, gaps, CELLS + 1))
    choice = np.zeros(cost.shape, np.uint8)

    padded = np.zeros((2, gaps, 2 * CELLS - 1))
    shifted = sliding_window_view(padded, CELLS, axis=-1)[:, :, ::-1]
    after = np.zeros((2, gaps, count, CELLS + 1))
    each_move, each_gap, cells = np.arange(count), np.arange(gaps)[:, None], np.arange(CELLS + 1)
    reach, bias = np.minimum(spans, stages), 1 + _TIE_BREAK * np.arange(count + 1)[:, None]
    for left in range(1, stages + 1):
        choice[left] = best = (costs[left] * bias).argmin(axis=1)
        cost[left] = costs[left][each_gap, best, cells]
        on_time[left] = chances[left][each_gap, best, cells]

        late = cost[left, :, -1:]
        padded[0, :, CELLS - 1 :] = late - cost[left, :, :-1]
        padded[1, :, CELLS - 1 :] = on_time[left, :, :-1]
        after[..., :-1] = moves @ np.ascontiguousarray(shifted)
        costs[left + reach, :, each_move] = ((price + late)[..., None] - after[0]).swapaxes(0, 1)
        chances[left + reach, :, each_move] = after[1].swapaxes(0, 1)
    return cost, on_time, choice


def _intervals(model: Model) -> Floats:
    if model.fixed_interval:
        return np.array([float(min(model.fixed_interval, model.steps))])
    steady = min(steady_interval(model.hazard, model.save_price), model.steps)
    offered = np.clip(np.rint(max(steady, 1) * _MULTIPLES), 1, model.steps)
    return np.array(list(dict.fromkeys(offered.tolist())))


def _upload_gaps(model: Model) -> Floats:
    """Even splits of the round, from the one of least energy down. 0 uploads every save."""
    if not model.upload_price:
        return np.zeros(1)
    steady = steady_interval(model.hazard * max(model.spool_loss, 1e-6), model.upload_price)
    parts = max(1, round(model.steps / max(steady, model.upload_time, 1)))
    return model.steps / (parts * np.array([1.0, 2.0, 4.0]))
