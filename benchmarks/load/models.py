"""Stands in for training: each round's update is its model plus a little noise, made once."""

import asyncio
import hashlib
from dataclasses import dataclass

import numpy as np

from emberfl_shared import codec

PAPER_CNN = {
    "conv1.weight": (32, 1, 5, 5),
    "conv1.bias": (32,),
    "conv2.weight": (64, 32, 5, 5),
    "conv2.bias": (64,),
    "dense.weight": (512, 3136),
    "dense.bias": (512,),
    "out.weight": (10, 512),
    "out.bias": (10,),
}
TINY = {"weight": (10, 784)}
LARGE = {f"layer{n}.weight": (2500, 2500) for n in range(20)}  # 500 MB


@dataclass(frozen=True)
class Blob:
    content: bytes
    sha256: str

    @classmethod
    def of(cls, content: bytes) -> "Blob":
        return cls(content, hashlib.sha256(content).hexdigest())


class Trainer:
    def __init__(self, shapes: dict[str, tuple[int, ...]]) -> None:
        self.layout = {
            name: {"dtype": "float32", "shape": shape, "role": "parameter"}
            for name, shape in shapes.items()
        }
        self.held: str | None = None  # the hash of the model in memory
        self.lock = asyncio.Lock()
        self.update: Blob | None = None
        self._shapes, self._model, self._chance = shapes, {}, np.random.default_rng(0)

    def first_model(self) -> Blob:
        seeded = {name: self._noise(shape, 0.02) for name, shape in self._shapes.items()}
        return Blob.of(b"".join(codec.encode(seeded, {})))

    def train(self, sha256: str, download: bytes) -> None:
        self._model, self.held = codec.decode([download], self._model), sha256
        moved = {
            name: tensor + self._noise(tensor.shape, 1e-4) for name, tensor in self._model.items()
        }
        self.update = Blob.of(b"".join(codec.encode(moved, self._model)))

    def _noise(self, shape: tuple[int, ...], size: float):
        return self._chance.standard_normal(shape, np.float32) * np.float32(size)
