"""A network with one hidden layer, on a site's arrays."""

from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from emberfl_agent.tasks.classifier import Classifier


@lru_cache(maxsize=64)
def _samples(path: Path) -> list[tuple[np.ndarray, int]]:
    with np.load(path) as arrays:
        inputs, labels = arrays["inputs"], arrays["labels"].tolist()
    return list(zip(inputs.reshape(len(labels), -1), labels, strict=True))


class Arrays(Classifier):
    name = "arrays"

    @property
    def local_tensors(self) -> list[str]:  # type: ignore[override]
        return list(self.params.get("local", ()))

    def model(self) -> nn.Module:
        inputs, classes = self.params["inputs"], self.params["outputs"]
        return nn.Sequential(nn.Linear(inputs, 32), nn.ReLU(), nn.Linear(32, classes))

    def dataset(self, data_dir: Path) -> list[tuple[np.ndarray, int]]:
        return _samples(data_dir / "training.npz")

    def validation_dataset(self, data_dir: Path) -> list[tuple[np.ndarray, int]]:
        return _samples(data_dir / "validation.npz")

    def collate(self, samples: list[tuple[np.ndarray, int]]) -> tuple[Tensor, Tensor]:
        inputs, labels = zip(*samples, strict=True)
        return torch.from_numpy(np.array(inputs)), torch.tensor(labels)
