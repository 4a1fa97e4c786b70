"""Starts the trainer child when it is needed, talks to it, and says why if it dies."""

import asyncio
import signal
import socket
import sys
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass

from emberfl_agent.trainer_link import (
    REPORTS,
    Command,
    Failed,
    Finished,
    Inspect,
    Inspected,
    Report,
    Stop,
    Stopped,
    Work,
    to_line,
)
from emberfl_shared.protocol import ErrorKind

MAX_LINE_BYTES = 16 << 20
# How long a step may go on once its work has been called off, and when it is to be saved.
STOP_SECONDS, SAVE_SECONDS = 1.0, 45.0

# The kernel's out-of-memory killer is the only common sender of SIGKILL to a child.
_SIGNAL_MEANINGS: dict[int, ErrorKind] = {
    signal.SIGILL: "illegal_instruction",
    signal.SIGKILL: "out_of_memory",
}


@dataclass(frozen=True)
class _Child:
    process: asyncio.subprocess.Process
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter


class Supervisor:
    def __init__(self) -> None:
        self._child: _Child | None = None
        self._busy = False

    async def warm_up(self) -> None:
        if self._child and self._child.process.returncode is not None:
            await self.close()
        if self._child is None:
            ours, theirs = socket.socketpair()
            with theirs:
                process = await asyncio.create_subprocess_exec(
                    *(sys.executable, "-m", "emberfl_agent.trainer", str(theirs.fileno())),
                    pass_fds=[theirs.fileno()],
                    stdin=asyncio.subprocess.DEVNULL,
                )
            streams = await asyncio.open_connection(sock=ours, limit=MAX_LINE_BYTES)
            self._child = _Child(process, *streams)

    async def ask(self, command: Work | Inspect) -> AsyncIterator[Report]:
        """Every report up to the final one. A death is reported as `Failed`."""
        await self.warm_up()
        self._busy = True
        self.tell(command)
        while self._busy:
            yield await self._next_report()

    def tell(self, command: Command) -> None:
        if self._child and self._busy:
            self._child.writer.write(to_line(command))

    async def interrupt(self, *, save: bool) -> list[Report]:
        """Stop the work in hand, by force if need be, and return its last reports."""
        reports = []

        async def drain() -> None:
            while self._busy:
                reports.append(await self._next_report())

        self.tell(Stop(save=save))
        try:
            await asyncio.wait_for(drain(), SAVE_SECONDS if save else STOP_SECONDS)
        except asyncio.TimeoutError:
            await self.close()
        return reports

    async def close(self) -> None:
        child, self._child, self._busy = self._child, None, False
        if child:
            child.writer.close()
            with suppress(ProcessLookupError):
                child.process.kill()
            await child.process.wait()

    async def _next_report(self) -> Report:
        assert self._child
        try:
            report = REPORTS.validate_json(await self._child.reader.readuntil(b"\n"))
        except (asyncio.IncompleteReadError, ConnectionError):
            status = await self._child.process.wait()
            await self.close()
            how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            error = _SIGNAL_MEANINGS.get(-status, "crashed")
            return Failed(error=error, detail=f"the trainer died: {how}")
        self._busy = not isinstance(report, Finished | Stopped | Failed | Inspected)
        return report
