"""A task that needs no data, to learn whether this torch can train on this hardware."""

from pathlib import Path

import torch
from torch import Tensor, nn

from emberfl_agent.task import Task

Batch = tuple[Tensor, Tensor]


class SelfTest(Task):
    name = "self-test"

    def model(self) -> nn.Module:
        # Convolutions and matrix products come from separate libraries, which fail separately.
        features = (nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2))
        return nn.Sequential(*features, nn.Flatten(), nn.Dropout(), nn.Linear(16 * 15 * 15, 4))

    def dataset(self, data_dir: Path) -> list[Batch]:
        return list(zip(torch.randn(20, 3, 32, 32), torch.arange(20) % 4, strict=True))

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        return nn.functional.cross_entropy(model(batch[0]), batch[1])
