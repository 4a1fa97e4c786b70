"""A task whose model has a frozen layer, and a BatchNorm that an exporter could fold away."""

from torch import nn

from tests.support.tasks import Tiny


class Normed(Tiny):
    def model(self):
        frozen = nn.Conv2d(1, 2, 1).requires_grad_(False)
        features = (nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.ReLU(), nn.Dropout(), nn.Flatten())
        return nn.Sequential(nn.Unflatten(1, (1, 4, 4)), frozen, *features, nn.Linear(12, 4))
