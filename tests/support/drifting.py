"""A task whose device holds one file, which is replaced each night."""

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from emberfl_agent import Task


class Drifting(Task):
    name = "drifting"

    def model(self):
        model, hidden = nn.Sequential(), self.params.get("hidden", 16)
        model.base = nn.Linear(16, 32).requires_grad_(False)
        model.body, model.bend = nn.Linear(32, hidden), nn.ReLU()
        model.head = nn.Linear(hidden, 4)
        return model

    def dataset(self, data_dir):
        return _rows(data_dir, slice(200, None))

    def validation_dataset(self, data_dir):
        return _rows(data_dir, slice(200))

    def loss(self, model, batch):
        return F.cross_entropy(*self.predictions(model, batch))

    def predictions(self, model, batch):
        return model(batch[0]), batch[1]


class OwnHeads(Drifting):
    local_tensors = ("head.*",)


class Unvalidated(Drifting):
    name = "unvalidated"
    validation_dataset = Task.validation_dataset


def _rows(folder, which):
    with np.load(folder / "night.npz") as night:
        return torch.utils.data.TensorDataset(*(torch.tensor(night[key][which]) for key in "xy"))
