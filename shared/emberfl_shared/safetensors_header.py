"""The header of a safetensors file. It needs no NumPy, so the daemon may use it."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, NamedTuple

from pydantic import Field, StrictInt, TypeAdapter, ValidationError

from emberfl_shared.errors import BadBlobError
from emberfl_shared.fields import Label, Message

MAX_DIMENSIONS = 16
MAX_HEADER_BYTES = 16 << 20
_METADATA_KEY = "__metadata__"
_ITEM_BYTES = {
    **{f"{kind}{bits}": bits // 8 for kind in "UI" for bits in (8, 16, 32, 64)},
    "BOOL": 1,
    "F16": 2,
    "BF16": 2,
    "F32": 4,
    "F64": 8,
    "C64": 8,
}

_Size = Annotated[StrictInt, Field(ge=0)]
_JSON = TypeAdapter(dict[str, Any])


class Entry(Message):
    dtype: Label  # the format's own code, such as F32
    shape: Annotated[tuple[_Size, ...], Field(max_length=MAX_DIMENSIONS)]
    data_offsets: tuple[_Size, _Size]


class Header(NamedTuple):
    entries: dict[str, Entry]
    metadata: dict[str, str]
    length: int  # The entries' offsets count from here.


def write_header(
    tensors: Mapping[str, tuple[str, Sequence[int]]], metadata: Mapping[str, str] | None = None
) -> tuple[bytes, list[str]]:
    """For each name's code and shape: the header, and the order in which the tensors follow it.

    The safetensors package does not promise the same bytes from one version to the next, so it is
    written here. Wide types come first, which keeps every tensor aligned.
    """
    if _METADATA_KEY in tensors:
        raise BadBlobError(f"safetensors reserves the name {_METADATA_KEY!r}; rename that tensor")
    names = sorted(tensors, key=lambda name: (-_item_bytes(name, tensors[name][0]), name))
    entries: dict[str, object] = {_METADATA_KEY: dict(sorted(metadata.items()))} if metadata else {}
    offset = 0
    for name in names:
        code, shape = tensors[name]
        end = offset + math.prod(shape) * _ITEM_BYTES[code]
        entries[name] = {"dtype": code, "shape": shape, "data_offsets": (offset, end)}
        offset = end
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    return len(header).to_bytes(8, "little") + header, names


def header_length(content: bytes | memoryview) -> int:
    """From a file's first 8 bytes."""
    return 8 + int.from_bytes(content[:8], "little")


def read_header(content: bytes | memoryview) -> Header:
    """From a file, or from as much of it as `header_length` says."""
    length = header_length(content)
    if length > min(len(content), MAX_HEADER_BYTES):
        raise BadBlobError("not a safetensors file: its header is cut short or too large")
    try:
        header = _JSON.validate_json(bytes(content[8:length]))
        notes = header.pop(_METADATA_KEY, None)
        entries = {name: Entry.model_validate(entry) for name, entry in header.items()}
    except ValidationError as error:
        raise BadBlobError(f"not a safetensors file: {error.errors()[0]['msg']}") from error
    texts = notes.items() if isinstance(notes, dict) else ()
    return Header(entries, {key: text for key, text in texts if isinstance(text, str)}, length)


def _item_bytes(name: str, code: str) -> int:
    if code not in _ITEM_BYTES:
        raise BadBlobError(f"tensor {name!r} has the unsupported type {code!r}")
    return _ITEM_BYTES[code]
