"""One trainer process, with its socket and all that it starts."""

import asyncio
import math
import os
import signal
import socket
import sys
from contextlib import suppress

from emberfl_agent.system import child_processes, hardware
from emberfl_agent.trainer_messages import REPORTS, Command, Failed, Report, to_line
from emberfl_shared.wire.troubles import ErrorKind

MAX_LINE_BYTES = 16 << 20
TICK_SECONDS = 1.0
EXIT_SECONDS = 10.0  # A process that waits for a dead disk outlasts even SIGKILL.
# glibc maps each large tensor afresh, and faulting it in by small pages can take a third of a step.
_HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}

# The kernel's out-of-memory killer is the only common sender of SIGKILL to a child.
_SIGNAL_MEANINGS: dict[int, ErrorKind] = {
    signal.SIGILL: "illegal_instruction",
    signal.SIGKILL: "out_of_memory",
}


class TrainerProcess:
    def __init__(
        self,
        process: asyncio.subprocess.Process,
        link: socket.socket,
        streams: tuple[asyncio.StreamReader, asyncio.StreamWriter],
        mark: int,
    ) -> None:
        self._process, self._link, self._mark = process, link, mark
        self._reader, self._writer = streams
        self._exit = asyncio.create_task(self._watch_exit())
        self.silent_seconds = 0  # before the latest report

    @classmethod
    async def start(cls, module: str = "emberfl_agent.trainer") -> "TrainerProcess":
        ours, theirs = socket.socketpair()
        with theirs:
            streams = await asyncio.open_connection(sock=ours, limit=MAX_LINE_BYTES)
            try:
                process = await asyncio.create_subprocess_exec(
                    *(sys.executable, "-m", module, str(theirs.fileno())),
                    pass_fds=[theirs.fileno()],
                    stdin=asyncio.subprocess.DEVNULL,
                    stdout=2,  # A task may print, and our own output may be JSON.
                    env=_HUGE_PAGES | os.environ,
                )
            except BaseException:
                streams[1].close()
                raise
            return cls(process, ours, streams, child_processes.mark_of(theirs.fileno()))

    @property
    def alive(self) -> bool:
        return not self._exit.done()

    @property
    def has_children(self) -> bool:
        return bool(child_processes.marked(self._mark) - {self._process.pid})

    @property
    def peak_memory(self) -> int:
        return hardware.peak_memory(self._process.pid)

    def send(self, command: Command) -> None:
        self._writer.write(to_line(command))

    async def next_report(self, timeout: float = math.inf) -> Report | None:
        """None if it has died, or has said nothing for `timeout` seconds: see `last_report`."""
        self.silent_seconds = 0
        counting = asyncio.create_task(self._count_silence(timeout))
        try:
            return REPORTS.validate_json(await self._reader.readuntil(b"\n"))
        except (asyncio.IncompleteReadError, ConnectionError):
            return None
        finally:
            counting.cancel()

    async def last_report(self, timeout: float) -> Failed:
        if self.silent_seconds > timeout:
            return Failed(error="hung", detail=f"the trainer hung: no progress in {timeout:.0f} s")
        await asyncio.wait([self._exit], timeout=EXIT_SECONDS)
        status = self._process.returncode
        if status is None:
            return Failed(error="crashed", detail="the trainer closed its socket")
        how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        error = _SIGNAL_MEANINGS.get(-status, "crashed")
        return Failed(error=error, detail=f"the trainer died: {how}")

    async def end(self) -> None:
        self._writer.close()
        with suppress(ProcessLookupError):
            self._process.kill()
        child_processes.kill_marked(self._mark)
        await asyncio.wait([self._exit], timeout=EXIT_SECONDS)

    async def _watch_exit(self) -> None:
        await self._process.wait()
        child_processes.kill_marked(self._mark)
        self._stop_listening()  # Others may still hold its end of the socket.

    async def _count_silence(self, timeout: float) -> None:
        """In ticks and not by a clock, so that a machine which was frozen has lost only one."""
        while self.silent_seconds <= timeout:
            await asyncio.sleep(TICK_SECONDS)
            self.silent_seconds += 1
        self._stop_listening()

    def _stop_listening(self) -> None:
        """What it has sent can still be read."""
        with suppress(OSError):
            self._link.shutdown(socket.SHUT_RD)
