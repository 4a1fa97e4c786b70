"""Where uploads are kept: updates beside the models, and checkpoints in stores of their own."""

import hashlib
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import TypeVar

from emberfl_aggregator.store.blobs import BlobStore
from emberfl_shared.errors import BadBlobError

log = logging.getLogger(__name__)

T = TypeVar("T")
MAIN = ""
REST_SECONDS = 30.0  # for a store that has failed, so that not every upload waits for it


@dataclass(frozen=True)
class Piece:
    store: str
    key: str
    length: int


class Repositories:
    def __init__(self, main: BlobStore, for_checkpoints: Sequence[BlobStore]) -> None:
        self._apart = {store.title: store for store in for_checkpoints}
        self.stores = {MAIN: main, **self._apart}
        self._failed_at: dict[str, float] = {}
        self._quiet_until = 0.0

    def put(self, key: str, content: list[bytes], *, assignment: str, is_checkpoint: bool) -> Piece:
        """An assignment's checkpoints all go to the first store in its own order that works."""
        length = sum(map(len, content))
        if not (is_checkpoint and self._apart):
            self.stores[MAIN].put(key, content)
            return Piece(MAIN, key, length)

        def rank(name: str) -> tuple[bool, bytes]:
            return self._resting(name), hashlib.sha256(f"{assignment} {name}".encode()).digest()

        *others, last = sorted(self._apart, key=rank)
        for name in others:
            with suppress(OSError), self._watching(name) as store:
                store.put(key, content)
                return Piece(name, key, length)
        with self._watching(last) as store:
            store.put(key, content)
        return Piece(last, key, length)

    def stream(self, pieces: Sequence[Piece], start: int = 0) -> Iterator[bytes]:
        """A checkpoint store that fails has lost the piece; the main one is waited for."""
        for piece in pieces:
            if start < piece.length:
                try:
                    with self._watching(piece.store) as store:
                        yield from store.stream(piece.key, start)
                except OSError as error:
                    if piece.store == MAIN and not isinstance(error, FileNotFoundError):
                        raise
                    raise BadBlobError("a part of it is missing from the blob store") from None
            start = max(0, start - piece.length)

    def holds(self, piece: Piece) -> bool:
        if piece.store == MAIN:
            return self.stores[MAIN].size(piece.key) == piece.length
        with suppress(OSError), self._watching(piece.store) as store:
            return store.size(piece.key) == piece.length
        return False

    def tidy(self, name: str, act: Callable[[BlobStore], T]) -> T | None:
        """Nothing if the store is down: what cannot be deleted now is found by a later listing."""
        if not self._resting(name):
            try:
                with self._watching(name) as store:
                    return act(store)
            except FileNotFoundError:
                pass
            except OSError as error:
                if name == MAIN and time.monotonic() >= self._quiet_until:
                    self._quiet_until = time.monotonic() + REST_SECONDS
                    log.warning("cannot delete what is no longer needed: %s", error)
        return None

    def _resting(self, name: str) -> bool:
        return name in self._failed_at and time.monotonic() - self._failed_at[name] < REST_SECONDS

    @contextmanager
    def _watching(self, name: str) -> Iterator[BlobStore]:
        if name not in self.stores:
            raise FileNotFoundError(f"{name} is no longer a checkpoint store")
        try:
            yield self.stores[name]
        except OSError as error:
            if name != MAIN and not isinstance(error, FileNotFoundError):
                if not self._resting(name):
                    log.warning("the checkpoint store %s failed: %s", name, error)
                self._failed_at[name] = time.monotonic()
            raise


@dataclass(frozen=True)
class StoredBytes:
    """Blobs that read as one."""

    repositories: Repositories
    pieces: Sequence[Piece]

    @property
    def length(self) -> int:
        return sum(piece.length for piece in self.pieces)

    def stream(self, start: int = 0) -> Iterator[bytes]:
        return self.repositories.stream(self.pieces, start)
