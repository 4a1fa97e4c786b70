"""Bounds what any one update can do, by its size and by the sample count that it claims."""

import statistics
from collections.abc import Sequence

NORM_FACTOR = 3.0  # times the round's median
BUFFER_FACTOR = 10.0  # Running statistics differ far more between honest devices.
SAMPLES_FACTOR = 5
MODEST_SHARE = 0.03  # of the model's own size


def typical_norm(norms: Sequence[float], previous: float | None) -> float:
    """The last round's has a vote, so that one of two updates, or a lone one, can be judged."""
    votes = [norm for norm in (*norms, previous) if norm]
    return statistics.median_low(votes) if votes else 0.0


def first_vote(norms: Sequence[float], model_norm: float) -> float:
    """Stands in for the last round's in the first, where one tiny update of two would prevail."""
    return min(max(norms), MODEST_SHARE * model_norm)


def shrinking(norm: float, typical: float, factor: float) -> float:
    """What to multiply a change by."""
    return min(1.0, factor * typical / norm) if norm else 1.0


def capped_samples(samples: Sequence[int]) -> list[int]:
    most = SAMPLES_FACTOR * statistics.median_low(samples)
    return [min(count, most) for count in samples]
