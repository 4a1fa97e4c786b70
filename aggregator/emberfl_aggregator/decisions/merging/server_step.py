"""Server optimizers, which take the averaged change for a gradient. They see parameters only.

FedAvgM is from Hsu et al., arXiv:1909.06335; FedAdam and FedYogi from Reddi et al.,
arXiv:2003.00295. FedAdam corrects its bias as Flower's does, so that settings carry over.
"""

import math
from collections.abc import Iterable

import numpy as np

from emberfl_aggregator.decisions.merging.summary import change
from emberfl_shared.job_spec import JobSpec
from emberfl_shared.tensors import Array, Tensors, is_float

SECOND_DECAY = 0.99
TAU = 1e-3
RATES = {"fedavgm": 1.0, "fedadam": 0.01, "fedyogi": 0.01}
_STEPS = "steps"


def step(
    spec: JobSpec, base: Tensors, mean: Tensors, parameters: Iterable[str], state: Tensors
) -> tuple[Tensors, Tensors]:
    """The new model, and the state for the next step."""
    if spec.server_optimizer == "none":
        return mean, {}
    steps = int(state.get(_STEPS, 0)) + 1
    rate, decay = spec.server_learning_rate or RATES[spec.server_optimizer], spec.server_momentum
    if spec.server_optimizer == "fedadam":
        rate *= math.sqrt(1 - SECOND_DECAY ** (steps + 1)) / (1 - decay ** (steps + 1))
    model, new_state = dict(mean), {_STEPS: np.array(steps, np.int64)}
    for name in parameters:
        if not is_float(base[name]):
            continue
        delta = change(mean[name], base[name], np.float64)
        first: Array | float = state.get(f"first/{name}", 0.0)
        if spec.server_optimizer == "fedavgm":
            move = first = decay * first + delta
        else:
            first = decay * first + (1 - decay) * delta
            second, square = state.get(f"second/{name}", 0.0), np.square(delta)
            if spec.server_optimizer == "fedadam":
                second = SECOND_DECAY * second + (1 - SECOND_DECAY) * square
            else:
                second = second - (1 - SECOND_DECAY) * square * np.sign(second - square)
            new_state[f"second/{name}"] = np.asarray(second, np.float32)
            move = first / (np.sqrt(second) + TAU)
        new_state[f"first/{name}"] = np.asarray(first, np.float32)
        moved = base[name].astype(np.float64) + rate * move
        model[name] = np.asarray(moved).astype(base[name].dtype)
    return model, new_state
