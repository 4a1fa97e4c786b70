"""Knows which code is on disk for each offered task, and notices when that changes."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from emberfl_agent.daemon.supervision.supervisor import Supervisor
from emberfl_agent.storage.home import TaskSettings
from emberfl_agent.storage.state_file import StateFile
from emberfl_agent.task_sources import Origin, digest_sources, file_origin, read_sources
from emberfl_agent.trainer_messages import Failed, Inspect, Inspected
from emberfl_shared.fields import Message
from emberfl_shared.system.logs import event
from emberfl_shared.wire.protocol import TaskCode

log = logging.getLogger(__name__)

LOOK_SECONDS = 2.0
# A task that cannot be imported is tried again, as a package or a disk may be yet to come.
FIRST_RETRY_SECONDS, LONGEST_RETRY_SECONDS = 10.0, 3600.0
_THIS_AGENT = f"{Path(__file__).resolve()} {Path(__file__).stat().st_mtime_ns}"

Stamps = dict[Path, tuple[int, ...] | None]


class _Remembered(Message):
    source: str = ""
    agent: str = ""  # Another emberfl may bring other versions of its own tasks.
    found: Inspected | None = None


async def inspect(supervisor: Supervisor, source: str) -> Inspected | Failed:
    """In a trainer of its own, which ends with it."""
    try:
        *_, last = [report async for report in supervisor.ask(Inspect(task=source))]
    except OSError as error:
        return Failed(error="crashed", detail=f"cannot start a trainer: {error}")
    finally:
        await supervisor.close()
    assert isinstance(last, Inspected | Failed)
    return last


def remember(state: Path, name: str, source: str, found: Inspected) -> None:
    _file(state, name).update(source=source, agent=_THIS_AGENT, found=found)


def recall(state: Path, name: str, source: str) -> Inspected | None:
    """What an inspection once found. The task's files may have changed since."""
    known = _file(state, name).value
    return known.found if (known.source, known.agent) == (source, _THIS_AGENT) else None


class TaskCodes:
    def __init__(
        self, state: Path, tasks: Mapping[str, TaskSettings], on_change: Callable[[], None]
    ) -> None:
        self.codes = {name: TaskCode() for name in tasks}  # less those that cannot be loaded
        self._state, self._on_change = state, on_change
        self._sources = {name: task.source for name, task in tasks.items()}
        self._inspector, self._inspecting = Supervisor(ends_hangs=True), asyncio.Lock()

    async def run(self) -> None:
        """Until it is cancelled."""
        await asyncio.gather(*map(self._follow, self._sources), asyncio.Event().wait())

    async def _follow(self, name: str) -> None:
        source = self._sources[name]
        found = recall(self._state, name, source)
        retry = FIRST_RETRY_SECONDS
        tried: tuple[str | None, float] | None = None  # a digest that failed, and its next try
        while True:
            origin = found.origin if found else file_origin(source)
            digest, stamps = await asyncio.to_thread(_survey, origin)
            give_up = None
            if found and (origin is None or digest == found.digest):
                self._set(name, TaskCode.model_validate(found, from_attributes=True))
                if origin is None:
                    return
                tried = None
            elif digest is None and file_origin(source):  # Its disk may be yet to come.
                self._set(name, None)
                tried, give_up = None, time.monotonic() + FIRST_RETRY_SECONDS
            else:
                if tried is None or tried[0] != digest:
                    self._set(name, TaskCode())
                    retry, tried = FIRST_RETRY_SECONDS, (digest, 0.0)
                if time.monotonic() >= tried[1]:
                    if fresh := await self._inspect(name):
                        found, tried = fresh, None
                        continue
                    tried = (digest, time.monotonic() + retry)
                    retry = min(4 * retry, LONGEST_RETRY_SECONDS)
                give_up = tried[1]
            await _until_changed(stamps, give_up)

    async def _inspect(self, name: str) -> Inspected | None:
        source = self._sources[name]
        async with self._inspecting:  # Each may import torch.
            found = await inspect(self._inspector, source)
        if isinstance(found, Failed):
            extra = event("task_unusable", task=name)
            log.warning("cannot load the task %s: %s", name, found.detail, extra=extra)
            self._set(name, None)
            return None
        remember(self._state, name, source, found)
        extra = event("task_inspected", task=name, version=found.version, digest=found.digest)
        log.info("the task %s is at version %s", name, found.version, extra=extra)
        return found

    def _set(self, name: str, code: TaskCode | None) -> None:
        if self.codes.get(name) != code:
            others = {other: known for other, known in self.codes.items() if other != name}
            self.codes = others if code is None else others | {name: code}
            self._on_change()


def _file(state: Path, name: str) -> StateFile[_Remembered]:
    return StateFile(state / "tasks" / f"{name}.json", _Remembered())


def _survey(origin: Origin | None) -> tuple[str | None, Stamps]:
    """The digest, and what to watch. A folder's time tells of a module that has appeared."""
    stamps = _stamps([origin.path, origin.path.parent] if origin else [])
    with suppress(OSError):
        while origin:  # until each file has been stamped before it was read
            sources = read_sources(origin)
            paths = {p for source in sources.values() for p in (source.path, source.path.parent)}
            if paths <= stamps.keys():
                return digest_sources(sources), stamps
            stamps |= _stamps(paths)
    return None, stamps


def _stamps(paths: Iterable[Path]) -> Stamps:
    stamps: Stamps = dict.fromkeys(paths)
    for path in stamps:
        with suppress(OSError):
            found = path.stat()
            stamps[path] = (found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns)
    return stamps


async def _until_changed(stamps: Stamps, give_up: float | None) -> None:
    while give_up is None or time.monotonic() < give_up:
        await asyncio.sleep(LOOK_SECONDS)
        if await asyncio.to_thread(_stamps, stamps) != stamps:  # A mount may hang.
            return
