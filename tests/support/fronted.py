"""A task that can be split, and ways in which one cannot."""

import torch
from torch import nn

from tests.support.tasks import CLASSES, FEATURES, Tiny


class Fronted(Tiny):
    name = "fronted"
    fixed_inputs = True

    def model(self):
        front = nn.Linear(FEATURES, FEATURES).requires_grad_(False)
        norm = nn.BatchNorm1d(24) if self.params.get("norm", True) else nn.Identity()
        rest = nn.Linear(FEATURES, 24), norm, nn.Dropout(0.1), nn.Linear(24, CLASSES)
        return nn.Sequential(front, nn.ReLU(), *rest)

    def predictions(self, model, batch):
        return model(batch[0]), batch[1]


class Weighted(Fronted):
    def sample_weights(self, dataset):
        return [1 + dataset[position][1] for position in range(len(dataset))]


class Unfixed(Fronted):
    fixed_inputs = False


class Scaling(Fronted):
    def loss(self, model, batch):
        return super().loss(model, (batch[0] * 2, batch[1]))


class Reconstructing(Fronted):
    def loss(self, model, batch):
        return (model(batch[0]) - batch[0][:, :CLASSES]).square().mean()


class FittedToData(Fronted):
    scale = 1.0

    def dataset(self, data_dir):
        self.scale = float(len(found := super().dataset(data_dir)))
        return found

    def loss(self, model, batch):
        return super().loss(model, batch) * self.scale


class Stepping(Fronted):
    def train_step(self, model, batch, optimizer):
        return super().train_step(model, (batch[0] * 2, batch[1]), optimizer)


class Collating(Fronted):
    def collate(self, samples):
        return torch.utils.data.default_collate(samples)
