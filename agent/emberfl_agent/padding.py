"""Pads a stream before it is sealed, so that its size does not tell how well it compressed."""

import struct
from collections.abc import Iterable, Iterator

from emberfl_shared.codec.records import RecordReader

LEAST_SLACK = 64 << 10
_LENGTH = struct.Struct("<I")


def padded(chunks: Iterable[bytes], raw_bytes: int) -> Iterator[bytes]:
    """To `raw_bytes` and some slack, which grows fourfold for as long as that is too little."""
    size, slack = _LENGTH.size, LEAST_SLACK + raw_bytes // 1000
    for chunk in filter(None, chunks):
        yield _LENGTH.pack(len(chunk))
        yield chunk
        size += _LENGTH.size + len(chunk)
    while raw_bytes + slack < size:
        slack *= 4
    whole, rest = divmod(raw_bytes + slack - size, LEAST_SLACK)
    yield bytes(_LENGTH.size + rest)
    yield from [bytes(LEAST_SLACK)] * whole


def unpadded(chunks: Iterable[bytes]) -> Iterator[bytes]:
    source = iter(chunks)
    reader = RecordReader(source)
    while length := _LENGTH.unpack(reader.take(_LENGTH.size))[0]:
        yield bytes(reader.take(length))
    for _ in source:  # A sealed stream is known to be whole only at its end.
        pass
