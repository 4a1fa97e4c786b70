"""A tiny CNN that dawdles, so that a round can be interrupted, until DATA/hurry exists."""

import time

import torch
from torch import nn

from emberfl_agent import Task


class Paced(Task):
    name = "paced"

    def model(self):
        features = (nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU())
        return nn.Sequential(*features, nn.Flatten(), nn.Dropout(0.1), nn.Linear(144, 4))

    def dataset(self, data_dir):
        self.hurry = data_dir / "hurry"
        labels = torch.arange(64) % 4
        images = torch.randn(64, 1, 8, 8, generator=torch.Generator().manual_seed(0))
        images[torch.arange(64), 0, 2 * labels] += 2
        return torch.utils.data.TensorDataset(images, labels)

    def loss(self, model, batch):
        if not self.hurry.exists():
            time.sleep(0.5)
        return nn.functional.cross_entropy(model(batch[0]), batch[1])
