"""What a model's file says of how to use it: its task, [params] and pooled statistics."""

import json
from collections.abc import Mapping
from typing import Any, BinaryIO

from pydantic import Field, JsonValue

from emberfl_shared.fields import Message, Name
from emberfl_shared.wire.statistics import Statistics

KEY = "emberfl"  # in a safetensors file's metadata
_MAX_HEADER_BYTES = 100 << 20


class ModelNotes(Message):
    task: Name
    params: dict[str, JsonValue] = Field(default_factory=dict)
    statistics: Statistics = Field(default_factory=dict)


def metadata(
    task: str, params: Mapping[str, Any], statistics: Mapping[str, Any] | None
) -> dict[str, str]:
    """Empty for a model that needs nothing but its task."""
    if not (params or statistics):
        return {}
    notes = {"task": task, "params": dict(params), "statistics": dict(statistics or {})}
    return {KEY: json.dumps(notes, separators=(",", ":"))}


def read(file: BinaryIO) -> ModelNotes | None:
    """From the start of a safetensors file. None if it has none, or is no such file."""
    length = int.from_bytes(file.read(8), "little")
    try:
        header = json.loads(file.read(min(length, _MAX_HEADER_BYTES)))
        return ModelNotes.model_validate_json(header["__metadata__"][KEY])
    except (ValueError, LookupError, TypeError, RecursionError):
        return None
