"""The dynamic program over (work left, slack left). Times and prices are in steps.

From each state it picks the interval with the least

    steps redone + the price of saves and uploads + miss_price x P(miss)

A device whose slack has run out goes on at the least energy, since late work may still count.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from emberfl_aggregator.decisions.planning import delays
from emberfl_aggregator.decisions.planning.delays import CELLS, Floats, Model, Spectrum

MOST_EXACT_STEPS = 64  # A longer round is cut into stages of many steps.
COARSE_STAGES = 48
CACHED_TABLES = 4096  # of about 16 KB each

# The intervals on offer, as multiples of the steady one. On a tie the earlier one wins.
_MULTIPLES = 1.25 ** np.array([0, -1, 1, -2, 2, -3, -4, -5, -6, -7, -8, -10, -13, -17, 4, 7])
_TIE_BREAK = 1e-7
_COST, _ON_TIME = 0, 1  # the two measures of an outcome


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
    stages = model.steps if model.steps <= MOST_EXACT_STEPS else COARSE_STAGES
    stage = model.steps / stages
    gaps, intervals = _upload_gaps(model), _intervals(model)
    cost, on_time, choice = _backwards(model, stages, gaps, intervals)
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
    model: Model, stages: int, gaps: Floats, intervals: Floats
) -> tuple[Floats, Floats, NDArray[np.uint8]]:
    """The least cost, its chance of being on time and its move, by (stages left, gap, cell)."""
    # A move covers whole stages, so in a long round it may hold many saves, or part of one.
    stage = model.steps / stages
    spans = np.maximum(np.rint(intervals / stage), 1).astype(int)
    repeats = spans * stage / intervals
    moves = delays.passing(model, intervals, repeats, gaps)
    uploads = np.maximum(
        intervals / np.maximum(gaps[:, None], intervals) - intervals / model.steps, 0
    )
    price = moves.wasted + repeats * (model.save_price + model.upload_price * uploads)
    kernels = delays.chances(moves.delay * delays.exactly(model, repeats * model.stall))
    rests = np.arange(1, stages + 1, dtype=np.float64) * stage
    finishes = delays.passing(model, rests, np.ones(stages), gaps)
    options = _finishing(model, finishes, spans)

    best = np.zeros((stages + 1, 2, len(gaps), CELLS + 1))
    choice = np.zeros((stages + 1, len(gaps), CELLS + 1), np.uint8)
    outcomes = _leading_to(kernels, price)
    # The last stage may need saves within it too, and then it is a move like any other.
    best[0, _COST, :, -1], best[0, _ON_TIME, :, :-1] = model.miss_price, 1
    within = np.flatnonzero(intervals < stage)
    options[1][:, :, within] = outcomes(best[0])[:, :, within]
    origins = np.minimum(np.arange(stages + 1)[:, None] + spans, stages + 1)
    each_move, each_gap = np.arange(len(spans)), np.arange(len(gaps))[:, None]
    cells, bias = np.arange(CELLS + 1), 1 + _TIE_BREAK * np.arange(len(spans) + 1)[:, None]
    # It doubles the time, so it is left out where a grid or a learned law brings a larger error.
    exact = stage == 1 and len(gaps) == 1 and len(set(model.outages)) == 1
    reconsiders = exact and not model.fixed_interval
    for left in range(1, stages + 1):
        here = options[left]
        chosen = (here[_COST] * bias).argmin(axis=1)
        if reconsiders:
            setbacks = np.concatenate([moves.setback, finishes.setback[:, left - 1 : left]], 1)
            faults = -np.expm1(-model.hazard * np.append(intervals, left))
            _reconsider(here, here[:, each_gap, chosen, cells], setbacks, faults)
            chosen = (here[_COST] * bias).argmin(axis=1)
        choice[left], best[left] = chosen, here[:, each_gap, chosen, cells]
        # Tell the states from which each move leads here.
        options[origins[left], :, :, each_move] = outcomes(best[left]).transpose(2, 0, 1, 3)
    return best[:, _COST], best[:, _ON_TIME], choice


def _leading_to(kernels: Floats, price: Floats) -> Callable[[Floats], Floats]:
    """From a stage's outcomes by (measure, gap, cell), those of each move that ends there."""
    gains = np.zeros((2, len(price), 2 * CELLS - 1))
    shifted = sliding_window_view(gains, CELLS, axis=-1)
    # One product sums what slack gains over being late, being late, and the move's price.
    weights = np.dstack([kernels[..., ::-1], np.ones_like(price), price])
    terms = np.zeros((2, len(price), CELLS + 2, CELLS + 1))
    terms[_COST, :, -1] = 1

    def outcomes(there: Floats) -> Floats:
        late = there[..., -1:]
        gains[..., CELLS - 1 :] = there[..., :-1] - late
        terms[:, :, :CELLS, :CELLS], terms[:, :, CELLS] = shifted, late
        return np.asarray(weights @ terms)

    return outcomes


def _finishing(model: Model, finishes: delays.Passing, spans: NDArray[np.int_]) -> Floats:
    """Outcomes by (stages left, measure, gap, move, cell), with the last move, to finish, known."""
    gaps, stages = finishes.wasted.shape
    options = np.zeros((stages + 2, 2, gaps, len(spans) + 1, CELLS + 1))
    options[:, _COST] = np.inf
    last = options[1:-1, :, :, -1]
    last[:, _ON_TIME, :, :-1] = delays.chances(finishes.delay).cumsum(axis=-1).swapaxes(0, 1)
    misses = np.maximum(1 - last[:, _ON_TIME], 0)
    last[:, _COST] = finishes.wasted.T[..., None] + model.miss_price * misses
    if model.fixed_interval:
        last[spans[0] :, _COST] = np.inf
    return options


def _reconsider(options: Floats, best: Floats, setbacks: Spectrum, faults: Floats) -> None:
    """A move's outcome assumes it is retried until it passes. Let a fault bring the best one."""
    # Where a fault is near certain, the outcome is too large to take differences of.
    usable = np.isfinite(options[_COST]) & (faults < 0.9)[:, None]
    regret = np.where(usable, options - best[:, :, None], 0)
    late = regret[..., -1:]
    options[..., :-1] -= delays.after(setbacks, regret[..., :-1] - late)
    options -= late * faults[:, None]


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
    return np.array([model.steps / (parts * factor) for factor in (1, 2, 4)])
