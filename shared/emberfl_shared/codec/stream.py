"""Writing and reading a whole stream: magic, version, sizes, table, note, then each tensor."""

import struct
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from emberfl_shared.codec import methods
from emberfl_shared.codec.header import (
    MAX_ENTRIES,
    Entry,
    Method,
    matching,
    pack_table,
    unpack_table,
)
from emberfl_shared.codec.records import RecordReader, RecordWriter
from emberfl_shared.errors import BadBlobError
from emberfl_shared.lazy_tensors import LazyTensors
from emberfl_shared.tensors import Array, Tensors, packed, tensor_bytes
from emberfl_shared.wire.layout import MAX_MODEL_BYTES, Layout

MAGIC = b"EMBT"
VERSION = 1
MAX_TABLE_BYTES = 16 << 20
MAX_NOTE_BYTES = 64 << 20

_SIZES = struct.Struct("<III")  # tensors, bytes of the table, bytes of the note


def encode(
    tensors: Mapping[str, Array],
    base: Mapping[str, Array],
    *,
    quantise: Collection[str] = (),
    note: bytes = b"",
) -> Iterator[bytes]:
    """Encode the tensors as differences from `base`, exactly unless named in `quantise`.

    The arrays are read as the stream is consumed, so they must not change until it ends.
    """
    lossy = frozenset(quantise)
    planned = []
    for name in sorted(tensors):
        array = packed(tensors[name])
        tensor_bytes(array.dtype, array.shape)  # Write no shape that a decoder would refuse.
        reference = _base_for(base, name, array.dtype, array.shape)
        entry = methods.plan(name, array, reference, lossy=name in lossy)
        planned.append((entry, array, array if reference is None else reference))
    writer = RecordWriter()
    yield _head(writer, [entry for entry, _, _ in planned], note)
    for entry, array, reference in planned:
        if entry.method is Method.UNCHANGED:
            continue
        for pair in zip(methods.blocks(array), methods.blocks(reference), strict=True):
            yield b"".join(writer.record(plane.data) for plane in methods.to_planes(entry, *pair))


def encode_lazily(tensors: LazyTensors) -> Iterator[bytes]:
    """What `encode` gives with no base, holding one block at a time."""
    entries = [Entry(name, t.dtype, t.shape, Method.WHOLE) for name, t in sorted(tensors.items())]
    writer = RecordWriter()
    yield _head(writer, entries, b"")
    for entry in entries:
        for block in tensors[entry.name].blocks(methods.BLOCK_VALUES):
            planes = methods.to_planes(entry, block, block)
            yield b"".join(writer.record(plane.data) for plane in planes)


def _head(writer: RecordWriter, entries: list[Entry], note: bytes) -> bytes:
    table = pack_table(entries)
    sizes = (len(entries), len(table), len(note))
    _check_sizes(*sizes)
    records = map(writer.record, (_SIZES.pack(*sizes), table, note))
    return b"".join((MAGIC, bytes([VERSION]), *records))


class Decoder:
    """Reads and checks the header at once, and the tensors as they are asked for.

    `max_bytes` limits the decoded size of the tensors. Whatever is wrong with a stream raises
    BadBlobError, so act on the tensors only after the last has been read.
    """

    def __init__(
        self,
        chunks: Iterable[bytes],
        base: Mapping[str, Array],
        *,
        expect: Layout | None = None,
        max_bytes: int = MAX_MODEL_BYTES,
    ) -> None:
        self._base = base
        self._reader = reader = RecordReader(chunks)
        if reader.take(len(MAGIC)) != MAGIC:
            raise BadBlobError("these bytes are not an emberfl tensor stream")
        if (version := reader.take(1)[0]) != VERSION:
            raise BadBlobError(
                f"the tensor stream has format version {version}; this emberfl reads {VERSION}"
            )
        count, table_size, note_size = _SIZES.unpack(reader.record(_SIZES.size))
        _check_sizes(count, table_size, note_size)
        entries = unpack_table(bytes(reader.record(table_size)), count)
        self._entries = list(entries if expect is None else matching(entries, expect))
        total = sum(tensor_bytes(entry.dtype, entry.shape) for entry in self._entries)
        if total > max_bytes:
            raise BadBlobError(f"the tensors take {total:,} bytes; the limit is {max_bytes:,}")
        for entry in self._entries:
            methods.check_method(entry)
        self.note = bytes(reader.record(note_size))

    def tensors(self) -> Iterator[tuple[str, Array]]:
        """Each tensor once, by sorted name. An unchanged one is the base's own object."""
        for entry in self._entries:
            yield entry.name, self._tensor(entry)
        self._reader.expect_end()

    def _tensor(self, entry: Entry) -> Array:
        reference = self._checked_base(entry) if entry.method.needs_base else None
        if entry.method is Method.UNCHANGED:
            return self._base[entry.name]
        array = np.empty(entry.shape, entry.dtype)
        base_blocks = methods.blocks(array if reference is None else reference)
        for block, base_block in zip(methods.blocks(array), base_blocks, strict=True):
            planes = [
                np.frombuffer(self._reader.record(block.size), np.uint8)
                for _ in range(methods.plane_count(entry))
            ]
            methods.from_planes(entry, planes, base_block, out=block)
        return array

    def _checked_base(self, entry: Entry) -> Array:
        reference = _base_for(self._base, entry.name, entry.dtype, entry.shape)
        if reference is None or methods.checksum(reference) != entry.base_checksum:
            raise BadBlobError(f"tensor {entry.name!r} was encoded against another base model")
        return reference


def decode(
    chunks: Iterable[bytes], base: Mapping[str, Array], *, expect: Layout | None = None
) -> Tensors:
    return dict(Decoder(chunks, base, expect=expect).tensors())


def _base_for(
    base: Mapping[str, Array], name: str, dtype: np.dtype[Any], shape: tuple[int, ...]
) -> Array | None:
    if name not in base:
        return None
    reference = packed(base[name])
    return reference if (reference.dtype, reference.shape) == (dtype, shape) else None


def _check_sizes(count: int, table_size: int, note_size: int) -> None:
    for what, size, limit in (
        ("tensors", count, MAX_ENTRIES),
        ("bytes of names and shapes", table_size, MAX_TABLE_BYTES),
        ("bytes of note", note_size, MAX_NOTE_BYTES),
    ):
        if size > limit:
            raise BadBlobError(f"the tensor stream has {size:,} {what}; the limit is {limit:,}")
