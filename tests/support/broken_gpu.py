"""Makes a torch without CUDA claim a GPU, which then fails as a wrong wheel's does."""

import os
import signal
from pathlib import Path

import torch
from torch import nn

from emberfl_agent import Task


def first_kernel():
    with Path(os.environ["GPU_TRIES"]).open("a") as tries:
        tries.write("x")
    if os.environ["GPU_FAULT"] == "dies":
        os.kill(os.getpid(), signal.SIGSEGV)
    raise RuntimeError("CUDA error: no kernel image is available for execution on the device")


torch.backends.cuda.is_built = torch.cuda.is_available = lambda: True
torch.cuda._lazy_init = first_kernel


class Line(Task):
    name = "line"

    def model(self):
        return nn.Linear(4, 1)

    def dataset(self, data_dir):
        return list(torch.randn(64, 4))

    def loss(self, model, batch):
        return model(batch).square().mean()
