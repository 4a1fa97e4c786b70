"""How much slack and energy it takes to get a stretch of steps further, retries included.

Times are in steps. Slack is counted in `CELLS` cells, and a delay that falls between two cells
is shared between them. Delays add up by multiplying their Fourier transforms.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Spectrum = NDArray[np.complex128]

CELLS = 64
_EDGES = np.arange(-1.0, CELLS + 1)
# Keeps delays past the last cell from wrapping round to the first.
_DAMPING = 1e-7 ** (np.arange(CELLS) / (2 * CELLS))
_LARGEST_EXPONENT = 200.0


class Model(NamedTuple):
    """A round on a device. It is the key of the tables' cache, so its values are rounded."""

    steps: int
    cell: float  # a whole number of steps
    hazard: float  # a step passes with probability exp(-hazard)
    outages: tuple[float, ...]  # equally likely times from a fault to training again
    spool_loss: float
    stall: float  # of a save
    upload_time: float
    save_price: float
    upload_price: float
    miss_price: float
    fixed_interval: int | None  # None lets the planner choose


class Passing(NamedTuple):
    wasted: Floats  # steps, on average
    delay: Spectrum
    setback: Spectrum  # the delay from the first fault alone; it sums to the chance of one


def passing(model: Model, intervals: Floats, repeats: Floats, upload_gaps: Floats) -> Passing:
    """What it takes to pass each interval `repeats` times, saves apart.

    The first axis of the result is `upload_gaps`, the steps between uploads.
    """
    p = -np.expm1(-model.hazard)
    exponent = np.minimum(model.hazard * intervals, _LARGEST_EXPONENT)
    faults = np.expm1(exponent)
    # A lost spool also takes the steps that were saved but had not reached the aggregator.
    unsent = np.maximum(np.maximum(upload_gaps, model.upload_time)[:, None] - intervals, 0)
    resent = model.spool_loss * (unsent / 2 + model.upload_time)
    wasted = repeats * (faults / p - intervals + faults * resent)

    spool = 1 - model.spool_loss + model.spool_loss * _uniform(model, model.upload_time, unsent)
    outage = exactly(model, np.array(model.outages)).mean(axis=0)
    setback = _unsaved_work(model, intervals) * outage * spool
    if np.all(repeats == 1):
        return Passing(wasted, np.exp(-exponent)[:, None] / (1 - setback), setback)
    delay = np.exp(-repeats[:, None] * (exponent[:, None] + np.log(1 - setback)))
    return Passing(wasted, delay, setback)


def exactly(model: Model, delays: Floats) -> Spectrum:
    return _transform(np.maximum(1 - np.abs(_EDGES[1:-1] - delays[:, None] / model.cell), 0))


def chances(delay: Spectrum) -> Floats:
    """The probability of each number of cells; what is missing from 1 lies past the last."""
    return np.maximum(np.fft.irfft(delay)[..., :CELLS] / _DAMPING, 0)


def after(delay: Spectrum, values: Floats) -> Floats:
    """The mean of `values` (0 where slack has run out) once the delay is over, by cell."""
    return np.fft.irfft(delay * _transform(values))[..., :CELLS] / _DAMPING


def _unsaved_work(model: Model, intervals: Floats) -> Spectrum:
    """The work that a fault erases, its own step included. It sums to the chance of a fault."""
    p, edges = -np.expm1(-model.hazard), np.maximum(_EDGES, 0) * model.cell
    within = np.minimum(edges, intervals[:, None])
    failed = -np.expm1(-model.hazard * within)
    return _from_integral(within - failed / p + (edges - within) * failed, model.cell)


def _uniform(model: Model, start: float, widths: Floats) -> Spectrum:
    past, widths = np.maximum(_EDGES * model.cell - start, 0), widths[..., None] + 1e-9
    within = np.minimum(past, widths)
    return _from_integral(within**2 / (2 * widths) + past - within, model.cell)


def _from_integral(integral: Floats, cell: float) -> Spectrum:
    """From a distribution function's integral at the cells' edges."""
    return _transform(np.diff(integral, 2) / cell)


def _transform(cells: Floats) -> Spectrum:
    return np.fft.rfft(cells * _DAMPING, 2 * CELLS)
