"""Nested state as JSON plus named arrays, so that restoring it runs no code.

A JSON list is always `[tag, ...]`; numbers, strings, booleans and None stand for themselves.
"""

from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from emberfl_agent.task import Context
from emberfl_agent.trainer.placement import CPU
from emberfl_agent.trainer.weights import to_array, to_tensor
from emberfl_shared.errors import EmberError
from emberfl_shared.tensors import Array, Tensors

_SEQUENCES: dict[str, type[Any]] = {"list": list, "tuple": tuple, "set": set}
_MAPPINGS: dict[str, type[Any]] = {"Counter": Counter, "OrderedDict": OrderedDict, "dict": dict}


def flatten(state: object, arrays: dict[str, Array], prefix: str) -> Any:
    """Returns the JSON part, and adds copies of the tensors to `arrays`."""

    def keep(array: Array) -> str:
        name = f"{prefix}{len(arrays)}"
        arrays[name] = array
        return name

    return _flatten(state, keep)


def _flatten(value: object, keep: Callable[[Array], str]) -> Any:
    if isinstance(value, torch.Tensor) and value.layout == torch.sparse_coo:
        # Repeated indices stay, in their order: summing them now would round differently.
        parts = (value._indices(), value._values(), tuple(value.shape), value.is_coalesced())
        return ["sparse_coo", _flatten(parts, keep)]
    if isinstance(value, torch.Tensor) and value.layout == torch.sparse_csr:
        rows = (value.crow_indices(), value.col_indices(), value.values(), tuple(value.shape))
        return ["sparse_csr", _flatten(rows, keep)]
    if isinstance(value, torch.Tensor):
        # Strides are kept because kernels round differently for different memory layouts.
        copy = value.detach().clone()
        return ["tensor" if value.is_cpu else "gpu_tensor", keep(to_array(copy)), copy.stride()]
    if isinstance(value, np.ndarray | np.generic):
        return ["array" if isinstance(value, np.ndarray) else "scalar", keep(np.array(value))]
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, deque):
        return ["deque", _flatten(list(value), keep), value.maxlen]
    for tag, kind in _SEQUENCES.items():
        if isinstance(value, kind):
            return [tag, *(_flatten(item, keep) for item in value)]
    if isinstance(value, Mapping):
        tag = type(value).__name__ if type(value) in _MAPPINGS.values() else "dict"
        # A task may return `vars(self)`, and its context is set anew at each start.
        pairs = (pair for pair in value.items() if not isinstance(pair[1], Context))
        return [tag, *(_flatten(pair, keep) for pair in pairs)]
    raise EmberError(
        f"a checkpoint cannot hold a {type(value).__name__}: a state_dict may contain only "
        "tensors, arrays, numbers, strings, None, and lists, tuples, sets and dicts of those. "
        "Of a scaler, an optimizer or a module, return its own state_dict()"
    )


def unflatten(node: Any, arrays: Tensors, device: torch.device = CPU) -> Any:
    """The result shares no memory with `arrays`. What was on a GPU goes to `device`."""
    if not isinstance(node, list):
        return node
    match node:
        case ["tensor" | "gpu_tensor" as tag, name, strides]:
            source, place = to_tensor(arrays[name]), CPU if tag == "tensor" else device
            copy = torch.empty_strided(source.shape, strides, dtype=source.dtype, device=place)
            return copy.copy_(source)
        case ["sparse_coo", parts]:
            indices, values, shape, coalesced = unflatten(parts, arrays, device)
            sparse = torch.sparse_coo_tensor(indices, values, shape, check_invariants=True)
            return sparse._coalesced_(coalesced)
        case ["sparse_csr", parts]:
            return torch.sparse_csr_tensor(*unflatten(parts, arrays, device), check_invariants=True)
        case ["array", name]:
            return arrays[name].copy()
        case ["scalar", name]:
            return arrays[name][()]
        case ["deque", items, limit]:
            return deque(unflatten(items, arrays, device), limit)
    tag, items = node[0], [unflatten(item, arrays, device) for item in node[1:]]
    return _MAPPINGS[tag](dict(items)) if tag in _MAPPINGS else _SEQUENCES[tag](items)
