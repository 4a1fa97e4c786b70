"""What a model's file says of how to use it: its task, [params] and pooled statistics."""

import hashlib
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
_HARMLESS_TASKS = ("images", "speech", "table")


class ModelNotes(Message):
    task: Name
    params: dict[str, JsonValue] = Field(default_factory=dict)
    params_digest: str | None = None  # of all the job's params, if `params` lacks some
    statistics: Statistics = Field(default_factory=dict)


def metadata(
    task: str, params: Mapping[str, Any], statistics: Mapping[str, Any] | None
) -> dict[str, str]:
    """Empty for a model that needs nothing but its task.

    Files are passed around, and the params of a task that we do not know may hold a secret.
    """
    if not (params or statistics):
        return {}
    told = {key: params[key] for key in params if task in _HARMLESS_TASKS or key == "classes"}
    notes = {"task": task, "params": told, "statistics": dict(statistics or {})}
    if len(told) < len(params):
        notes["params_digest"] = digest_of(params)
    return {KEY: json.dumps(notes, separators=(",", ":"))}


def digest_of(params: Mapping[str, Any]) -> str:
    """Enough to tell a fleet's jobs apart."""
    return hashlib.sha256(json.dumps(dict(params), sort_keys=True).encode()).hexdigest()[:8]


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
