"""The signed task code that this device has taken. It is kept outside the disposable spool.

Each version's files have a folder of their own, and count only once `versions.json` names them.
So writing that one file is the switch.
"""

import logging
import shutil
from collections.abc import Collection
from pathlib import Path

from pydantic import Field, ValidationError

from emberfl_agent.task_sources import digest_on_disk, origin_by_path
from emberfl_shared.errors import EmberError
from emberfl_shared.fields import Message
from emberfl_shared.system.durable import write_durably
from emberfl_shared.wire.protocol import TaskCode
from emberfl_shared.wire.publications import MOST_KEPT, Publication, rank

log = logging.getLogger(__name__)

AWAITED = "published:"  # With a task's name, the source of one that has no code of its owner's.
NO_CODE = TaskCode(version="0", digest="none")


class Held(Message):
    publication: Publication
    code: TaskCode


class _Versions(Message):
    held: list[Held] = Field(default_factory=list)  # the present one last
    keeps_own: bool = False  # A job may still run the code that the owner installed.
    highest: dict[str, Publication] = Field(default_factory=dict)  # ever taken, by key


class _Record(Message):
    tasks: dict[str, _Versions] = Field(default_factory=dict)


class PublishedTasks:
    def __init__(self, folder: Path, trusted: Collection[str]) -> None:
        self.path, self.trusted = folder, trusted
        self._file = folder / "versions.json"
        try:
            self._tasks = _Record.model_validate_json(self._file.read_bytes()).tasks
        except FileNotFoundError:
            self._tasks = {}
        except ValidationError:  # Starting afresh would let older code run.
            raise EmberError(
                f"{self._file} is damaged; delete it to take the published code anew"
            ) from None
        self._damaged = {
            self.source(held.publication)
            for task in self._tasks
            for held in self._held(task)
            if not self._is_intact(held)
        }

    def folder(self, publication: Publication) -> Path:
        return self.path / publication.task / publication.sha256

    def source(self, publication: Publication) -> str:
        return f"{self.folder(publication)}/{publication.entry}"

    def holds(self, publication: Publication) -> bool:
        return any(held.publication == publication for held in self._usable(publication.task))

    def is_older(self, publication: Publication, own: TaskCode | None) -> bool:
        """The very one that was taken last may come again, as its files may have been damaged."""
        highest = self._tasks.get(publication.task, _Versions()).highest
        return rank(publication.version) < rank(own.version if own else None) or any(
            rank(publication.version) <= rank(taken.version)
            and publication.signed_bytes() != taken.signed_bytes()
            for key, taken in highest.items()
            if key in self.trusted
        )

    def code(self, task: str, own: TaskCode | None) -> TaskCode | None:
        """What the device runs for a task, and what it keeps for jobs that have not moved on."""
        if not (held := self._held(task)):
            return own
        usable = self._usable(task)
        kept = [earlier.code.mark for earlier in held[:-1] if earlier in usable]
        if self._tasks[task].keeps_own and own and own not in (TaskCode(), NO_CODE):
            kept.append(own.mark)
        present = held[-1].code if held[-1] in usable else NO_CODE
        return present.model_copy(update={"kept": tuple(kept)})

    def source_for(
        self, task: str, own: str, version: str | None, digest: str | None
    ) -> str | None:
        """Of the code that work asks for if that is still kept, and otherwise of the present."""
        has_own = not own.startswith(AWAITED)
        if not (held := self._held(task)):
            return own if has_own else None
        usable = self._usable(task)
        for one in usable:
            if version == one.code.version and digest in (None, one.code.digest):
                return self.source(one.publication)
        if version and has_own and self._tasks[task].keeps_own:
            return own
        return self.source(held[-1].publication) if held[-1] in usable else None

    def switch(self, new: Held) -> None:
        task, key = new.publication.task, new.publication.key
        before, held = self._tasks.get(task, _Versions()), self._held(task)
        earlier = [one for one in held if one.code.version != new.code.version]
        self._save(
            task,
            _Versions(
                held=[*earlier, new][-MOST_KEPT:],
                keeps_own=before.keeps_own or not held,
                highest=before.highest | {key: new.publication},
            ),
        )
        self._damaged.discard(self.source(new.publication))

    def drop(self, task: str, marks: Collection[str], own: TaskCode | None) -> None:
        """That earlier code never runs again."""
        if held := self._held(task):
            left = [*(one for one in held[:-1] if one.code.mark not in marks), held[-1]]
            keeps_own = self._tasks[task].keeps_own and not (own and own.mark in marks)
            self._amend(task, held=left, keeps_own=keeps_own)

    def yield_to(self, task: str, own: TaskCode) -> None:
        """The owner's own code runs again once it has the higher version."""
        if (held := self._held(task)) and rank(own.version) > rank(held[-1].code.version):
            self._amend(task, held=[])

    def sweep(self, offered: Collection[str], spare: Publication | None = None) -> None:
        """Deletes the files that are no longer needed, and those that a cut left."""
        needed = {self.folder(held.publication) for task in offered for held in self._held(task)}
        for folder in self.path.glob("*/*"):
            if folder not in needed and not (spare and folder == self.folder(spare)):
                shutil.rmtree(folder, ignore_errors=True)

    def _held(self, task: str) -> list[Held]:
        held = self._tasks[task].held if task in self._tasks else []
        return [one for one in held if one.publication.key in self.trusted]

    def _usable(self, task: str) -> list[Held]:
        return [
            one for one in self._held(task) if self.source(one.publication) not in self._damaged
        ]

    def _is_intact(self, held: Held) -> bool:
        origin = origin_by_path(self.source(held.publication))
        return origin is not None and digest_on_disk(origin) == held.code.digest

    def _amend(self, task: str, **changes: object) -> None:
        """It holds for this run even if the card has turned read-only."""
        if (versions := self._tasks[task].model_copy(update=changes)) != self._tasks[task]:
            try:
                self._save(task, versions)
            except OSError as error:
                log.warning("cannot write %s: %s", self._file, error.strerror)
                self._tasks[task] = versions

    def _save(self, task: str, versions: _Versions) -> None:
        tasks = self._tasks | {task: versions}
        write_durably(self._file, _Record(tasks=tasks).model_dump_json().encode())
        self._tasks = tasks
