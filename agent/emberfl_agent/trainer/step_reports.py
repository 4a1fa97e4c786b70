"""Reports what each step saw, for `check-task` to compare between runs."""

from collections.abc import Callable
from threading import Event
from typing import Any

from emberfl_agent.task import Dataset
from emberfl_agent.trainer.checking_inputs import unfixed
from emberfl_agent.trainer.fingerprints import digest, fingerprints
from emberfl_agent.trainer.loop import StepLoop
from emberfl_agent.trainer.samples import read_samples
from emberfl_agent.trainer.seeding import seed_everything
from emberfl_agent.trainer_messages import Observed, Report, Watch

REREAD_SAMPLES = 8


class StepReporter:
    def __init__(self, watch: Watch, loop: StepLoop, send: Callable[[Report], None]) -> None:
        self._watch, self._loop, self._send = watch, loop, send

    def observe(self, samples: list[Any] | None) -> None:
        """Called before the first step, with no samples, and after each."""
        loop, learner = self._loop, self._loop.learner
        dataset = loop.batches.dataset
        loop.batches.ahead.wait()
        in_full = samples is None or loop.steps_done == self._watch.cut_step
        state = fingerprints(learner.task, learner.model, dataset) if in_full else {}
        if in_full:
            state |= {f"optimizer.outside[{n}]": digest(p) for n, p in enumerate(loop.outside)}
        self._send(
            Observed(
                step=loop.steps_done,
                samples=digest(samples),
                loss=loop.mean_loss,
                state=state,
                rereads_differ=loop.finished and _read_some(dataset) != _read_some(dataset),
                front=learner.front.names if learner.front else [],
                unfixed=unfixed(loop) if loop.finished else None,
            )
        )
        if self._watch.await_kill and loop.steps_done > self._watch.cut_step:
            Event().wait()  # Or a quick task would finish before the signal came.


def _read_some(dataset: Dataset) -> str:
    seed_everything("reread")
    return digest(read_samples(dataset, range(min(len(dataset), REREAD_SAMPLES)))[0])
