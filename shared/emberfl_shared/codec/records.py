"""Compressed, checksummed records: what a stream is made of after its magic and version.

The reader always knows how long a record must be once it is decompressed, so no stream can make
it allocate more. Each checksum runs on from the one before, which pins the order as well.
"""

import struct
from collections.abc import Iterable

import zstandard
from zlib_ng import zlib_ng  # The same CRC-32 as zlib's, several times as fast.

from emberfl_shared.errors import BadBlobError

_U32 = struct.Struct("<I")

# Byte planes hold skewed noise and runs of zeros. Entropy coding does the work, so the search for
# matches is cut to the least that still finds the runs.
_PARAMETERS = zstandard.ZstdCompressionParameters.from_level(1, hash_log=6, min_match=7)


class RecordWriter:
    def __init__(self) -> None:
        self._compressor = zstandard.ZstdCompressor(compression_params=_PARAMETERS)
        self._checksum = 0

    def record(self, content: bytes | memoryview) -> bytes:
        frame = self._compressor.compress(content)
        body = frame if len(frame) < len(content) else content
        self._checksum = zlib_ng.crc32(body, self._checksum)
        return b"".join((_U32.pack(len(body)), body, _U32.pack(self._checksum)))


class RecordReader:
    def __init__(self, chunks: Iterable[bytes]) -> None:
        self._chunks = filter(None, chunks)
        self._unread = memoryview(b"")
        self._decompressor = zstandard.ZstdDecompressor()
        self._checksum = 0

    def take(self, size: int) -> bytes | memoryview:
        """The next `size` bytes of the stream, as they are."""
        parts = []
        while size > len(self._unread):
            parts.append(self._unread)
            size -= len(self._unread)
            self._unread = memoryview(next(self._chunks, b""))
            if not self._unread:
                raise BadBlobError("the tensor stream is cut short")
        last, self._unread = self._unread[:size], self._unread[size:]
        return b"".join([*parts, last]) if parts else last

    def record(self, size: int) -> bytes | memoryview:
        """The content of the next record, which must be `size` bytes long."""
        (stored,) = _U32.unpack(self.take(_U32.size))
        if stored > size:
            raise BadBlobError("the tensor stream is damaged: a record is too long")
        framed = memoryview(self.take(stored + _U32.size))
        body = framed[:stored]
        self._checksum = zlib_ng.crc32(body, self._checksum)
        if framed[stored:] != _U32.pack(self._checksum):
            raise BadBlobError("the tensor stream is damaged: a checksum does not match")
        return body if stored == size else self._decompress(body, size)

    def expect_end(self) -> None:
        if self._unread or any(self._chunks):
            raise BadBlobError("the tensor stream has extra bytes after its end")

    def _decompress(self, frame: memoryview, size: int) -> bytes:
        try:
            # zstandard allocates whatever a frame declares, even past its max_output_size.
            if zstandard.frame_content_size(frame) != size:
                raise BadBlobError(
                    f"the tensor stream is damaged: a record does not expand to {size} bytes"
                )
            return self._decompressor.decompress(frame, allow_extra_data=False)
        except zstandard.ZstdError as error:
            raise BadBlobError(f"the tensor stream is damaged: {error}") from error
