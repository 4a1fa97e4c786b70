"""Starts the trainer child when it is needed, talks to it, and ends it if it hangs."""

import asyncio
import logging
import math
from collections import defaultdict
from collections.abc import AsyncIterator

from emberfl_agent.daemon.supervision.gpu_use import GpuAttempt, GpuUse
from emberfl_agent.daemon.supervision.hang_detection import HangTimeout
from emberfl_agent.daemon.supervision.trainer_process import TrainerProcess
from emberfl_agent.round_kinds import KINDS
from emberfl_agent.trainer_messages import (
    Accelerator,
    Alive,
    Command,
    Failed,
    FinalReport,
    Inspect,
    Outdated,
    Probe,
    Report,
    Stop,
    Work,
)
from emberfl_shared.system.logs import event

log = logging.getLogger(__name__)

# How long a step may go on once its work has been called off, and when it is to be saved.
STOP_SECONDS, SAVE_SECONDS = 1.0, 45.0


class Supervisor:
    def __init__(self, *, ends_hangs: bool = False) -> None:
        """`ends_hangs` suits only a caller that tries again, as slow work may be taken for one."""
        self._ends_hangs = ends_hangs
        self._child: TrainerProcess | None = None
        self._busy = False
        self._told: dict[str, Command] = {}  # the latest of each type, about the work in hand
        self._job = ""
        self._sources: dict[str, str] = {}  # by task: the code that the trainer has loaded
        self._timeouts: dict[str, HangTimeout] = defaultdict(HangTimeout)  # by job
        self.gpu = GpuUse()

    @property
    def peak_memory(self) -> int:
        return self._child.peak_memory if self._child else 0

    async def warm_up(self) -> None:
        if self._child and not self._child.alive:
            await self.close()
        if self._child is None:
            self._child = await TrainerProcess.start()

    async def ask(self, command: Work | Inspect | Probe) -> AsyncIterator[Report]:
        """Every report up to the final one. A death or a hang is reported as `Failed`."""
        self._told = {command.type: command}
        job = self._job = command.assignment.job if isinstance(command, Work) else ""
        setting: Accelerator = "cpu"
        if isinstance(command, Work) and KINDS[command.assignment.kind].uses_gpu:
            setting = command.accelerator
        attempt = GpuAttempt(self.gpu, job, setting)
        asked = {}
        if isinstance(command, Work):
            asked = {command.assignment.recipe.task: command.source.task}
        # Two versions of a task have modules of the same names.
        if attempt.needs_new_trainer or any(self._sources.get(t, s) != s for t, s in asked.items()):
            await self.close()
        await self._begin(on_cpu=attempt.avoids_gpu)
        while self._busy:
            report = await self._next_report()
            blamed = attempt.hear(report)
            if isinstance(report, Outdated):
                text = "the task's code has changed, so the trainer starts anew"
                log.info(text, extra=event("trainer_outdated", job=job))
                await self.close()
                await self._begin(on_cpu=False)
            elif blamed:
                await self.close()  # After an error, CUDA may refuse every later call.
                if setting == "auto":
                    await self._begin(on_cpu=True)
                else:
                    yield report
            elif not isinstance(report, Alive):
                yield report

    async def _begin(self, *, on_cpu: bool) -> None:
        await self.warm_up()
        self._busy = True
        if isinstance(work := self._told.get("work"), Work):
            self._sources[work.assignment.recipe.task] = work.source.task
        self._timeouts[self._job].begin()
        if on_cpu:
            self._told["work"] = self._told["work"].model_copy(update={"accelerator": "cpu"})
        for command in list(self._told.values()):
            self.tell(command)

    def tell(self, command: Command) -> None:
        self._told[command.type] = command
        if self._child and self._busy:
            self._child.send(command)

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
        if reports and self._child and self._child.has_children:  # They may still be at work.
            await self.close()
        return reports

    async def close(self) -> None:
        child, self._child, self._busy = self._child, None, False
        self._sources = {}
        if child:
            await child.end()

    async def _next_report(self) -> Report:
        assert self._child
        child, timeout = self._child, self._timeouts[self._job]
        seconds = timeout.seconds if self._ends_hangs else math.inf
        if report := await child.next_report(seconds):
            if not isinstance(report, Failed):
                timeout.hear(report, child.silent_seconds)
            self._busy = not isinstance(report, FinalReport)
            return report
        failed = await child.last_report(seconds)
        if failed.error == "hung":
            timeout.count_hang()
        await self.close()
        return failed
