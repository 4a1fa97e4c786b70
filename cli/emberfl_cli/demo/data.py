"""Deals a set of handwritten digits out to the demo's devices."""

from pathlib import Path

import numpy as np

from emberfl_agent.tasks import idx
from emberfl_shared.errors import EmberError
from emberfl_shared.tensors import Array

Samples = tuple[Array, Array]
TEST_SHARE = 0.2


def deal(mnist: Path | None, folders: list[Path], seed: int) -> None:
    """Each folder gets an equal random share of the training set and of the test set."""
    random = np.random.default_rng(seed)
    train, test = _mnist(mnist) if mnist else _digits(random)
    splits: dict[idx.Split, Samples] = {"train": train, "t10k": test}
    for name, (images, labels) in splits.items():
        shares = np.array_split(random.permutation(len(labels)), len(folders))
        for folder, share in zip(folders, shares, strict=True):
            folder.mkdir(parents=True, exist_ok=True)
            idx.write_split(folder, name, images[share], labels[share])


def _mnist(folder: Path) -> tuple[Samples, Samples]:
    train, test = idx.read_split(folder, "train"), idx.read_split(folder, "t10k")
    if train is None or test is None:
        missing = "train" if train is None else "t10k"
        raise EmberError(f"{folder} has no {missing}-images-idx3-ubyte, gzipped or not")
    return train, test


def _digits(random: np.random.Generator) -> tuple[Samples, Samples]:
    from sklearn.datasets import load_digits

    digits = load_digits()
    images, labels = np.rint(digits.images * 255 / 16).astype(np.uint8), digits.target
    test, train = np.split(random.permutation(len(labels)), [int(TEST_SHARE * len(labels))])
    return (images[train], labels[train]), (images[test], labels[test])
