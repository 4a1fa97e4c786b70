"""A round's first updates stay as they were decoded for screening, and are not decoded again."""

import threading
from collections.abc import Iterator

from emberfl_aggregator.decisions.merging.averaging import Update
from emberfl_shared.tensors import Array, Tensors

MOST_UPDATES, LARGEST_MODEL_BYTES = 2, 64 << 20


class HeldUpdates:
    """Of one round at a time, by an upload's SHA-256. Any of them may be missing."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._round: tuple[str, str | None] | None = None
        self._held: dict[str, Tensors | None] = {}  # None until the whole of it has been read

    def holding(self, job: str, base: str | None, sha256: str, update: Update) -> Update:
        """Passes the update on."""
        with self._lock:
            if self._round != (job, base):
                self._round, self._held = (job, base), {}
            if len(self._held) >= MOST_UPDATES:
                return update
            self._held[sha256] = None
            return _gathered(update, self._held, sha256)

    def take(self, job: str, base: str | None, sha256: str) -> Update | None:
        with self._lock:
            tensors = self._held.pop(sha256, None) if self._round == (job, base) else None
        return None if tensors is None else ((name, tensors.pop(name)) for name in list(tensors))

    def drop(self, job: str) -> None:
        with self._lock:
            if self._round and self._round[0] == job:
                self._round, self._held = None, {}


def _gathered(
    update: Update, held: dict[str, Tensors | None], sha256: str
) -> Iterator[tuple[str, Array]]:
    tensors: Tensors = {}
    for name, tensor in update:
        tensors[name] = tensor
        yield name, tensor
    held[sha256] = tensors
