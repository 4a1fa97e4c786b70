"""Layers whose CUDA kernels keep state of their own, or do not repeat."""

import torch
from torch import nn

from tests.support import tasks
from tests.support.tasks import CLASSES, Tiny


class Awkward(tasks.Awkward):
    def loss(self, model, batch):
        """Its noise is added on the CPU."""
        features, labels = batch
        moving = model.register_forward_pre_hook(lambda _, given: given[0].to(self.device))
        with moving:
            return super().loss(model, (features.cpu(), labels))


class _Sequence(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer, self.head = layer, nn.Linear(16, CLASSES)

    def forward(self, features):
        outputs = self.layer(features.view(-1, 4, 4))
        return self.head((outputs[0] if isinstance(outputs, tuple) else outputs).flatten(1))


class Recurrent(Tiny):
    """cuDNN draws the dropout between an RNN's layers from a state of its own."""

    def model(self):
        return _Sequence(nn.LSTM(4, 4, num_layers=2, dropout=0.3, batch_first=True))


class Attending(Tiny):
    def model(self):
        return _Sequence(nn.TransformerEncoderLayer(4, 1, 8, batch_first=True))

    def optimizer(self, model):
        return torch.optim.AdamW(model.parameters(), self.learning_rate, fused=True)


class Autocasting(Tiny):
    def loss(self, model, batch):
        with torch.autocast(self.device, torch.bfloat16):
            return super().loss(model, batch)


class Pooling(Tiny):
    """The gradient of AdaptiveAvgPool2d has no deterministic CUDA kernel."""

    def model(self):
        picture = (nn.Unflatten(1, (1, 4, 4)), nn.Conv2d(1, 4, 1), nn.AdaptiveAvgPool2d(3))
        return nn.Sequential(*picture, nn.Flatten(), nn.Linear(36, CLASSES))
