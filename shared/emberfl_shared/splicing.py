"""Makes one safetensors file out of the tensors of several, holding none of them in memory."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from emberfl_shared.errors import BadBlobError
from emberfl_shared.safetensors_header import (
    MAX_HEADER_BYTES,
    Header,
    header_length,
    read_header,
    write_header,
)

Source = Callable[[int], Iterable[bytes]]  # a safetensors file, from that offset on


class Spliced:
    """The bytes that `safetensors_chunks` would give, with the first source's metadata.

    `names` says for each tensor of the result what it is called in the sources. Of those that have
    it, the first counts.
    """

    def __init__(self, sources: Sequence[Source], names: Mapping[str, str]) -> None:
        headers = [header_of(source) for source in sources]
        found = {
            name: (source, header.length, entry)
            for source, header in reversed(list(zip(sources, headers, strict=True)))
            for name, entry in header.entries.items()
        }
        for lacking in sorted(set(names.values()) - found.keys()):
            raise BadBlobError(f"no part of the model has the tensor {lacking!r}")
        entries = {name: found[there][2] for name, there in names.items()}
        specs = {name: (entry.dtype, entry.shape) for name, entry in entries.items()}
        self._header, order = write_header(specs, headers[0].metadata)
        self._runs: list[tuple[Source, int, int]] = []
        for source, skip, entry in (found[names[name]] for name in order):
            start, end = (skip + offset for offset in entry.data_offsets)
            if self._runs and self._runs[-1][::2] == (source, start):  # One read serves both.
                start = self._runs.pop()[1]
            self._runs.append((source, start, end))
        self.length = len(self._header) + sum(end - start for _, start, end in self._runs)

    def stream(self, start: int = 0) -> Iterator[bytes]:
        yield self._header[start:]
        skip = max(start - len(self._header), 0)
        for source, first, end in self._runs:
            if first + skip < end:
                yield from between(source, first + skip, end)
            skip = max(skip - (end - first), 0)


def header_of(source: Source) -> Header:
    length = min(header_length(b"".join(between(source, 0, 8))), MAX_HEADER_BYTES)
    return read_header(b"".join(between(source, 0, length)))


def between(source: Source, start: int, end: int) -> Iterator[bytes]:
    for chunk in source(start):
        yield chunk[: end - start]
        start += len(chunk)
        if start >= end:
            return
    raise BadBlobError("the safetensors file is cut short")
