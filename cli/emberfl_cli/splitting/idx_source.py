"""Digits in IDX files."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from emberfl_agent.tasks import idx
from emberfl_shared.errors import EmberError
from emberfl_shared.tensors import Array

_SPLITS: tuple[idx.Split, ...] = ("train", "t10k")


class IdxSource:
    def __init__(self, data: Path, task: str) -> None:
        self._parts = {split: part for split in _SPLITS if (part := idx.read_split(data, split))}
        if "train" not in self._parts:
            raise EmberError(f"{data} has no train-images-idx3-ubyte, gzipped or not")
        self.job = {"task": task}
        self.labels = np.concatenate([labels for _, labels in self._parts.values()])
        self.groups = np.arange(len(self.labels))
        self.held_out = self.groups >= len(self._parts["train"][1])

    def write(self, owners: Array, folders: Sequence[Path]) -> None:
        for split, (images, labels) in self._parts.items():
            theirs = owners[self.held_out == (split == "t10k")]
            for owner, folder in enumerate(folders):
                idx.write_split(folder, split, images[theirs == owner], labels[theirs == owner])
