"""The sparse differences that lead from each of a job's models to the next.

They outlast the models, so that a device that has missed rounds can catch up by a chain of them.
They only save bytes: without them it fetches the whole model.
"""

import re
import zlib
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import NamedTuple

from emberfl_aggregator.store.blobs import BlobStore, read
from emberfl_aggregator.store.repositories import MAIN, Piece
from emberfl_shared.updates.catalog import LONGEST_CHAIN, WHOLE_MODEL_RATIO

# The name says all, so that one listing finds any chain.
_NAME = re.compile(r"([0-9a-f]{64})-from-([0-9a-f]{64})-(\d+)-([0-9a-f]{8})")


class _Link(NamedTuple):
    model: str
    base: str
    checksum: int
    piece: Piece


class Differences:
    def __init__(self, blobs: BlobStore) -> None:
        self._blobs = blobs

    def save(self, job: str, model: str, base: str, content: bytes) -> None:
        name = f"{model}-from-{base}-{len(content)}-{zlib.crc32(content):08x}"
        self._blobs.put(f"{differences_folder(job)}/{name}", content)

    def chain(self, job: str, model: str, base: str, model_bytes: int) -> list[Piece] | None:
        """None if there is none, or if the whole model is smaller."""
        pieces = []
        for link in _leading_to(model, self._links(job), model_bytes):
            pieces.append(link.piece)
            if link.base == base:
                # The download of one that is cut short would break, and be tried for ever.
                is_whole = all(self._blobs.size(piece.key) == piece.length for piece in pieces)
                return pieces[::-1] if is_whole else None
        return None

    def unneeded(self, job: str, downloadable: Collection[str], model_bytes: int) -> list[str]:
        """The keys of those that are in no chain to these models."""
        links = self._links(job)
        used = {link for model in downloadable for link in _leading_to(model, links, model_bytes)}
        return [link.piece.key for link in links if link not in used]

    def drop_damaged(self, job: str) -> None:
        for link in self._links(job):
            with suppress(FileNotFoundError):
                if zlib.crc32(read(self._blobs, link.piece.key)) != link.checksum:
                    self._blobs.delete(link.piece.key)

    def _links(self, job: str) -> list[_Link]:
        folder = differences_folder(job)
        names = filter(None, map(_NAME.fullmatch, sorted(self._blobs.children(folder))))
        return [
            _Link(n[1], n[2], int(n[4], 16), Piece(MAIN, f"{folder}/{n[0]}", int(n[3])))
            for n in names
        ]


def differences_folder(job: str) -> str:
    return f"jobs/{job}/differences"


def _leading_to(model: str, links: list[_Link], model_bytes: int) -> Iterator[_Link]:
    """Newest first, for as long as they are smaller than the whole model."""
    into, room = {link.model: link for link in links}, WHOLE_MODEL_RATIO * model_bytes
    for count in range(LONGEST_CHAIN):
        if (link := into.pop(model, None)) is None:
            return
        room -= link.piece.length
        if count and room < 0:
            return
        yield link
        model = link.base
