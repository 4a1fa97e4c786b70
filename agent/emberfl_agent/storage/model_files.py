"""The folder of promoted models, which the device's own application reads."""

import logging
import os
import stat
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from pydantic import ValidationError

from emberfl_agent.storage.spool import named_hash
from emberfl_shared.splicing import Spliced, header_of
from emberfl_shared.system.durable import (
    make_folder,
    read_chunks,
    sha256_of,
    write_by_hash,
    write_durably,
)
from emberfl_shared.wire.promotion_parts import PromotionParts
from emberfl_shared.wire.protocol import Promotion

log = logging.getLogger(__name__)

PRIVATE = 0o700


class _Note(Promotion):
    """Of the installed file."""

    made_from: Promotion | None = None  # the promotion, if it came in parts


class ModelFiles:
    def __init__(self, folder: Path, home: Path) -> None:
        self._folder, self._home = folder, home
        self._incoming = folder / ".incoming"  # on the same file system, so that renaming is atomic

    def held(self) -> list[Promotion]:
        """Those whose file is what its note says."""
        noted = dict.fromkeys(self._notes().values())
        whole = [note for note in noted if _matches(self.path(note), note)]
        return [note.made_from or Promotion.model_validate(dict(note)) for note in whole]

    def finish_placing(self) -> None:
        """After a cut between a model and its note. Without that it would never be removed."""
        staged = self._incoming / "note"
        with suppress(OSError, ValidationError):
            note = _Note.model_validate_json(staged.read_bytes())
            if _matches(self.path(note), note):
                _publish(staged, self._folder / f"{note.job}.json")

    def path(self, promotion: Promotion) -> Path:
        return self._folder / f"{promotion.job}.safetensors"

    def incoming(self, promotion: Promotion) -> Path:
        return self._incoming / promotion.sha256

    def prepare(self, promotion: Promotion, awaited: Collection[Promotion]) -> bool:
        """Make room for a download, and say whether one is needed."""
        make_folder(self._incoming)
        self.tidy(awaited)
        return not self.incoming(promotion).exists()

    def tidy(self, awaited: Collection[Promotion]) -> None:
        """Drop other downloads, and the note that a cut left of a removed model."""
        for path in self._incoming.glob("*"):
            if path.name[:64] not in {other.sha256 for other in awaited}:
                path.unlink()
        for path, note in self._notes().items():
            if path.stem == note.job and not self.path(note).exists():
                path.unlink(missing_ok=True)

    def remove(self, promotion: Promotion) -> None:
        """The note goes last, as a model without one would never be removed."""
        self.path(promotion).unlink(missing_ok=True)
        _sync(self._folder)
        (self._folder / f"{promotion.job}.json").unlink(missing_ok=True)

    def place(
        self, promotion: Promotion, parts: PromotionParts | None = None, held: Sequence[Path] = ()
    ) -> bool:
        """Whether the download was sound. If not, it is dropped and the old model stays.

        `held` has the files of the frozen and the local tensors, for one that comes in `parts`.
        """
        download, note_path = self.incoming(promotion), self._incoming / "note"
        if not _matches(download, promotion):
            download.unlink(missing_ok=True)
            return False
        whole, note = download, _Note.model_validate(dict(promotion))
        if parts:
            whole = write_by_hash(self._incoming, "whole-", _spliced(download, parts, held))
            facts = {"sha256": named_hash(whole), "size": whole.stat().st_size}
            note = note.model_copy(update=facts | {"in_parts": False, "made_from": promotion})
        self._open_to_others()
        write_durably(
            note_path, f"{note.model_dump_json(indent=2, exclude_defaults=True)}\n".encode()
        )
        _publish(whole, self.path(promotion))
        _publish(note_path, self._folder / f"{promotion.job}.json")
        download.unlink(missing_ok=True)
        return True

    def _notes(self) -> dict[Path, _Note]:
        notes = {}
        for path in sorted(self._folder.glob("*.json")):
            with suppress(OSError, ValidationError):
                notes[path] = _Note.model_validate_json(path.read_bytes())
        return notes

    def _open_to_others(self) -> None:
        """Any mode but the agent's own private one is the owner's choice, and stays."""
        if _mode(self._folder) == PRIVATE:
            self._folder.chmod(0o755)
        if self._folder.parent == self._home and _mode(self._home) == PRIVATE:
            harmless = (self._folder, self._home / "settings.toml")
            if shown := [p for p in self._home.iterdir() if p not in harmless and _mode(p) & 0o077]:
                log.warning(
                    "other users cannot reach %s, as that would expose %s", self._folder, shown[0]
                )
            else:
                with suppress(OSError):  # The home may be read-only around its models.
                    self._home.chmod(0o711)


def _spliced(download: Path, parts: PromotionParts, held: Sequence[Path]) -> Iterator[bytes]:
    sources = [partial(read_chunks, path) for path in (download, *held)]
    # Local tensors that another job left may include some that are not local here.
    whole = sources[: 2 if parts.frozen else 1]
    names = [*(name for source in whole for name in header_of(source).entries), *parts.local_shapes]
    return Spliced(sources, {name: name for name in names} | parts.ties).stream()


def _mode(path: Path) -> int:
    return stat.S_IMODE(path.lstat().st_mode)


def _matches(path: Path, promotion: Promotion) -> bool:
    try:
        return sha256_of(read_chunks(path)) == promotion.sha256
    except OSError:
        return False


def _publish(staged: Path, target: Path) -> None:
    staged.chmod(0o644)
    _sync(staged)
    staged.replace(target)
    _sync(target.parent)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
