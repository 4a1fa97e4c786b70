"""Moves a batch, or any other nest of tensors, to where the model is."""

import copy
import dataclasses
from collections.abc import Mapping, MutableMapping
from typing import Any

import torch

CPU = torch.device("cpu")


def moved(value: Any, device: torch.device) -> Any:
    """Containers keep their types. The original is left as it was."""
    if callable(getattr(value, "to", None)):  # Tensors, and batch classes such as PackedSequence.
        return value.to(device)
    if isinstance(value, Mapping):
        mapping = copy.copy(value) if isinstance(value, MutableMapping) else {}
        for key, item in value.items():
            mapping[key] = moved(item, device)
        return mapping
    if isinstance(value, list | tuple):
        rebuild = getattr(value, "_make", type(value))  # A named tuple has its own way.
        return rebuild(moved(item, device) for item in value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        record = copy.copy(value)
        for field in dataclasses.fields(value):  # It may be frozen.
            object.__setattr__(record, field.name, moved(getattr(value, field.name), device))
        return record
    return value
