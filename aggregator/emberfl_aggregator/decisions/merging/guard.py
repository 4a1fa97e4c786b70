"""Tells the changes that no training could produce.

An honest device may move far further than a fleet that has converged, and a young model may move by
more than its own size. Only a change that dwarfs both is absurd.
"""

import statistics
from collections.abc import Sequence

LEFT_OUT = "left out:"  # how the remark on such an update begins
OTHERS_FACTOR = 1000
MODEL_FACTOR = 3  # Turning every sign round would be twice its size.
MEAN_FACTOR = 200  # One device's change is diluted in a masked round's mean.


def typical_norm(norms: Sequence[float], previous: float | None) -> float:
    """The last round's has a vote, so that a lone update can be judged."""
    votes = [norm for norm in (*norms, previous) if norm]
    return statistics.median_low(votes) if votes else 0.0


def parameter_limit(typical: float, model_size: float) -> float:
    return max(OTHERS_FACTOR * typical, MODEL_FACTOR * max(model_size, 1))


def sum_limit(previous: float | None, model_size: float) -> float:
    """For a masked round's mean change. The first has only the model to be compared with."""
    size = max(model_size, 1)
    return max(MEAN_FACTOR * previous, MODEL_FACTOR * size) if previous else OTHERS_FACTOR * size


def buffer_limit(typical: float, model_size: float) -> float:
    """A running variance follows the square of a site's readings, so it may go much further."""
    return OTHERS_FACTOR**2 * max(typical, model_size, 1)
