"""The files of work in progress. Any of them may be gone or damaged at any time.

Each is named after its SHA-256, so the daemon can tell a good one without decoding it.
"""

import re
import shutil
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError

from emberfl_shared.system.durable import (
    UNFINISHED_PREFIX,
    Chunk,
    make_folder,
    read_chunks,
    sha256_of,
    write_by_hash,
    write_durably,
)
from emberfl_shared.updates.catalog import COMPRESSIONS
from emberfl_shared.wire.protocol import Assignment, Result

GENERATIONS = 2
KEPT_BASES = 4
_CHECKPOINT_NAME = re.compile(r"(exact|lossy)-(\d+)-[0-9a-f]{64}")


@dataclass(frozen=True, order=True)
class SpooledCheckpoint:
    step: int
    exact: bool  # A job with lossy compression also writes a lossy copy, to be uploaded.
    path: Path


def named_hash(path: Path) -> str:
    return path.name[-64:]


def is_intact(path: Path) -> bool:
    try:
        return sha256_of(read_chunks(path)) == named_hash(path)
    except OSError:
        return False


class WorkFolder:
    """One assignment's checkpoints and result."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def checkpoints(self) -> list[SpooledCheckpoint]:
        """Best first, unverified."""
        names = ((path, _CHECKPOINT_NAME.fullmatch(path.name)) for path in self.path.glob("*"))
        found = [SpooledCheckpoint(int(m[2]), m[1] == "exact", path) for path, m in names if m]
        return sorted(found, reverse=True)

    def checkpoint_path(self, step: int, sha256: str, *, exact: bool) -> Path:
        return self.path / (_checkpoint_prefix(step, exact) + sha256)

    def save_checkpoint(self, step: int, chunks: Iterable[bytes], *, exact: bool) -> Path:
        path = write_by_hash(self.path, _checkpoint_prefix(step, exact), chunks)
        alike = [old for old in self.checkpoints() if old.exact == exact and old.step <= step]
        for old in [old for old in alike if old.path != path][GENERATIONS - 1 :]:
            old.path.unlink(missing_ok=True)
        return path

    def update_path(self, sha256: str) -> Path:
        return self.path / f"update-{sha256}"

    def save_update(self, chunks: Iterable[bytes]) -> str:
        return named_hash(write_by_hash(self.path, "update-", chunks))

    def save_result(self, result: Result) -> None:
        write_by_hash(self.path, "result-", [result.model_dump_json().encode()])

    def result(self) -> Result | None:
        """The finished result, if it and its update are whole."""
        for path in filter(is_intact, self.path.glob("result-*")):
            with suppress(OSError, ValidationError):
                result = Result.model_validate_json(path.read_bytes())
                if result.sha256 is None or is_intact(self.update_path(result.sha256)):
                    return result
        return None


class Spool:
    def __init__(self, path: Path) -> None:
        self.path = path

    def work(self, assignment: str) -> WorkFolder:
        return WorkFolder(self.path / "work" / assignment)

    def model_path(self, sha256: str) -> Path:
        """A safetensors file."""
        return self.path / "models" / sha256

    def save_model(self, sha256: str, content: bytes | Iterable[Chunk]) -> None:
        write_durably(self.model_path(sha256), content)

    def packed_path(self, sha256: str, base: str | None) -> Path:
        """A model as it was downloaded, which the trainer unpacks and then deletes."""
        return self.path / "models" / f"{sha256}.from-{base or 'nothing'}"

    def bases_for(self, assignment: Assignment) -> list[str]:
        """The models here from which its model may come as a difference, the best first."""
        marked = {}
        for mark in self.path.glob(f"models/*.of-{assignment.job}"):
            with suppress(OSError):
                marked[mark.name[:64]] = self.model_path(mark.name[:64]).stat().st_mtime_ns
        found = (*sorted(marked, key=marked.__getitem__, reverse=True), *assignment.bases)
        return [base for base in found if self.model_path(base).exists()]

    def mark_model(self, assignment: Assignment) -> None:
        """A chain of differences may begin at a model that is too old for the aggregator to list.

        So the spool notes whose it is, in an empty file that goes when the model does.
        """
        if assignment.model and COMPRESSIONS[assignment.recipe.compression].chained:
            mark = self.model_path(f"{assignment.model}.of-{assignment.job}")
            with suppress(OSError):  # It only saves bytes.
                make_folder(mark.parent)
                mark.touch(0o600)

    def bases(self) -> list[str]:
        """The hashes of the frozen tensors that were used last, the latest at the end."""
        try:
            return (self.path / "bases").read_text(errors="replace").split()
        except OSError:
            return []

    def keep_base(self, sha256: str) -> None:
        """That model then outlasts its job, and restarts. Call this before it is written."""
        earlier = self.bases()
        if earlier[-1:] != [sha256]:
            latest = [*(base for base in earlier if base != sha256), sha256][-KEPT_BASES:]
            write_durably(self.path / "bases", "\n".join(latest).encode())

    def keep_work(self, assignments: Collection[str]) -> None:
        for folder in self.path.glob("work/*"):
            if folder.name not in assignments:
                _remove(folder)

    def keep_models(self, hashes: Collection[str | None]) -> None:
        """And the bases."""
        found = list(self.path.glob("models/*"))  # First, as a trainer may be adding a base.
        kept = {*hashes, *self.bases()}
        for path in found:
            if path.name[:64] not in kept or path.is_dir():
                _remove(path)

    def drop_models(self, bases: Collection[str]) -> None:
        """All but the bases, and these too."""
        kept = set(self.bases()).difference(bases)
        for path in self.path.glob("models/*"):
            if path.name[:64] not in kept:
                _remove(path)

    def drop_unfinished(self) -> None:
        """Remove what a cut left half written. Only safe while no trainer runs."""
        for path in self.path.rglob(f"{UNFINISHED_PREFIX}*"):
            _remove(path)


def _remove(path: Path) -> None:
    """Tidying must never stop the daemon, whatever has become of the spool."""
    shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        path.unlink()


def _checkpoint_prefix(step: int, exact: bool) -> str:
    return f"{'exact' if exact else 'lossy'}-{step}-"
