"""Puts the tensors that `model()` builds into the spool, so that they need not travel."""

from collections.abc import Callable

import torch

from emberfl_agent.storage.spool import Spool, is_intact
from emberfl_agent.trainer import weights
from emberfl_agent.trainer.attempt import Attempt
from emberfl_agent.trainer.control import Control
from emberfl_agent.trainer.loop import Learner
from emberfl_agent.trainer.placement import CPU
from emberfl_agent.trainer_messages import ModelPart, Report, Work
from emberfl_shared.system.durable import sha256_of
from emberfl_shared.tensors import safetensors_chunks
from emberfl_shared.wire.layout import averaged, kept, local

_PARTS = {"frozen": kept, "changing": averaged, "local": local}


def build(work: Work, control: Control, send: Callable[[Report], None]) -> None:
    """Keeps each part only if it is the one that `work.build` names."""
    torch.set_num_threads(work.threads or torch.get_num_threads())
    attempt = Attempt(work, control, send, CPU, inexact=False)
    learner = attempt.new_learner(attempt.dataset)
    for part, sha256 in work.build.items():
        keep(Spool(work.spool), learner, part, only=sha256)


def keep(
    spool: Spool, learner: Learner, part: ModelPart = "frozen", only: str | None = None
) -> str:
    """Returns their hash."""
    tensors = weights.read_weights(learner.model, _PARTS[part](learner.layout))
    sha256 = sha256_of(safetensors_chunks(tensors))
    if only in (None, sha256):
        if part == "frozen":
            spool.keep_base(sha256)
        if not is_intact(spool.model_path(sha256)):
            spool.save_model(sha256, safetensors_chunks(tensors))
    return sha256
