"""FedAvg, one tensor of one update at a time, so that memory does not grow with the cohort."""

from collections.abc import Iterable

import numpy as np

from emberfl_shared.tensors import Array, Tensors, is_float

Update = Iterable[tuple[str, Array]]
_Term = tuple[float | None, Array]  # a weight and a tensor, or None and a wide sum of such
_BLOCK = 1 << 15  # elements widened at once, few enough to stay in the processor's cache


def average(updates: Iterable[tuple[float, Update]]) -> Tensors:
    """The weighted mean, summed in float64 in the order given.

    Integer and bool tensors are counters and flags, which have no mean: they take the maximum.
    """
    sums: dict[str, _Term] = {}
    total = 0.0
    model: Tensors = {}
    coming = iter(updates)
    following = next(coming, None)
    while following:
        (weight, update), following = following, next(coming, None)
        total += weight
        for name, tensor in update:
            if not _has_mean(tensor):
                model[name] = np.asarray(np.maximum(model.get(name, tensor), tensor))
            elif following is None:
                terms = [sums.pop(name)] if name in sums else []
                model[name] = np.empty(tensor.shape, tensor.dtype)
                _sum_into(model[name], [*terms, (weight, tensor)], total)
            elif name not in sums:  # Two updates then need no wide copy of the model.
                sums[name] = (weight, tensor)
            else:
                earlier = sums[name]
                wide = earlier[1] if earlier[0] is None else np.empty(tensor.shape, _wide(tensor))
                _sum_into(wide, [earlier, (weight, tensor)])
                sums[name] = (None, wide)
    return model


def weighted_mean(pairs: list[tuple[float, int]]) -> float:
    total = sum(weight for _, weight in pairs)
    return sum(value * (weight / total) for value, weight in pairs)


def _has_mean(tensor: Array) -> bool:
    return is_float(tensor) or tensor.dtype.kind == "c"


def _wide(tensor: Array) -> type:
    return np.complex128 if tensor.dtype.kind == "c" else np.float64


def _sum_into(out: Array, terms: list[_Term], divisor: float = 1.0) -> None:
    """`out` may be the first term's array."""
    flat, flat_terms = out.reshape(-1), [(weight, array.reshape(-1)) for weight, array in terms]
    # Made once, as an aggregator with many connections maps each such block afresh.
    scratch: Array = np.empty((2, min(flat.size, _BLOCK)), _wide(out))
    for start in range(0, flat.size, _BLOCK):
        part = slice(start, start + _BLOCK)
        block, term = scratch[:, : flat[part].size]
        block.fill(0)
        for weight, values in flat_terms:
            if weight is None:
                block += values[part]
            else:
                term[:] = values[part]
                term *= weight
                block += term
        if divisor != 1:
            block /= divisor
        flat[part] = block
