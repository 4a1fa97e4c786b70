"""The outputs of a job's frozen front, in one SQLite file of the spool. Needs no torch.

It is disposable, so nothing is synced: what is missing, torn or cannot be written is computed.
"""

import logging
import shutil
import sqlite3
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from emberfl_agent.storage.mounts import is_in_memory
from emberfl_shared.system.durable import make_folder

IN_MEMORY_MEGABYTES = 32  # the most that a spool in memory gives to it
_PAGE_BYTES = 4096
_ROW_BYTES = 128  # a key twice, a checksum, and SQLite's own
_SET_UP = """
PRAGMA journal_mode = MEMORY; PRAGMA synchronous = OFF;
CREATE TABLE IF NOT EXISTS outputs (key BLOB UNIQUE, checksum INTEGER, content BLOB);
"""
log = logging.getLogger(__name__)


def stores_in(spool: Path) -> list[Path]:
    """Each is named after its job."""
    return list((spool / "fronts").glob("*"))


class FrontStore:
    """When it is full, the oldest outputs go. All jobs' stores share the `megabytes`."""

    def __init__(self, spool: Path, job: str, megabytes: int) -> None:
        self.path, self._spool = spool / "fronts" / job, spool
        most = min(megabytes, IN_MEMORY_MEGABYTES) if is_in_memory(spool) else megabytes
        self._budget = most << 20

    def has_room(self, outputs: int, each_bytes: int) -> bool:
        return outputs * _on_disk(each_bytes) <= self._budget

    def get(self, keys: Sequence[bytes]) -> dict[bytes, bytes]:
        """Those that are there, and whole."""
        found, query = {}, "SELECT checksum, CAST(content AS BLOB) FROM outputs WHERE key = ?"
        with self._disposable(), self._opened() as database:
            for key in keys:
                for checksum, content in database.execute(query, [key]):
                    if content and checksum == _checksum(key, content):
                        found[key] = content
        return found

    def put(self, outputs: Mapping[bytes, bytes]) -> None:
        needed = sum(_on_disk(len(content)) for content in outputs.values())
        if not 0 < needed <= self._budget:
            return
        with self._disposable():
            self._drop_other_jobs(needed)
            with self._opened() as database:
                # Checkpoints matter more, so as much as the budget is left free for them.
                can_grow = shutil.disk_usage(self._spool).free > self._budget
                room = self._budget if can_grow else min(self._budget, self.path.stat().st_size)
                while _used(database) + needed > room:
                    oldest = "DELETE FROM outputs WHERE rowid = (SELECT min(rowid) FROM outputs)"
                    if not database.execute(oldest).rowcount:
                        return
                rows = ((key, _checksum(key, content), content) for key, content in outputs.items())
                database.executemany("INSERT OR REPLACE INTO outputs VALUES (?, ?, ?)", rows)

    def _drop_other_jobs(self, needed: int) -> None:
        """Also this job's own, if it is from before the budget was lowered."""
        stats = {path: path.stat() for path in stores_in(self._spool)}
        if (own := stats.pop(self.path, None)) and own.st_size > self._budget + 16 * _PAGE_BYTES:
            self.path.unlink()
            own = None
        room = self._budget - needed - (own.st_size if own else 0)
        for path in sorted(stats, key=lambda path: -stats[path].st_mtime_ns):
            room -= stats[path].st_size
            if room < 0:
                path.unlink()

    @contextmanager
    def _opened(self) -> Iterator[sqlite3.Connection]:
        """Anew each time, as the daemon may have deleted it."""
        if not self.path.exists():
            make_folder(self.path.parent)
            self.path.touch(mode=0o600)
        with closing(sqlite3.connect(self.path, timeout=0)) as database:
            database.executescript(_SET_UP)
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


def _used(database: sqlite3.Connection) -> int:
    query = "SELECT (page_count - freelist_count) * page_size FROM pragma_page_count, "
    query += "pragma_freelist_count, pragma_page_size"
    return int(database.execute(query).fetchone()[0])


def _checksum(key: bytes, content: bytes) -> int:
    return zlib.crc32(content, zlib.crc32(key))
