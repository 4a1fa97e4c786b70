"""Finds the few products of a column and a row that make up most of a layer's change.

Each sample adds one such product to a gradient, so they hold far more of it than single values
that take as many bits. The search is the randomised SVD of Halko et al., arXiv:0909.4061.
"""

import numpy as np

from emberfl_shared.codec import blas
from emberfl_shared.codec.sparse import LARGEST_FACTOR, LARGEST_WEIGHT, Factors
from emberfl_shared.tensors import Array

STEP = 0.7  # times a factor's root mean square
BITS = 2.8  # that each of its values then takes
_SPARE_DIRECTIONS = 4


def factors_of(change: Array, rank: int) -> Factors | None:
    """At most `rank` products for a float32 matrix, or None if it has none to speak of."""
    if change.shape[0] > change.shape[1]:  # The dear steps are done on the short side.
        turned = factors_of(change.T, rank)
        return turned and turned._replace(left=turned.right, right=turned.left)
    blas.use_one_thread()
    shape = (min(rank + _SPARE_DIRECTIONS, len(change)), len(change))
    mixed = np.random.default_rng(0).standard_normal(shape, np.float32) @ change
    if (peak := np.abs(mixed).max()) < 1e-30:
        return None
    basis = np.linalg.qr(change @ (mixed / peak).T)[0]
    within = (basis.T @ change).astype(np.float64)
    strongest = np.linalg.eigh(within @ within.T)[1][:, ::-1][:, :rank]
    left = (basis @ strongest).T
    left = _whole(left, _steps(left))
    # Fitted to the left factors as they were rounded.
    rounded = left.astype(np.float64)
    right = np.linalg.pinv(rounded @ rounded.T, hermitian=True) @ (rounded @ basis) @ within
    steps = _steps(right)
    unit = np.float32(steps.max() / LARGEST_WEIGHT)
    weights = np.rint(steps / unit).astype(np.uint8)
    used = weights > 0
    return Factors(unit, weights[used], left[used], _whole(right[used], weights[used] * unit))


def _steps(rows: Array) -> Array:
    usual = STEP * np.sqrt(np.square(rows).mean(axis=1))
    steps: Array = np.maximum(usual, np.abs(rows).max(axis=1) / LARGEST_FACTOR)
    return steps


def _whole(rows: Array, steps: Array) -> Array:
    whole: Array = np.rint(rows / steps[:, None]).clip(-LARGEST_FACTOR, LARGEST_FACTOR)
    return whole.astype(np.int8)
