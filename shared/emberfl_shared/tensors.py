"""Named NumPy arrays, and the one safetensors file that stands for each set of them."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from emberfl_shared.errors import BadBlobError
from emberfl_shared.safetensors_header import MAX_DIMENSIONS as MAX_DIMENSIONS
from emberfl_shared.safetensors_header import Header, read_header, write_header
from emberfl_shared.wire.layout import Layout

Array = NDArray[Any]
Tensors = dict[str, Array]

_CHUNK_BYTES = 1 << 20
_BFLOAT16 = np.dtype(ml_dtypes.bfloat16)

_DTYPE_OF_CODE: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype(np.bool_),
    **{f"U{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"I{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"F{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    "BF16": _BFLOAT16,
    "C64": np.dtype(np.complex64),
}
_CODE_OF_DTYPE = {dtype: code for code, dtype in _DTYPE_OF_CODE.items()}
_DTYPE_OF_NAME = {dtype.name: dtype for dtype in _CODE_OF_DTYPE}


def dtype_named(name: str) -> np.dtype[Any]:
    if name not in _DTYPE_OF_NAME:
        raise BadBlobError(
            f"tensors of type {name!r} are not supported; use one of {', '.join(_DTYPE_OF_NAME)}"
        )
    return _DTYPE_OF_NAME[name]


def code_of(dtype: np.dtype[Any]) -> str:
    """What safetensors calls it."""
    return _CODE_OF_DTYPE[dtype]


def is_float(array_or_dtype: Array | np.dtype[Any]) -> bool:
    """True for real floating-point types, including bfloat16, which NumPy does not count."""
    dtype = np.dtype(getattr(array_or_dtype, "dtype", array_or_dtype))
    return dtype.kind == "f" or dtype == _BFLOAT16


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
    dtype = array.dtype if array.dtype in _CODE_OF_DTYPE else dtype_named(array.dtype.name)
    return np.asarray(array, dtype, order="C")  # ascontiguousarray would turn 0-dim into 1-dim


def raw_bytes(array: Array) -> memoryview:
    return packed(array).reshape(-1).view(np.uint8).data


def to_safetensors(tensors: Mapping[str, Array]) -> bytes:
    return b"".join(safetensors_chunks(tensors))


def safetensors_chunks(
    tensors: Mapping[str, Array], metadata: Mapping[str, str] | None = None
) -> Iterator[memoryview]:
    """The same tensors always give the same bytes, whose SHA-256 is a model's identity."""
    arrays = {name: packed(array) for name, array in tensors.items()}
    specs = {name: (_CODE_OF_DTYPE[array.dtype], array.shape) for name, array in arrays.items()}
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
        dtype = _DTYPE_OF_CODE.get(entry.dtype)
        if dtype is None:
            raise BadBlobError(f"tensor {name!r} has the unsupported type {entry.dtype!r}")
        end = offset + tensor_bytes(dtype, entry.shape)
        if entry.data_offsets != (offset, end) or header.length + end > length:
            raise BadBlobError(f"the safetensors file is cut short or damaged at tensor {name!r}")
        places[name] = (dtype, entry.shape, header.length + offset, header.length + end)
        offset = end
    if header.length + offset != length:
        raise BadBlobError("the safetensors file has extra bytes after its last tensor")
    return dict(sorted(places.items()))
