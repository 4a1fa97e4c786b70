"""What a model's file says of how to use it: its task, [params] and pooled statistics."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

from pydantic import Field, JsonValue

from emberfl_shared.errors import BadBlobError
from emberfl_shared.fields import Message, Name
from emberfl_shared.safetensors_header import MAX_HEADER_BYTES, header_length, read_header
from emberfl_shared.wire.statistics import Statistics

KEY = "emberfl"  # in a safetensors file's metadata
UNTRAINED = "emberfl.untrained"  # there too, if its local tensors are as the job began with them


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
    try:
        return ModelNotes.model_validate_json(_metadata_in(file)[KEY])
    except (ValueError, LookupError):
        return None


def is_untrained(path: Path) -> bool:
    """Whether it is an export that lacks the local tensors which the devices have trained."""
    with path.open("rb") as file:
        return UNTRAINED in _metadata_in(file)


def _metadata_in(file: BinaryIO) -> dict[str, str]:
    start = file.read(8)
    try:
        return read_header(start + file.read(min(header_length(start), MAX_HEADER_BYTES))).metadata
    except BadBlobError:
        return {}
