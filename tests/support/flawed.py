"""Tasks with the mistakes that `check-task` and `doctor` are there to name."""

import os
import signal
import time

import numpy as np
import torch
from torch import nn

from emberfl_agent import Task

calls = 0


class Sound(Task):
    name = "flawed"

    def model(self):
        print("Tasks print things.")
        return nn.Linear(4, 1)

    def dataset(self, data_dir):
        return list(torch.randn(64, 4))

    def loss(self, model, batch):
        return model(batch * self.factor()).square().mean()

    def factor(self):
        return 1


class WarmingUp(nn.Linear):
    seen = 0

    def forward(self, batch):
        self.seen += 1
        return super().forward(batch) * (1 + 1 / self.seen)


class Forgetful(Sound):
    def __init__(self):
        self.average, self.kept = 1.0, 0
        self.generator = np.random.default_rng(0)

    def model(self):
        return nn.Sequential(WarmingUp(4, 1))

    def factor(self):
        global calls
        calls += 1
        self.kept += 1
        self.average *= 0.9
        return self.average + self.generator.random() + 1 / calls

    def state_dict(self):
        return {"kept": self.kept}

    def load_state_dict(self, state):
        self.kept = state["kept"]


class Logging(Sound):
    def factor(self):
        self.last_call = time.time()
        return 1


class Unseeded(Sound):
    def __init__(self):
        self.generator = np.random.default_rng()

    def factor(self):
        return self.generator.random()


class Noise:
    def __len__(self):
        return 64

    def __getitem__(self, position):
        return np.random.default_rng().random(4, np.float32)


class NoisyData(Sound):
    def dataset(self, data_dir):
        return Noise()


class Unordered(Sound):
    def dataset(self, data_dir):
        return [torch.full((4,), int(name) / 64) for name in {str(n) for n in range(64)}]


class Unloadable(Forgetful):
    def load_state_dict(self, state):
        raise KeyError("another key")


class Closure(Sound):
    def __init__(self):
        factors = iter(range(1, 1000))
        self.factor = lambda: 1 / next(factors)


class NeedsParams(Sound):
    def model(self):
        return nn.Linear(4, self.params["outputs"])


class IllegalStep(Sound):
    def factor(self):
        os.kill(os.getpid(), signal.SIGILL)
