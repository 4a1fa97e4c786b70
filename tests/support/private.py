"""Tasks for differential privacy: some that it must refuse, and one that is built to be audited."""

import torch
from torch import nn
from torch.nn import functional as F

from emberfl_agent import Task
from tests.support.tasks import CLASSES, FEATURES, Tiny


class Dropping(Tiny):
    """With draws of its own, a momentum, a head that stays, and a parameter outside the model."""

    local_tensors = ("3.*",)

    def model(self):
        return nn.Sequential(nn.Linear(FEATURES, 8), nn.Dropout(), nn.Tanh(), nn.Linear(8, CLASSES))

    def optimizer(self, model):
        self.heat = nn.Parameter(torch.ones(()))
        return torch.optim.SGD([*model.parameters(), self.heat], self.learning_rate, momentum=0.9)

    def loss(self, model, batch):
        return F.cross_entropy(model(batch[0]) * self.heat, batch[1])


class Normed(Tiny):
    def model(self):
        return nn.Sequential(super().model(), nn.BatchNorm1d(CLASSES))


class Stepping(Tiny):
    def train_step(self, model, batch, optimizer):
        return 0.0


class Weighing(Tiny):
    def sample_weights(self, dataset):
        return [1] * len(dataset)


class Contrasting(Tiny):
    def loss(self, model, batch):
        one, other = (model(batch[0] + torch.randn_like(batch[0])) for _ in range(2))
        return F.cross_entropy(one @ other.T, torch.arange(len(one)))


class Centring(Tiny):
    def loss(self, model, batch):
        return super().loss(model, (batch[0] - batch[0].mean(0), batch[1]))


class Remembering(Tiny):
    last = 0

    def loss(self, model, batch):
        features, self.last = batch[0] + self.last, batch[0].mean(0)
        return super().loss(model, (features, batch[1]))


class Gathering(Tiny):
    def model(self):
        model = super().model()
        model.register_buffer("seen", torch.zeros(FEATURES))
        return model

    def loss(self, model, batch):
        model.seen += batch[0].sum(0)
        return super().loss(model, batch)


class Overwriting(Tiny):
    def loss(self, model, batch):
        model[0].weight.data.clamp_(max=0.1)
        return super().loss(model, batch)


class Planted(Task):
    """Each sample pushes one weight that is its own, far harder than clipping allows.

    A random half of `params["weights"]` have a sample. The data folder lists them.
    """

    name = "planted"

    def model(self):
        return nn.Embedding.from_pretrained(torch.zeros(self.params["weights"], 1), freeze=False)

    def dataset(self, data_dir):
        return [int(line) for line in (data_dir / "planted").read_text().split()]

    def loss(self, model, batch):
        return -1000 * model(batch).mean()
