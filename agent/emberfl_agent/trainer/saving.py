"""Writes checkpoints while training goes on."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

from emberfl_agent.storage.spool import WorkFolder
from emberfl_agent.trainer.checkpoints import Checkpoint, CheckpointFormat
from emberfl_agent.trainer.failures import WorkError, detail_of, kind_of
from emberfl_agent.trainer.loop import StepLoop
from emberfl_agent.trainer.models import finish_saving
from emberfl_agent.trainer_messages import Report, Saved, SaveFailed
from emberfl_shared.updates.catalog import COMPRESSIONS
from emberfl_shared.wire.confusion import Confusion
from emberfl_shared.wire.protocol import Evaluation

Scored = tuple[Evaluation | None, Confusion | None]  # on validation and on training samples


class Saver:
    def __init__(
        self,
        folder: WorkFolder,
        form: CheckpointFormat,
        send: Callable[[Report], None],
        mounts: Sequence[str] = (),
    ) -> None:
        # A cut would hide a change to a frozen tensor, so none is written without a look at them.
        # The writer looks, while steps go on. What it finds may be a step's passing change, which
        # only a look between steps can tell.
        self.checks_between_steps = False
        self._folder, self._form, self._send, self._mounts = folder, form, send, mounts
        self._writer = ThreadPoolExecutor(max_workers=1)  # Its thread ends with this object.
        self._writing: Future[None] | None = None
        self.durable_step: int | None = None

    def save(self, loop: StepLoop, scores: Scored, step_seconds: float | None) -> None:
        """Returns after a copy in memory. Waiting for the last write bounds that to one copy."""
        began = time.perf_counter()
        self.wait()
        check = loop.learner.frozen_check()
        if self.checks_between_steps:
            check()
        checkpoint = Checkpoint(loop.snapshot(), loop.batches.pins, *scores, self._mounts)
        lossy_copy = not COMPRESSIONS[loop.recipe.compression].exact and loop.steps_done > 0
        stall = time.perf_counter() - began
        write = partial(self._write, checkpoint, lossy_copy, step_seconds, stall)
        self._writing = self._writer.submit(self._write_if_intact, check, write)

    def wait(self) -> None:
        if self._writing is not None:
            self._writing.result()

    def _write_if_intact(self, check: Callable[[], None], write: Callable[[], None]) -> None:
        finish_saving()  # A checkpoint is of no use without its model.
        try:
            if not self.checks_between_steps:
                check()
        except WorkError:
            self.checks_between_steps = True
        else:
            write()

    def _write(
        self, checkpoint: Checkpoint, lossy_copy: bool, step_seconds: float | None, stall: float
    ) -> None:
        step = checkpoint.snapshot.step
        try:
            for exact in (True, False) if lossy_copy else (True,):
                chunks = self._form.pack(checkpoint, exact=exact)
                path = self._folder.save_checkpoint(step, chunks, exact=exact)
            size = path.stat().st_size
        except Exception as error:
            self._send(SaveFailed(error=kind_of(error), detail=detail_of(error)))
            return
        self.durable_step = step
        self._send(
            Saved(
                step=step,
                step_seconds=step_seconds,
                upload=path,
                upload_bytes=size,
                stall_seconds=stall,
            )
        )
