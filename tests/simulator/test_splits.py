from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from emberfl_shared.errors import EmberError
from emberfl_simulator.scenario import Training
from emberfl_simulator.training.splits import split

LABELS = np.arange(2000) % 10


def deal(kind, labels=LABELS, devices=20, seed=0, **settings):
    training = Training(data=Path(), split=kind, **settings)
    return split(training, len(labels), lambda: labels, devices, seed)


@given(
    kind=st.sampled_from(["iid", "shards", "dirichlet", "quantity"]),
    devices=st.integers(1, 20),
    spare=st.integers(0, 100),
    classes=st.integers(1, 12),
    alpha=st.sampled_from([0.001, 0.5, 1e6]),
    seed=st.integers(0, 2**63 - 1),
)
def test_each_sample_goes_to_one_device_and_none_is_left_empty(
    kind, devices, spare, classes, alpha, seed
):
    labels = np.arange(devices * (2 if kind == "shards" else 1) + spare) % classes
    shares, again = (deal(kind, labels, devices, seed, alpha=alpha) for _ in range(2))
    assert len(shares) == devices
    assert all(len(share) for share in shares)
    assert sorted(np.concatenate(shares)) == list(range(len(labels)))
    assert all(map(np.array_equal, shares, again))


def test_shards_limit_the_classes_of_a_device():
    assert {len(set(LABELS[share])) for share in deal("shards")} <= {1, 2}
    assert {len(set(LABELS[share])) for share in deal("iid")} == {10}


def test_a_small_alpha_skews_labels_or_quantities():
    def commonest(alpha):
        shares = deal("dirichlet", alpha=alpha)
        return np.mean([np.bincount(LABELS[share]).max() / len(share) for share in shares])

    assert commonest(0.05) > 0.6 > 0.2 > commonest(1000)
    skewed, even = ([len(s) for s in deal("quantity", alpha=alpha)] for alpha in (0.3, 1e5))
    assert max(skewed) > 20 * min(skewed)
    assert max(even) < 1.1 * min(even)


def test_too_few_samples():
    with pytest.raises(EmberError, match=r"30 samples are too few.*needs 40"):
        deal("shards", LABELS[:30])
