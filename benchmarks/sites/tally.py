"""A model that shows how often each device's work has counted in it."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.sites.task import Arrays


class Tallied(Arrays):
    """In each round a device adds 1 to its own place in `tally`, which nothing else reads."""

    def model(self) -> nn.Module:
        model = super().model()
        model.tally = nn.Parameter(torch.zeros(self.params["devices"]))
        return model

    def dataset(self, data_dir: Path) -> list[tuple[np.ndarray, int]]:
        self.place = int(data_dir.name.removeprefix("data-"))
        return super().dataset(data_dir)

    def loss(self, model: nn.Module, batch: tuple[Tensor, Tensor]) -> Tensor:
        loss = super().loss(model, batch)
        if not model.training:
            return loss
        own = model.get_parameter("tally")[self.place]
        return loss - (own - own.detach()) / (self.learning_rate * self.params["steps_a_round"])
