"""What the device trains on and why, and when a GPU that has failed gets another try."""

import logging
import time
from dataclasses import dataclass

from emberfl_agent.trainer_messages import Accelerator, Failed, Finished, Placed, Report
from emberfl_shared.system.logs import event
from emberfl_shared.wire.conditions import AS_EXPECTED, TRAINS_ON, Processor
from emberfl_shared.wire.troubles import ErrorKind

log = logging.getLogger(__name__)

# A try costs a new trainer, so the pause doubles with each that fails.
FIRST_PAUSE, LONGEST_PAUSE = 60.0, 6 * 3600.0

# What may go wrong on a GPU and not on the CPU. A task that mixes devices raises an error.
_SUSPECTS: dict[ErrorKind, Processor] = {
    "crashed": "task_failed_on_gpu",
    "gpu_unusable": "gpu_failed",
    "illegal_instruction": "task_failed_on_gpu",
    "nondeterministic": "gpu_inexact",
    "out_of_memory": "gpu_too_small",
    "task_error": "task_failed_on_gpu",
}


@dataclass(frozen=True)
class Setback:
    processor: Processor
    detail: str
    pause: float
    since: float

    @property
    def is_over(self) -> bool:
        return time.monotonic() >= self.since + self.pause


class GpuUse:
    def __init__(self) -> None:
        self.processor: Processor | None = None  # until it is known
        self.detail = ""  # in torch's words, which stay on the device
        self.setbacks: dict[str, Setback] = {}  # by job

    def note(self, processor: Processor, detail: str = "") -> None:
        if processor != self.processor:
            level = logging.INFO if processor in AS_EXPECTED else logging.WARNING
            text = ": ".join(filter(None, [f"training on {TRAINS_ON[processor]}", detail]))
            log.log(level, "%s", text, extra=event("processor", processor=processor))
        self.processor, self.detail = processor, detail

    def set_back(self, job: str, processor: Processor, detail: str) -> None:
        last = self.setbacks.get(job)
        pause = min(2 * last.pause, LONGEST_PAUSE) if last else FIRST_PAUSE
        self.setbacks[job] = Setback(processor, detail, pause, time.monotonic())
        self.note(processor, detail)


class GpuAttempt:
    """Follows the reports on one piece of work, to learn what is the GPU's fault."""

    def __init__(self, use: GpuUse, job: str, setting: Accelerator) -> None:
        self._use, self._job, self._setting = use, job, setting
        self._placed = Placed(on="cpu")
        self._task_raised_on_gpu = False
        self.avoids_gpu = self.needs_new_trainer = False
        if setting == "auto" and (setback := use.setbacks.get(job)):
            if setback.is_over:  # torch counts the GPUs only once in a process.
                self.needs_new_trainer = setback.processor == "gpu_unseen"
            else:
                self.avoids_gpu = True
                use.note(setback.processor, setback.detail)

    def hear(self, report: Report) -> bool:
        """Whether it tells of a failure that may be the GPU's."""
        if self._setting == "cpu":
            return False
        if isinstance(report, Placed):
            self._placed = report
            if report.processor == "gpu_unseen":
                self._use.set_back(self._job, report.processor, report.detail)
            elif report.processor:
                self._use.note(report.processor, report.detail)
        elif isinstance(report, Finished) and report.result.sha256 and self._placed.on == "cuda":
            self._use.setbacks.pop(self._job, None)
        return isinstance(report, Failed) and self._blames_gpu(report)

    def _blames_gpu(self, failed: Failed) -> bool:
        passed_test = self._placed.processor == "gpu"
        suspect = self._placed.on == "cuda" and failed.error in _SUSPECTS
        if self._setting == "cuda":
            if failed.error == "gpu_unusable" or (suspect and not passed_test):
                self._use.note("gpu_required", failed.detail)
            return suspect
        if suspect:
            cause = _SUSPECTS[failed.error] if passed_test else "gpu_failed"
            self._use.set_back(self._job, cause, failed.detail)
            self._placed = Placed(on="cpu")
            self._task_raised_on_gpu = passed_test and failed.error == "task_error"
        elif self._task_raised_on_gpu and failed.error == "task_error":  # So it does on the CPU.
            del self._use.setbacks[self._job]
            self._use.note("gpu")
        return suspect
