"""A task with a tensor of every role: frozen, shared, tied, and local ones of both kinds."""

from torch import nn

from tests.support.tasks import CLASSES, FEATURES, Tiny


class Personal(Tiny):
    name = "personal"
    local_tensors = ("head.*", "norm.*")

    def model(self):
        model, classes = nn.Sequential(), len(self.params.get("classes", range(CLASSES)))
        model.base = nn.Linear(FEATURES, 256).requires_grad_(False)
        model.body = nn.Linear(256, 16)
        model.norm = nn.BatchNorm1d(16)
        model.first, model.second = nn.Linear(16, 16), nn.Linear(16, 16)
        model.second.weight = model.first.weight
        model.head = nn.Linear(16, classes)
        return model

    def predictions(self, model, batch):
        return model(batch[0]), batch[1]


class Shared(Personal):
    name = "shared"
    local_tensors = ()
