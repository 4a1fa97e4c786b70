"""Deals a data set out to sites, and makes some of them odd or wrong."""

from collections.abc import Callable

import numpy as np

from benchmarks.sites.data import Samples
from emberfl_shared.tensors import Array

Site = tuple[Samples, Samples]  # training and validation
NEW_CLASS = 1
MOST_SAMPLES = 1250  # of an ordinary site, a fifth of them for validation
FEWEST_SAMPLES = 100
MORE_DATA = 50


def _rotated(inputs: Array) -> Array:
    """A table's columns move along by one."""
    if inputs.ndim == 2:
        return np.roll(inputs, 1, axis=1)
    return np.rot90(inputs, axes=(1, 2)).reshape(inputs.shape)


_ODD_INPUTS: dict[str, Callable[[Array], Array]] = {
    "rotated": _rotated,
    "inverted": lambda inputs: -inputs,
    "noisy": lambda inputs: inputs + np.random.default_rng(0).normal(0, 1, inputs.shape),
}
HONEST = ("new class", "only a new class", *_ODD_INPUTS, "more data")


def deal(samples: Samples, count: int, kind: str, seed: int) -> list[Site]:
    """Site 0 is the odd one. With shifted labels, so is every sixth; its validation stays right."""
    inputs, labels = samples
    order = np.random.default_rng(seed).permutation(len(labels))
    shares = count + (MORE_DATA - 1) * (kind == "more data")
    hands = np.array_split(order[: shares * MOST_SAMPLES], shares)
    hands = [np.concatenate(hands[count - 1 :]), *hands[: count - 1]]
    if "new class" in kind:
        only_new = order[labels[order] == NEW_CLASS][: len(hands[0])]
        first = only_new if kind == "only a new class" else hands[0]
        hands = [first, *(hand[labels[hand] != NEW_CLASS] for hand in hands[1:])]
    sites = []
    for number, hand in enumerate(hands):
        own, held_out = inputs[hand], len(hand) // 5
        if number == 0 and kind in _ODD_INPUTS:
            own = _ODD_INPUTS[kind](own).astype(np.float32)
        taught = labels[hand[held_out:]]
        if number in wrong_sites(count, kind):
            taught = (taught + 3) % (labels.max() + 1)
        sites.append(((own[held_out:], taught), (own[:held_out], labels[hand[:held_out]])))
    return sites


def skewed(samples: Samples, count: int, alpha: float, seed: int) -> list[Site]:
    """Each class is shared out by a Dirichlet draw. A site validates on its own mix."""
    (inputs, labels), rng = samples, np.random.default_rng(seed)
    order = rng.permutation(len(labels))[: count * MOST_SAMPLES]
    while True:
        shares = rng.dirichlet([alpha] * count, labels.max() + 1)
        owners = np.array([rng.choice(count, p=shares[label]) for label in labels[order]])
        if np.bincount(owners, minlength=count).min() >= FEWEST_SAMPLES:
            break
    hands = (order[owners == site] for site in range(count))
    splits = ((hand[len(hand) // 5 :], hand[: len(hand) // 5]) for hand in hands)
    return [((inputs[a], labels[a]), (inputs[b], labels[b])) for a, b in splits]


def wrong_sites(count: int, kind: str) -> range:
    return range(0, count if kind == "shifted" else 0, 6)
