"""What a device keeps for a job from round to round. Unlike the spool, it is not disposable.

The trainer stages a state beside each update, under that update's name. The aggregator says which
update is in which model, so no file is ever rewritten, and a rollback only picks an older one.
"""

import logging
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

from emberfl_agent.storage.spool import is_intact, named_hash
from emberfl_shared.system.durable import (
    UNFINISHED_PREFIX,
    Chunk,
    read_chunks,
    sha256_of,
    write_by_hash,
)
from emberfl_shared.wire.job_updates import AcceptedUpdate, JobUpdates

log = logging.getLogger(__name__)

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
        folder = self.path.with_name(update.job)
        return sorted(folder.glob(f"{part}-{update.assignment}-{update.sha256}-*"))

    def intact(self, part: Part, update: AcceptedUpdate) -> Path | None:
        return next(filter(is_intact, self.files(part, update)), None)

    def staged(self) -> dict[Path, re.Match[str]]:
        """The folder may have been moved among the owner's own, so nothing else is touched."""
        return {path: name for path in self.path.glob("*") if (name := _NAME.fullmatch(path.name))}

    def settle(self, updates: JobUpdates) -> None:
        """Nothing may have been staged since `updates` was asked for, but for the undecided."""
        decided = {p: name for p, name in self.staged().items() if name[2] not in updates.undecided}
        if (wanted := updates.start.accepted) and wanted.job == self.path.name:
            self._stand_in(wanted, [path for path, name in decided.items() if name[1] == "local"])
        kept = {(update.assignment, update.sha256) for update in updates.kept}
        for path, name in decided.items():
            if (name[2], name[3]) not in kept or (updates.over and name[1] == "steps"):
                path.unlink()
        if not (updates.undecided or any(self.path.iterdir())):
            self.path.rmdir()

    def _stand_in(self, wanted: AcceptedUpdate, held: list[Path]) -> None:
        """Another round's local tensors serve a model far better than untrained ones.

        Its own may be damaged, or freed long ago if the aggregator is back from a backup.
        """
        # An error in reading is raised, as it may pass.
        if not any(sha256_of(read_chunks(p)) == named_hash(p) for p in self.files("local", wanted)):
            newest_first = sorted(held, key=lambda path: -path.stat().st_mtime_ns)
            if other := next(filter(is_intact, newest_first), None):
                log.warning("local tensors of %s are lost; %s stands in", wanted.job, other)
                self.stage("local", wanted.assignment, wanted.sha256, read_chunks(other))

    def drop_unfinished(self) -> None:
        """Remove what a cut left half written. Only safe while no trainer runs."""
        for path in self.path.glob(f"{UNFINISHED_PREFIX}*"):
            path.unlink()
