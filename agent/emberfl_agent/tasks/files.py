"""Finds the files in a data folder, and names those that cannot be used. Needs no torch."""

import hashlib
import logging
import os
from collections import defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from emberfl_shared.text import printable

TRAINING_NAMES = ("train", "training")
HELD_OUT_NAMES = ("test", "testing", "val", "valid", "validation")
MAX_NAMED = 50  # for each cause

log = logging.getLogger(__name__)
_named: defaultdict[str, set[str]] = defaultdict(set)


class File(NamedTuple):
    name: str  # under the data folder, with `/`
    version: tuple[int, int, int]  # size, and times of the last write and change


def skipping(what: object, cause: str, detail: object = "") -> None:
    """Say once in the life of this process that something is left out."""
    named, where = _named[cause], str(what)
    if where in named or len(named) > MAX_NAMED:
        return
    named.add(where)
    if len(named) > MAX_NAMED:
        where, detail = "more, which are not named", ""
    log.warning("%s", printable(f"Skipping {where}: {cause}" + (f" ({detail})" if detail else "")))


def chance(purpose: str, name: str) -> float:
    """A number from 0 to 1 that is the same for ever, and on every device."""
    digest = hashlib.blake2b(os.fsencode(f"{purpose}/{name}"), digest_size=6).digest()
    return int.from_bytes(digest, "big") / 2**48


def version_of(stat: os.stat_result) -> tuple[int, int, int]:
    return stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def walk(folder: Path, suffixes: Collection[str], ignored: Collection[str] = ()) -> list[File]:
    """The files of these kinds at any depth, by name. Links are followed."""
    return sorted(_walk(str(folder), "", tuple(suffixes), ignored, (folder.stat(),)))


def _walk(
    folder: str,
    prefix: str,
    suffixes: tuple[str, ...],
    ignored: Collection[str],
    above: tuple[os.stat_result, ...],
) -> Iterator[File]:
    with os.scandir(folder) as entries:
        for entry in entries:
            name = prefix + entry.name
            try:
                if name in ignored:
                    continue
                if entry.name.startswith((".", "~$", "__MACOSX")):
                    skipping(entry.path, "it is hidden")
                elif entry.is_dir():
                    if not any(os.path.samestat(entry.stat(), stat) for stat in above):
                        inside = (*above, entry.stat())
                        yield from _walk(entry.path, f"{name}/", suffixes, ignored, inside)
                elif entry.is_file() and entry.name.lower().endswith(suffixes):
                    yield File(name, version_of(entry.stat()))
                else:
                    skipping(entry.path, f"it is no {', '.join(suffixes)} file")
            except OSError as error:
                skipping(entry.path, "it cannot be read", error.strerror)
