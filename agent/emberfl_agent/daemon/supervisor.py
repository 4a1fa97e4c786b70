"""Starts the trainer child when it is needed, talks to it, and says why if it dies."""

import asyncio
import logging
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
    FinalReport,
    Inspect,
    Placed,
    Report,
    Stop,
    Work,
    to_line,
)
from emberfl_shared.logs import event
from emberfl_shared.protocol import ErrorKind

log = logging.getLogger(__name__)

MAX_LINE_BYTES = 16 << 20
# How long a step may go on once its work has been called off, and when it is to be saved.
STOP_SECONDS, SAVE_SECONDS = 1.0, 45.0

# The kernel's out-of-memory killer is the only common sender of SIGKILL to a child.
_SIGNAL_MEANINGS: dict[int, ErrorKind] = {
    signal.SIGILL: "illegal_instruction",
    signal.SIGKILL: "out_of_memory",
}
# What may go wrong on a GPU and not on the CPU. A task that mixes devices raises an error.
_GPU_SUSPECTS: tuple[ErrorKind, ...] = (
    "crashed",
    "gpu_unusable",
    "illegal_instruction",
    "out_of_memory",
    "task_error",
)


@dataclass(frozen=True)
class _Child:
    process: asyncio.subprocess.Process
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter


class Supervisor:
    def __init__(self) -> None:
        self._child: _Child | None = None
        self._busy = False
        self._told: dict[str, Command] = {}  # the latest of each type, about the work in hand
        self.gpu_failures: dict[str, Failed] = {}  # These jobs stay on the CPU.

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
                    stdout=2,  # A task may print, and our own output may be JSON.
                )
            streams = await asyncio.open_connection(sock=ours, limit=MAX_LINE_BYTES)
            self._child = _Child(process, *streams)

    async def ask(self, command: Work | Inspect) -> AsyncIterator[Report]:
        """Every report up to the final one. A death is reported as `Failed`."""
        self._told = {command.type: command}
        job = command.assignment.job if isinstance(command, Work) else ""
        automatic = isinstance(command, Work) and command.accelerator == "auto"
        on_gpu = False
        await self._begin(on_cpu=automatic and job in self.gpu_failures)
        while self._busy:
            report = await self._next_report()
            if isinstance(report, Placed):
                on_gpu = report.on == "cuda"
            if not (isinstance(report, Failed) and report.error in _GPU_SUSPECTS and on_gpu):
                yield report
                continue
            await self.close()  # After an error, CUDA may refuse every later call.
            if not automatic:
                yield report
                return
            text = "%s failed on the GPU, and goes on with the CPU: %s"
            log.warning(text, job, report.detail, extra=event("gpu_failed", job=job))
            self.gpu_failures[job], on_gpu = report, False
            await self._begin(on_cpu=True)

    async def _begin(self, *, on_cpu: bool) -> None:
        await self.warm_up()
        self._busy = True
        if on_cpu:
            self._told["work"] = self._told["work"].model_copy(update={"accelerator": "cpu"})
        for command in list(self._told.values()):
            self.tell(command)

    def tell(self, command: Command) -> None:
        self._told[command.type] = command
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
        self._busy = not isinstance(report, FinalReport)
        return report
