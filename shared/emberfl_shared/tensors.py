"""Named NumPy arrays, and the one safetensors file that stands for each set of them."""

import importlib
import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from emberfl_shared.errors import BadBlobError
from emberfl_shared.safetensors_header import MAX_DIMENSIONS as MAX_DIMENSIONS
from emberfl_shared.safetensors_header import Header, read_header, write_header
from emberfl_shared.wire.layout import Layout

Array = NDArray[Any]
Tensors = dict[str, Array]

_CHUNK_BYTES = 1 << 20

_NAME_OF_CODE = {
    "BOOL": "bool",
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
    "C64": "complex64",
}
_CODE_OF_NAME = {name: code for code, name in _NAME_OF_CODE.items()}


@cache
def dtype_named(name: str) -> np.dtype[Any]:
    if name not in _CODE_OF_NAME:
        raise BadBlobError(
            f"tensors of type {name!r} are not supported; use one of {', '.join(_CODE_OF_NAME)}"
        )
    return np.dtype(_ml_dtypes().bfloat16 if name == "bfloat16" else name)


@cache
def code_of(dtype: np.dtype[Any]) -> str:
    """What safetensors calls it."""
    return _CODE_OF_NAME[dtype.name]


def is_bfloat16(dtype: np.dtype[Any]) -> bool:
    return dtype.type.__name__ == "bfloat16"


def is_float(array_or_dtype: Array | np.dtype[Any]) -> bool:
    """True for real floating-point types, including bfloat16, which NumPy does not count."""
    dtype = np.dtype(getattr(array_or_dtype, "dtype", array_or_dtype))
    return dtype.kind == "f" or is_bfloat16(dtype)


def finfo(dtype: np.dtype[Any]) -> Any:
    """Like np.finfo, which does not know bfloat16."""
    return (_ml_dtypes() if is_bfloat16(dtype) else np).finfo(dtype)


def _ml_dtypes() -> Any:
    """Most models do without it, and it takes longer to import than NumPy."""
    return importlib.import_module("ml_dtypes")


@cache
def _native(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return dtype_named(dtype.name)


def layout_bytes(layout: Layout) -> int:
    """The raw size of these tensors. A tied tensor counts once."""
    return sum(
        tensor_bytes(dtype_named(spec.dtype), spec.shape)
        for spec in layout.values()
        if spec.tied_to is None
    )


def tensor_bytes(dtype: np.dtype[Any], shape: Sequence[int]) -> int:
    """The raw size of a tensor. Refuses a shape that no array could have."""
    # NumPy refuses huge dimensions even when a zero beside them leaves the array empty.
    if len(shape) > MAX_DIMENSIONS or math.prod(filter(None, shape)) >= 1 << 59:
        raise BadBlobError(f"a tensor cannot have the shape {tuple(shape)}")
    return math.prod(shape) * dtype.itemsize


def packed(array: Array) -> Array:
    """The array in C order and native byte order. It is copied only if it was not."""
    # ascontiguousarray would turn 0-dim into 1-dim
    return np.asarray(array, _native(array.dtype), order="C")


def raw_bytes(array: Array) -> memoryview:
    return packed(array).reshape(-1).view(np.uint8).data


def to_safetensors(tensors: Mapping[str, Array]) -> bytes:
    return b"".join(safetensors_chunks(tensors))


def safetensors_chunks(
    tensors: Mapping[str, Array], metadata: Mapping[str, str] | None = None
) -> Iterator[memoryview]:
    """The same tensors always give the same bytes, whose SHA-256 is a model's identity."""
    arrays = {name: packed(array) for name, array in tensors.items()}
    specs = {name: (code_of(array.dtype), array.shape) for name, array in arrays.items()}
    header, names = write_header(specs, metadata)
    yield memoryview(header)
    for name in names:
        payload = raw_bytes(arrays[name])
        yield from (payload[at : at + _CHUNK_BYTES] for at in range(0, len(payload), _CHUNK_BYTES))


def from_safetensors(content: bytes | memoryview) -> Tensors:
    """The tensors by sorted name, as read-only views of `content`: nothing is copied."""
    data = np.frombuffer(content, np.uint8)
    places = places_in(read_header(content), data.size)
    return {
        name: data[start:end].view(dtype).reshape(shape)
        for name, (dtype, shape, start, end) in places.items()
    }


def places_in(
    header: Header, length: int
) -> dict[str, tuple[np.dtype[Any], tuple[int, ...], int, int]]:
    """By sorted name, each tensor's type, shape, start and end in a file of that length."""
    places, offset = {}, 0
    for name, entry in sorted(header.entries.items(), key=lambda item: item[1].data_offsets):
        if entry.dtype not in _NAME_OF_CODE:
            raise BadBlobError(f"tensor {name!r} has the unsupported type {entry.dtype!r}")
        dtype = dtype_named(_NAME_OF_CODE[entry.dtype])
        end = offset + tensor_bytes(dtype, entry.shape)
        if entry.data_offsets != (offset, end) or header.length + end > length:
            raise BadBlobError(f"the safetensors file is cut short or damaged at tensor {name!r}")
        places[name] = (dtype, entry.shape, header.length + offset, header.length + end)
        offset = end
    if header.length + offset != length:
        raise BadBlobError("the safetensors file has extra bytes after its last tensor")
    return dict(sorted(places.items()))
