"""Carries out one assignment, from the spool's models to a result in the spool."""

import importlib
import logging
from collections.abc import Callable

import torch

from emberfl_agent.round_kinds import KINDS
from emberfl_agent.trainer import masking, packing
from emberfl_agent.trainer.accelerator import chosen_device
from emberfl_agent.trainer.attempt import Attempt
from emberfl_agent.trainer.control import Control
from emberfl_agent.trainer.failures import WorkError, kind_of
from emberfl_agent.trainer.loading import digest_of, load_task
from emberfl_agent.trainer.models import finish_saving
from emberfl_agent.trainer.placement import CPU
from emberfl_agent.trainer_messages import Report, Work
from emberfl_shared.wire.protocol import Result

_RUNS: dict[str, Callable[[Attempt], Result]] = {
    kind: importlib.import_module(f"emberfl_agent.trainer.kinds.{kind}").run for kind in KINDS
}
_DEFAULT_THREADS = torch.get_num_threads()
_inexact_jobs: set[str] = set()  # They use an operation that has no deterministic CUDA kernel.
log = logging.getLogger(__name__)


def carry_out(work: Work, control: Control, send: Callable[[Report], None]) -> Result:
    """Raises StopRequestedError if told to stop. Nothing is sent once this has ended."""
    torch.set_num_threads(work.threads or _DEFAULT_THREADS)
    load_task(work.source.task)  # First, so that a failure to import it is not put down to a GPU.
    _require_same_code(work)
    if work.assignment.job not in _inexact_jobs or not work.may_be_inexact:
        try:
            return _attempt(work, control, send, exact=True)
        except RuntimeError as error:
            if kind_of(error) != "nondeterministic" or not work.may_be_inexact:
                raise
            cause = str(error).partition(", but you set")[0]
            log.warning("Resuming %s will be inexact on the GPU: %s", work.assignment.job, cause)
            _inexact_jobs.add(work.assignment.job)
    return _attempt(work, control, send, exact=False)


def _attempt(
    work: Work, control: Control, send: Callable[[Report], None], *, exact: bool
) -> Result:
    kind = work.assignment.kind
    wanted = work.accelerator if KINDS[kind].uses_gpu else "cpu"
    with chosen_device(wanted, send, exact=exact) as device:
        try:
            attempt = Attempt(work, control, send, device, inexact=not exact and device is not CPU)
            if work.seal_to:
                return packing.pack(attempt, work.seal_to)
            result = masking.guarded(_RUNS[kind], attempt)
        finally:
            finish_saving()
    attempt.folder.save_result(result)
    return result


def _require_same_code(work: Work) -> None:
    assignment, digest = work.assignment, digest_of(work.source.task)
    if assignment.task_digest not in (None, digest):
        raise WorkError(
            "task_version",
            f"the job runs the code of {assignment.recipe.task} that has the digest "
            f"{assignment.task_digest}, and this device's has {digest or 'none'}. Give it the "
            "same files as the job began with, or submit a new job",
        )
