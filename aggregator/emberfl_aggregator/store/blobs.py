"""Immutable blobs in a folder, under keys such as `jobs/digits/models/<sha256>`."""

import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

from emberfl_shared.durable import UNFINISHED_PREFIX, read_chunks, write_durably


class BlobStore:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        for unfinished in folder.rglob(f"{UNFINISHED_PREFIX}*"):
            unfinished.unlink()

    def put(self, key: str, content: bytes | Iterable[bytes]) -> None:
        write_durably(self._folder / key, content)

    def get(self, key: str) -> bytes:
        return (self._folder / key).read_bytes()

    def stream(self, key: str, start: int = 0) -> Iterator[bytes]:
        return read_chunks(self._folder / key, start)

    def size(self, key: str) -> int | None:
        try:
            return (self._folder / key).stat().st_size
        except FileNotFoundError:
            return None

    def written_at(self, key: str) -> float:
        return (self._folder / key).stat().st_mtime

    def children(self, prefix: str) -> list[str]:
        """The names one level below `prefix`."""
        names = (path.name for path in (self._folder / prefix).glob("*"))
        return [name for name in names if not name.startswith(UNFINISHED_PREFIX)]

    def delete(self, key: str) -> None:
        """Remove a blob, or all those below a prefix."""
        path = self._folder / key
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink(missing_ok=True)
