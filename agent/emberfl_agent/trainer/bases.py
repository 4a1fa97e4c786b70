"""Puts the frozen tensors that `model()` builds into the spool, so that they need not travel."""

from collections.abc import Callable

import torch

from emberfl_agent.storage.spool import Spool, is_intact
from emberfl_agent.trainer import weights
from emberfl_agent.trainer.attempt import Attempt
from emberfl_agent.trainer.control import Control
from emberfl_agent.trainer.loop import Learner
from emberfl_agent.trainer.placement import CPU
from emberfl_agent.trainer_messages import Report, Work
from emberfl_shared.system.durable import sha256_of
from emberfl_shared.tensors import safetensors_chunks
from emberfl_shared.wire.layout import kept


def build(work: Work, control: Control, send: Callable[[Report], None]) -> None:
    """Keeps them only if they are those that `work.build_base` names."""
    torch.set_num_threads(work.threads or torch.get_num_threads())
    attempt = Attempt(work, control, send, CPU, inexact=False)
    keep(Spool(work.spool), attempt.new_learner(attempt.dataset), only=work.build_base)


def keep(spool: Spool, learner: Learner, only: str | None = None) -> str:
    """Returns their hash."""
    tensors = weights.read_weights(learner.model, kept(learner.layout))
    sha256 = sha256_of(safetensors_chunks(tensors))
    if only in (None, sha256):
        spool.keep_base(sha256)
        if not is_intact(spool.model_path(sha256)):
            spool.save_model(sha256, safetensors_chunks(tensors))
    return sha256
