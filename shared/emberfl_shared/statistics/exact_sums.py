"""Sums of numbers and of their squares as integers, which lose nothing and have no order."""

import math
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

from emberfl_shared.wire.statistics import GRID_BITS

Floats = NDArray[np.float64]
_MANTISSA_BITS, _LIMB_BITS = 53, 18
# So many products of two limbs add up exactly in a float64.
_CHUNK = 1 << _MANTISSA_BITS - 2 * _LIMB_BITS


def on_grid(values: Floats) -> Floats:
    """The finite ones that are in range. Only those below 1e-22 lose any digits."""
    kept = values[np.abs(values) < 2.0**GRID_BITS]
    return np.asarray(np.ldexp(np.rint(np.ldexp(kept, GRID_BITS)), -GRID_BITS))


def sums_of(values: Floats) -> tuple[int, int]:
    """Of values from `on_grid`, and of their squares, in steps of the grid."""
    total = squares = 0
    for start in range(0, len(values), _CHUNK):
        fractions, exponents = np.frexp(values[start : start + _CHUNK])
        whole, lowest = np.ldexp(fractions, _MANTISSA_BITS).astype(np.int64), int(exponents.min())
        mask = (1 << _LIMB_BITS) - 1
        limbs = whole & mask, whole >> _LIMB_BITS & mask, whole >> 2 * _LIMB_BITS
        groups, first, second = exponents - lowest, 0, 0
        for i, one in enumerate(limbs):
            first += _by_exponent(groups, one, 1) << i * _LIMB_BITS
            for j, other in enumerate(limbs[: i + 1]):
                twice = i != j
                second += _by_exponent(groups, one * other, 2) << (i + j) * _LIMB_BITS + twice
        scale = Fraction(2) ** (lowest - _MANTISSA_BITS + GRID_BITS)
        total, squares = total + int(first * scale), squares + int(second * scale**2)
    return total, squares


def mean_and_std(count: int, total: int, squares: int) -> tuple[float, float]:
    """Nothing is rounded before the subtraction, so a large mean does not drown a small spread."""
    scale = count << GRID_BITS
    return total / scale, math.sqrt(max(count * squares - total**2, 0) / scale**2)


def _by_exponent(groups: NDArray[np.int32], parts: NDArray[np.int64], power: int) -> int:
    sums = np.bincount(groups, parts).tolist()
    return sum(int(part) << power * group for group, part in enumerate(sums) if part)
