"""Cuts a stream of chunks anew."""

from collections.abc import Iterable, Iterator


def pieces_of(chunks: Iterable[bytes], sizes: Iterator[int]) -> Iterator[bytes]:
    """Cut a stream into pieces of these sizes. The last is always short, and may be empty."""
    parts: list[memoryview] = []
    wanted = next(sizes)
    for chunk in chunks:
        rest = memoryview(chunk)
        while len(rest) >= wanted:
            yield b"".join([*parts, rest[:wanted]])
            parts, rest, wanted = [], rest[wanted:], next(sizes)
        parts.append(rest)
        wanted -= len(rest)
    yield b"".join(parts)
