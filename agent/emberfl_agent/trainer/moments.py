"""Leaves an optimizer's moments out of a checkpoint.

Adam's take twice the model, and do not bear thinning out, as it divides one by the other. But every
round begins without them, so a device that has lost its spool can do the same.
"""

from collections.abc import Iterator
from typing import Any

_FIRST = {"exp_avg", "grad_avg", "momentum_buffer"}
_SECOND = {"exp_avg_sq", "exp_inf", "max_exp_avg_sq", "square_avg"}


def restartable(tree: Any) -> Iterator[str]:
    """The arrays of a flattened state that begin as zeros. State of any other form must stay."""
    if not isinstance(tree, list):
        return
    if tree[:1] == ["dict"] and (names := _moments({str(k): v for _, k, v in tree[1:]})):
        yield from names
    else:
        for branch in tree:
            yield from restartable(branch)


def _moments(state: dict[str, Any]) -> list[str]:
    """Of one parameter. The count of steps corrects their bias, so it has to begin again too."""
    known = state.keys() <= _FIRST | _SECOND | {"step"} and state.keys() - {"step"}
    is_counted = "step" in state or state.keys() <= _FIRST
    tensors = [v for v in state.values() if isinstance(v, list) and v[0].endswith("tensor")]
    if known and is_counted and len(tensors) == len(state):
        return [name for _, name, _ in tensors]
    return []
