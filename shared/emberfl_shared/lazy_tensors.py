"""Tensors that are read a block at a time, so that a model need not fit in memory."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, BinaryIO

import numpy as np

from emberfl_shared.safetensors_header import write_header
from emberfl_shared.splicing import Source, between, header_of
from emberfl_shared.system.durable import READ_BYTES, Chunk
from emberfl_shared.tensors import Array, code_of, packed, places_in, raw_bytes

_BLOCK_VALUES = 1 << 18


@dataclass(frozen=True, eq=False)
class LazyTensor:
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    chunks: Callable[[], Iterable[Chunk]]  # its bytes, cut anywhere

    def blocks(self, values: int = _BLOCK_VALUES) -> Iterator[Array]:
        """Flat, and all but the last of that length."""
        size, pending = values * self.dtype.itemsize, bytearray()
        for chunk in self.chunks():
            pending += chunk
            while len(pending) >= size:
                yield np.frombuffer(pending[:size], self.dtype)
                del pending[:size]
        if pending:
            yield np.frombuffer(pending, self.dtype)

    def load(self) -> Array:
        return np.frombuffer(b"".join(self.chunks()), self.dtype).reshape(self.shape)

    def astype(self, dtype: np.dtype[Any]) -> "LazyTensor":
        if dtype == self.dtype:
            return self
        return LazyTensor(
            dtype, self.shape, lambda: (raw_bytes(block.astype(dtype)) for block in self.blocks())
        )


LazyTensors = Mapping[str, LazyTensor]


def lazy(array: Array) -> LazyTensor:
    array = packed(array)
    content = raw_bytes(array)
    starts = range(0, len(content), READ_BYTES)
    return LazyTensor(
        array.dtype, array.shape, lambda: (content[at : at + READ_BYTES] for at in starts)
    )


def spilled(array: Array, scratch: BinaryIO) -> LazyTensor:
    """Appends it to a file, which must stay open for as long as the tensor is read."""
    array = packed(array)
    start = scratch.seek(0, 2)
    scratch.write(raw_bytes(array))
    source = partial(read_from, scratch)
    return _part_of(source, array.dtype, array.shape, start, start + array.nbytes)


def read_from(file: BinaryIO, start: int) -> Iterator[bytes]:
    """Several readers may take turns at one file."""
    while file.seek(start) == start and (chunk := file.read(READ_BYTES)):
        start += len(chunk)
        yield chunk


def tensors_in(source: Source, length: int) -> tuple[LazyTensors, dict[str, str]]:
    """Those of a safetensors file of that length, and its metadata."""
    header = header_of(source)
    places = places_in(header, length)
    return {name: _part_of(source, *place) for name, place in places.items()}, header.metadata


def file_of(tensors: LazyTensors, metadata: Mapping[str, str] | None = None) -> Iterator[Chunk]:
    """The bytes that `safetensors_chunks` would give."""
    specs = {name: (code_of(tensor.dtype), tensor.shape) for name, tensor in tensors.items()}
    header, names = write_header(specs, metadata)
    yield header
    for name in names:
        yield from tensors[name].chunks()


def _part_of(
    source: Source, dtype: np.dtype[Any], shape: tuple[int, ...], start: int, end: int
) -> LazyTensor:
    return LazyTensor(dtype, shape, partial(between, source, start, end) if start < end else list)
