"""What a device keeps for a job from round to round. Unlike the spool, it is not disposable.

The trainer stages a state beside each update, under that update's name. The aggregator says which
update is in which model, so no file is ever rewritten, and a rollback only picks an older one.
"""

import re
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

from emberfl_agent.storage.spool import is_intact, named_hash
from emberfl_shared.system.durable import UNFINISHED_PREFIX, Chunk, sync_folder, write_by_hash
from emberfl_shared.wire.job_updates import AcceptedUpdate, JobUpdates

# What the update steps keep, as a tensor stream; the local tensors, as a safetensors file.
Part = Literal["steps", "local"]
_NAME = re.compile(r"(steps|local)-(.+)-([0-9a-f]{64})-[0-9a-f]{64}")


class JobState:
    """The folder is named after the job, and exists only if a state has been staged."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def stage(self, part: Part, assignment: str, update: str, chunks: Iterable[Chunk]) -> None:
        write_by_hash(self.path, f"{part}-{assignment}-{update}-", chunks)

    def files(self, part: Part, update: AcceptedUpdate) -> list[Path]:
        """Unverified. An update of another job is looked for in that job's folder."""
        return sorted(self.path.with_name(update.job).glob(f"{_prefix(part, update)}*"))

    def intact(self, part: Part, update: AcceptedUpdate) -> Path | None:
        return next(filter(is_intact, self.files(part, update)), None)

    def settle(self, updates: JobUpdates) -> None:
        """Nothing may have been staged since `updates` was asked for, but for the undecided."""
        if not (updates.kept or updates.undecided):
            shutil.rmtree(self.path)
            return
        kept = {(update.assignment, update.sha256) for update in updates.kept}
        spare = [
            path
            for path in self.path.iterdir()
            if (name := _NAME.fullmatch(path.name))
            and name[2] not in updates.undecided
            and ((name[2], name[3]) not in kept or (updates.over and name[1] == "steps"))
        ]
        self._stand_in(updates.start.accepted, [p for p in spare if p.name.startswith("local-")])
        for path in spare:
            path.unlink(missing_ok=True)

    def _stand_in(self, wanted: AcceptedUpdate | None, spare: list[Path]) -> None:
        """An aggregator that is back from a backup may name a state that was freed long ago.

        Local tensors of a later round serve its model far better than untrained ones.
        """
        if spare and wanted and wanted.job == self.path.name and not self.files("local", wanted):
            newest = max(spare, key=lambda path: path.stat().st_mtime_ns)
            newest.replace(self.path / (_prefix("local", wanted) + named_hash(newest)))
            sync_folder(self.path)

    def drop_unfinished(self) -> None:
        """Remove what a cut left half written. Only safe while no trainer runs."""
        for path in self.path.glob(f"{UNFINISHED_PREFIX}*"):
            path.unlink()


def _prefix(part: Part, update: AcceptedUpdate) -> str:
    return f"{part}-{update.assignment}-{update.sha256}-"
