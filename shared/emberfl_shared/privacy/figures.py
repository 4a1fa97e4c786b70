"""Counts and real numbers as integers that are wide enough for their sums to be exact."""

from collections.abc import Iterable, Sequence
from fractions import Fraction

from emberfl_shared.privacy.sections import Vector, exact

Figures = dict[str, list[int]]  # sections' sums, by name

_WIDE_BYTES, _PLACES = 64, 192  # binary places: enough for the square of a float
_LARGEST = Fraction(1 << 300)


def counts(name: str, values: Sequence[int]) -> Vector:
    return exact(name, 8, values)


def reals(name: str, values: Iterable[float | Fraction]) -> Vector:
    """Beyond 10^90 they saturate."""
    bounded = (min(max(Fraction(value), -_LARGEST), _LARGEST) for value in values)
    return exact(name, _WIDE_BYTES, [round(value * (1 << _PLACES)) for value in bounded])


def as_reals(sums: Iterable[int]) -> list[Fraction]:
    return [Fraction(total, 1 << _PLACES) for total in sums]


def moments(count: int, mean: float, squares: float) -> list[Fraction]:
    """Sums around zero, which add up, for a sum of squares around the mean."""
    centre = Fraction(mean)
    return [Fraction(count), count * centre, Fraction(squares) + count * centre**2]


def from_moments(sums: Sequence[Fraction]) -> tuple[int, float, float]:
    count, total, squares = sums
    mean = total / (count or 1)
    return int(count), float(mean), max(float(squares - mean * total), 0.0)
