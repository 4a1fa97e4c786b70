"""A task that takes its classes and its normaliser from the fleet's statistics."""

import time

import torch
from torch import nn

from tests.support.tasks import FEATURES, Tiny


class Described(Tiny):
    name = "described"

    def dataset(self, data_dir):
        while (data_dir / "hold").exists():
            (data_dir / "held").touch()
            time.sleep(0.02)
        return super().dataset(data_dir)

    def describe_data(self, dataset):
        inputs, labels = zip(*(dataset[n] for n in range(len(dataset))), strict=True)
        return {"x": inputs, "first": [x[0] for x in inputs], "kind": [f"k{y}" for y in labels]}

    def model(self):
        x = self.context.statistics["x"]
        model = nn.Linear(FEATURES, len(self.context.statistics["kind"].classes))
        mean, std = torch.tensor(x.mean), torch.tensor(x.std)
        model.register_forward_pre_hook(lambda _, inputs: (inputs[0] - mean) / std)
        return model

    def predictions(self, model, batch):
        return model(batch[0]), batch[1]
