"""The checkpoint interval of Kim & Lee (Electronics 13(6):1007, 2024), in their symbols."""

import math
from bisect import bisect_left

_LARGEST_EXPONENT = 600.0  # Beyond it floats overflow, and the answer is "never" anyway.


def steps_to_pass(interval: int, p: float) -> float:
    """x: the steps run on average, redone ones included, to get `interval` steps further."""
    if p == 0:
        return interval
    exponent = -interval * math.log1p(-p) if p < 1 else math.inf
    return math.expm1(exponent) / p if exponent < _LARGEST_EXPONENT else math.inf


def wasted_steps(steps: int, interval: int, p: float) -> float:
    return steps_to_pass(interval, p) * steps / interval - steps


def mean_seconds(
    steps: int, interval: int, p: float, step_seconds: float, checkpoint_seconds: float
) -> float:
    """T_total."""
    return (checkpoint_seconds + step_seconds * steps_to_pass(interval, p)) * steps / interval


def optimal_interval(
    steps: int, p: float, step_seconds: float, checkpoint_seconds: float, budget: float
) -> tuple[int, bool]:
    """The largest interval whose mean time fits `budget` (m U), and whether any does.

    If none does, the one with the least mean time.
    """

    def mean(interval: int) -> float:
        return mean_seconds(steps, interval, p, step_seconds, checkpoint_seconds)

    # The mean falls and then rises with the interval, so both searches can bisect.
    fastest = 1 + bisect_left(range(1, steps), True, key=lambda i: mean(i + 1) >= mean(i))
    if mean(fastest) > budget:
        return fastest, False
    fitting = bisect_left(range(fastest, steps + 1), True, key=lambda i: mean(i) > budget)
    return fastest + fitting - 1, True
