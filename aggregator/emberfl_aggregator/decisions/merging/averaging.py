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
            elif (earlier := sums[name])[0] is None:
                _add(earlier[1].reshape(-1), tensor.reshape(-1), weight)
            else:
                sums[name] = (None, np.empty(tensor.shape, _wide(tensor)))
                _sum_into(sums[name][1], [earlier, (weight, tensor)], None)
    return model


def weighted_mean(pairs: list[tuple[float, int]]) -> float:
    total = sum(weight for _, weight in pairs)
    return sum(value * (weight / total) for value, weight in pairs)


def _has_mean(tensor: Array) -> bool:
    return is_float(tensor) or tensor.dtype.kind == "c"


def _wide(tensor: Array) -> type:
    return np.complex128 if tensor.dtype.kind == "c" else np.float64


def _add(total: Array, values: Array, weight: float) -> None:
    for start in range(0, values.size, _BLOCK):
        block = values[start : start + _BLOCK].astype(total.dtype)
        block *= weight
        total[start : start + _BLOCK] += block


def _sum_into(out: Array, terms: list[_Term], divisor: float | None) -> None:
    flat, flat_terms = out.reshape(-1), [(weight, array.reshape(-1)) for weight, array in terms]
    for start in range(0, flat.size, _BLOCK):
        part = slice(start, start + _BLOCK)
        block = np.zeros(flat[part].size, _wide(out))
        for weight, values in flat_terms:
            if weight is None:
                block += values[part]
            else:
                _add(block, values[part], weight)
        if divisor is not None:
            block /= divisor
        flat[part] = block
