"""Tiny tasks that read the folders of samples.py. Load one as `tests/support/tasks.py:Class`.

All sleep `params["step_seconds"]` in each step, and validate on samples of their own.
"""

import json
import os
import random
import signal
import time

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from emberfl_agent import Task

FEATURES = 16
CLASSES = 4


class Files:
    def __init__(self, folder):
        self.paths = list(folder.glob("*.json"))

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, position):
        features, label = json.loads(self.paths[position].read_text())
        return torch.tensor(features), label


class Tiny(Task):
    name = "tiny"

    def model(self):
        hidden = self.params.get("hidden", 8)
        return nn.Sequential(nn.Linear(FEATURES, hidden), nn.ReLU(), nn.Linear(hidden, CLASSES))

    def dataset(self, data_dir):
        return Files(data_dir)

    def sample_ids(self, dataset):
        return [path.name for path in dataset.paths]

    def validation_dataset(self, data_dir):
        labels = torch.arange(40) % CLASSES
        noise = torch.randn(40, FEATURES, generator=torch.Generator().manual_seed(0))
        features = (torch.arange(FEATURES) % CLASSES == labels[:, None]) + 0.5 * noise
        return torch.utils.data.TensorDataset(features, labels)

    def loss(self, model, batch):
        if model.training:
            time.sleep(self.params.get("step_seconds", 0) * int(os.getenv("TASK_SLOWDOWN", "1")))
        features, labels = batch
        return F.cross_entropy(model(features), labels)

    def metrics(self, model, batch):
        features, labels = batch
        return {"accuracy": (model(features).argmax(1) == labels).float().mean()}


class AwkwardModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(4, 4, 2, padding=1).to(memory_format=torch.channels_last)
        self.transposed = nn.Parameter((torch.randn(16, 36) / 6).T)
        self.norm = nn.BatchNorm1d(16)
        self.dropout = nn.Dropout(0.2)
        self.narrow = nn.Linear(16, 16).to(torch.bfloat16)
        self.embedding = nn.Embedding(CLASSES, 16)
        self.output = nn.Linear(16, CLASSES)
        self.embedding.weight = self.output.weight
        self.register_buffer("mask", torch.arange(16) != 3)
        self.register_buffer("drift", torch.zeros(()), persistent=False)

    def forward(self, features):
        hidden = self.conv(features.view(-1, 4, 2, 2)).flatten(1) @ self.transposed
        hidden = self.dropout(self.norm(hidden).relu()) * self.mask
        hidden = hidden + self.narrow(hidden.bfloat16()).float()
        if self.training:
            self.drift = self.drift + 0.001
        return self.output(hidden * (1 + self.drift) + self.embedding.weight.mean(0))


class Awkward(Tiny):
    """Every kind of state and randomness that a resume could lose. Needs batches of two or more."""

    name = "awkward"

    def __init__(self):
        self.batches_seen = 0

    def model(self):
        return AwkwardModel()

    def loss(self, model, batch):
        features, labels = batch
        self.batches_seen += 1
        noise = torch.from_numpy(np.random.normal(0, 0.05, features.shape)).float()
        features = (features + noise) * random.uniform(0.9, 1.1)
        return super().loss(model, (features, labels)) * (1 + 1 / self.batches_seen)

    def optimizer(self, model):
        return torch.optim.Adam(model.parameters(), lr=self.learning_rate)

    def scheduler(self, optimizer, steps):
        return torch.optim.lr_scheduler.MultiStepLR(optimizer, [steps // 3, 2 * steps // 3], 0.5)

    def state_dict(self):
        return {"batches_seen": self.batches_seen}

    def load_state_dict(self, state):
        self.batches_seen = state["batches_seen"]


class FrozenBackbone(Tiny):
    """About 330 kB that never change, under a head of 5 kB."""

    name = "frozen-backbone"

    def model(self):
        backbone = nn.Sequential(
            nn.Linear(FEATURES, 256), nn.BatchNorm1d(256), nn.ReLU(), nn.Linear(256, 300)
        )
        model = nn.Sequential()
        model.add_module("backbone", backbone.requires_grad_(False))
        model.add_module("head", nn.Linear(300, CLASSES))
        return model


class Faulty(Tiny):
    """Fails in the way that `params["fault"]` names, or else a file `fault` among its samples."""

    name = "faulty"

    def dataset(self, data_dir):
        marker = data_dir / "fault"
        self.fault = marker.read_text() if marker.exists() else self.params.get("fault")
        return super().dataset(data_dir)

    def loss(self, model, batch):
        loss = super().loss(model, batch)
        match self.fault if model.training else None:
            case "nan":
                return loss * float("nan")
            case "memory":
                torch.empty(1 << 60, dtype=torch.uint8)
            case "import":
                import a_package_that_is_not_installed  # noqa: F401
            case "bug":
                raise ValueError("a bug in the task")
            case "exit":
                raise SystemExit(2)
            case "SIGILL" | "SIGKILL":
                os.kill(os.getpid(), signal.Signals[self.fault])
        return loss
