"""What an attempt takes from the job's state on this device, and what it leaves for the next."""

import logging
from fnmatch import fnmatchcase

import numpy as np

from emberfl_agent.storage.job_state import JobState, Part
from emberfl_agent.storage.spool import named_hash
from emberfl_agent.trainer import weights
from emberfl_agent.trainer.failures import WorkError
from emberfl_agent.trainer.loop import Learner
from emberfl_agent.trainer_messages import Work
from emberfl_shared import class_rows, codec
from emberfl_shared.system.durable import sha256_of
from emberfl_shared.tensors import Tensors, from_safetensors, safetensors_chunks
from emberfl_shared.wire.layout import TensorSpec, local

log = logging.getLogger(__name__)


class LastingState:
    def __init__(self, work: Work, first: Tensors) -> None:
        """`first` has the local tensors as the job began with them."""
        self._store, self._start = JobState(work.job_state), work.start
        self._assignment = work.assignment
        self.is_lost = False
        own = self._own(first) if first else {}
        self.local = first | own
        # A score would then be of a model that is never promoted.
        self.is_untrained = bool(first and self._start.personalised and not own)

    def of_steps(self) -> Tensors:
        """What the update steps kept. It does not carry over from another job."""
        accepted = self._start.accepted
        content = self._read("steps") if accepted and accepted.job == self._assignment.job else None
        return codec.decode([content], {}) if content else {}

    def stage(self, update: str, of_steps: Tensors, learner: Learner) -> None:
        """Call this ahead of the result, so that no update can be sent without its state."""
        own = weights.read_weights(learner.model, local(learner.layout))
        for name, array in own.items():
            if not np.isfinite(array).all() and np.isfinite(self.local[name]).all():
                raise WorkError("diverged", f"{name} holds NaN or infinite values")
        if own:
            self._store.stage("local", self._assignment.id, update, safetensors_chunks(own))
        if of_steps:
            try:
                self._store.stage("steps", self._assignment.id, update, codec.encode(of_steps, {}))
            except OSError as error:  # A device with a read-only home still has its update to give.
                log.warning("What compression left out cannot be kept for next time: %s", error)

    def _own(self, first: Tensors) -> Tensors:
        content = self._read("local")
        if content is None and self._start.accepted:
            self.is_lost = True
            log.warning("The local tensors of %s are lost, and begin anew", self._assignment.job)
        own = {
            name: array
            for name, array in (from_safetensors(content) if content else {}).items()
            if name in first and not any(fnmatchcase(name, p) for p in self._start.reinitialize)
        }
        accepted = self._start.accepted
        is_carried = accepted and accepted.job != self._assignment.job
        return self._refitted(own, first) if is_carried else own

    def _refitted(self, own: Tensors, first: Tensors) -> Tensors:
        """Another job may have had other classes, or other shapes."""
        layout = {
            name: TensorSpec(dtype=array.dtype.name, shape=array.shape, role="local")
            for name, array in first.items()
        }
        recipe = self._assignment.recipe
        classes = class_rows.names_in(recipe.task, recipe.params, self._assignment.statistics)
        shapes = {name: array.shape for name, array in own.items()}
        rows = class_rows.row_map(shapes, layout, self._start.classes, classes)
        fitted = {name: rows.apply(name, array) for name, array in own.items()}
        return {
            name: array.astype(first[name].dtype, copy=False)
            for name, array in fitted.items()
            if array.shape == first[name].shape
        }

    def _read(self, part: Part) -> bytes | None:
        accepted = self._start.accepted
        for path in self._store.files(part, accepted) if accepted else ():
            try:
                content = path.read_bytes()
            except OSError as error:  # It may pass, and no other copy exists.
                raise WorkError("spool_unusable", f"cannot read {path}: {error}") from error
            if sha256_of([content]) == named_hash(path):
                return content
            log.warning("Going on without the job's state in %s, which is damaged", path)
        return None
