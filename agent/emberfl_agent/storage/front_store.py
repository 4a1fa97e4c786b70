"""The outputs of a job's frozen front, in one SQLite file of the spool. Needs no torch.

It is disposable, so nothing is synced: what is missing, torn or cannot be written is computed.
It only grows, until it is dropped whole. Making room output by output would have data that does not
fit written anew at every step, which wears a card out.
"""

import logging
import math
import shutil
import sqlite3
import time
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from emberfl_agent.storage.mounts import is_in_memory
from emberfl_shared.system.durable import make_folder

IN_MEMORY_MEGABYTES = 32  # the most that a spool in memory gives to it
FULL_HOURS = 24  # Before that age, a store does not give way to other outputs.
LIFE_HOURS = 7 * 24  # so that the outputs of deleted samples go, though their job never ends
_PAGE_BYTES = 4096
_EMPTY_BYTES = 4 * _PAGE_BYTES
_USER_VERSION = slice(60, 64)  # of SQLite's header: when the store began, in minutes since 1970
_ROW_BYTES = 128  # a key twice, a checksum, and SQLite's own
_SET_UP = """
PRAGMA journal_mode = MEMORY; PRAGMA synchronous = OFF;
CREATE TABLE IF NOT EXISTS outputs (key BLOB UNIQUE, checksum INTEGER, content BLOB);
"""
log = logging.getLogger(__name__)


def stores_in(spool: Path) -> list[Path]:
    """Each is named after its job."""
    return list((spool / "fronts").glob("*"))


def drop_stores(spool: Path, from_hours: float = 0) -> None:
    """Those that are at least so old."""
    for path in stores_in(spool):
        if _hours_old(path) >= from_hours:
            with suppress(OSError):
                path.unlink()


class FrontStore:
    """All jobs' stores share the `megabytes`."""

    def __init__(self, spool: Path, job: str, megabytes: int) -> None:
        self.path, self._spool = spool / "fronts" / job, spool
        most = min(megabytes, IN_MEMORY_MEGABYTES) if is_in_memory(spool) else megabytes
        self._budget = most << 20

    def has_room(self, outputs: int, each_bytes: int) -> bool:
        return outputs * _on_disk(each_bytes) + _EMPTY_BYTES <= self._budget

    def get(self, keys: Sequence[bytes]) -> dict[bytes, bytes]:
        """Those that are there, and whole."""
        if not self.path.exists():
            return {}
        found, query = {}, "SELECT checksum, CAST(content AS BLOB) FROM outputs WHERE key = ?"
        with self._disposable(), self._opened() as database:
            for key in keys:
                for checksum, content in database.execute(query, [key]):
                    if content and checksum == _checksum(key, content):
                        found[key] = content
        return found

    def put(self, outputs: Mapping[bytes, bytes]) -> None:
        """Unless there is no room for them."""
        needed = sum(_on_disk(len(content)) for content in outputs.values())
        with self._disposable():
            if needed and self._make_room(needed + _EMPTY_BYTES):
                rows = ((key, _checksum(key, content), content) for key, content in outputs.items())
                with self._opened() as database:
                    database.executemany("INSERT OR REPLACE INTO outputs VALUES (?, ?, ?)", rows)

    def _make_room(self, needed: int) -> bool:
        # Checkpoints matter more, so as much as the budget is left free for them.
        if needed > self._budget or shutil.disk_usage(self._spool).free < self._budget:
            return False
        sizes = {path: path.stat().st_size for path in stores_in(self._spool)}
        for path in sorted(sizes, key=lambda path: (path == self.path, path)):
            used = sum(sizes.values())
            if used + needed <= self._budget:
                break
            if used > self._budget or _hours_old(path) >= FULL_HOURS:  # It may have been lowered.
                path.unlink()
                del sizes[path]
        return sum(sizes.values()) + needed <= self._budget

    @contextmanager
    def _opened(self) -> Iterator[sqlite3.Connection]:
        """Anew each time, as the daemon may have deleted it."""
        if not self.path.exists():
            make_folder(self.path.parent)
            self.path.touch(mode=0o600)
        with closing(sqlite3.connect(self.path, timeout=0)) as database:
            database.executescript(_SET_UP)
            if database.execute("PRAGMA user_version").fetchone() == (0,):
                database.execute(f"PRAGMA user_version = {int(time.time() / 60)}")
            with database:
                yield database

    @contextmanager
    def _disposable(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError, UnicodeError) as error:
            log.debug("Dropping the cache %s: %s", self.path, error)
            with suppress(OSError):
                self.path.unlink()


def _on_disk(content_bytes: int) -> int:
    """Rows that are smaller than a page share one, and a larger one may waste most of one."""
    size = content_bytes + _ROW_BYTES
    return _PAGE_BYTES // (_PAGE_BYTES // size) if size <= _PAGE_BYTES else size + _PAGE_BYTES


def _hours_old(path: Path) -> float:
    """Old if it is damaged, or if the clock has been set far back."""
    try:
        with path.open("rb") as file:
            header = file.read(_USER_VERSION.stop)  # SQLite would lock the trainer out.
    except OSError:
        return math.inf
    return abs(time.time() / 60 - int.from_bytes(header[_USER_VERSION], "big")) / 60


def _checksum(key: bytes, content: bytes) -> int:
    return zlib.crc32(content, zlib.crc32(key))
