"""A task's files as a zip archive. They come out as plain files, within one folder and a size."""

import io
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path

from emberfl_shared.errors import EmberError
from emberfl_shared.system.durable import write_durably
from emberfl_shared.wire.publications import is_plain_path

MAX_PACKED_BYTES, MAX_UNPACKED_BYTES, MAX_FILES = 5_000_000, 20_000_000, 1000
_REMEDY = "put data and weights in the devices' data folders"
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError, OverflowError)


def require_small(files: int, unpacked: int, packed: int = 0) -> None:
    if files > MAX_FILES:
        raise EmberError(f"a task may have at most {MAX_FILES:,} files; {_REMEDY}")
    if unpacked > MAX_UNPACKED_BYTES or packed > MAX_PACKED_BYTES:
        raise EmberError(
            f"a task may take at most {MAX_UNPACKED_BYTES // 10**6} MB, and "
            f"{MAX_PACKED_BYTES // 10**6} MB when compressed; {_REMEDY}"
        )


def pack(files: Mapping[str, bytes]) -> bytes:
    """The same files give the same bytes, whenever they were written."""
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, content in sorted(files.items()):
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
    check(packed := buffer.getvalue())
    return packed


def check(packed: bytes) -> None:
    for _ in _files(packed):
        pass


def unpack(packed: bytes, folder: Path) -> None:
    """Durably. Nothing is written of an archive that is refused."""
    check(packed)
    for name, content in _files(packed):
        write_durably(folder / name, content)


def _files(packed: bytes) -> Iterator[tuple[str, bytes]]:
    require_small(0, 0, len(packed))
    try:
        with zipfile.ZipFile(io.BytesIO(packed)) as archive:
            entries = archive.infolist()
            require_small(len(entries), sum(entry.file_size for entry in entries))
            for entry in entries:
                if not is_plain_path(name := entry.filename):
                    raise EmberError(f"the file {name!r} is hidden, or outside the task's folder")
                # zipfile inflates only as much as it is asked for, but unpacks other kinds whole.
                if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                    raise EmberError(f"the file {name!r} has a compression other than deflate")
                with archive.open(entry) as file:
                    yield name, file.read(entry.file_size)
    except _DAMAGE as error:
        raise EmberError(f"the archive is damaged: {error}") from None
