"""Ways to deal one data set out to a fleet. Every sample goes to exactly one device."""

from collections.abc import Callable

import numpy as np

from emberfl_shared.errors import EmberError
from emberfl_shared.tensors import Array
from emberfl_simulator.scenario import Training


def split(
    training: Training, size: int, labels: Callable[[], Array], devices: int, seed: int
) -> list[Array]:
    """Each device's positions in the data set. None is left empty."""
    least = devices * (training.shards if training.split == "shards" else 1)
    if size < least:
        raise EmberError(f"{size} samples are too few for this split, which needs {least}")
    chance = np.random.default_rng(seed)
    order = chance.permutation(size)
    match training.split:
        case "shards":
            by_label = order[np.argsort(labels()[order], kind="stable")]
            shards = np.array_split(by_label, least)
            hands = chance.permutation(least).reshape(devices, -1)
            return [np.concatenate([shards[n] for n in hand]) for hand in hands]
        case "dirichlet" | "quantity":
            one_each, rest = order[:devices], order[devices:]
            pools = [rest]
            if training.split == "dirichlet":
                classes = labels()[rest]
                pools = [rest[classes == label] for label in np.unique(classes)]
            dealt = [_dirichlet(pool, devices, training.alpha, chance) for pool in pools]
            return [np.concatenate(p) for p in zip(one_each[:, None], *dealt, strict=True)]
    return np.array_split(order, devices)


def _dirichlet(pool: Array, devices: int, alpha: float, chance: np.random.Generator) -> list[Array]:
    shares = chance.dirichlet(np.full(devices, alpha))
    return np.split(pool, np.rint(np.cumsum(shares)[:-1] * len(pool)).astype(int))


def alike(shares: list[Array], labels: Array, test_labels: Array, seed: int) -> list[Array]:
    """Deals test data out, so that each device has as much of each class as it trains on."""
    order = np.random.default_rng(seed).permutation(len(test_labels))
    sizes = np.array([len(share) for share in shares])
    dealt = []
    for label in np.unique(test_labels):
        held = np.array([np.count_nonzero(labels[share] == label) for share in shares])
        ends = np.cumsum(held if held.any() else sizes)
        pool = order[test_labels[order] == label]
        dealt.append(np.split(pool, np.rint(ends[:-1] / ends[-1] * len(pool)).astype(int)))
    return [np.concatenate(parts) for parts in zip(*dealt, strict=True)]
