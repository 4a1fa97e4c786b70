"""From updates to the next model. Expected values are worked out in the tests, from the papers."""

import math
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from emberfl_aggregator.decisions.merging import robust
from emberfl_aggregator.decisions.merging.merge import Memory
from emberfl_aggregator.decisions.merging.suspicion import Standing
from tests.support.merging import UNDEFENDED, merged, model, update

ZERO = model([0, 0])
FIVE = [([0, 8], 1), ([1, 4], 1), ([2, 5], 2), ([6, 7], 4), ([91, -44], 2)]


@pytest.mark.parametrize(
    ("job", "expected"),
    [
        ({}, [(1 + 4 + 24 + 182) / 10, (8 + 4 + 10 + 28 - 88) / 10]),
        ({"weighting": "equal"}, [20, -4]),
        ({"averaging": "median"}, [2, 5]),
        ({"averaging": "trimmed_mean"}, [(1 + 2 + 6) / 3, (4 + 5 + 7) / 3]),
        # Squared distances to the two nearest sum to 30, 19, 15, 54 and over 19,000.
        ({"averaging": "multi_krum"}, [(1 + 4 + 24) / 8, (8 + 4 + 10 + 28) / 8]),
    ],
)
def test_each_rule_on_five_updates(job, expected):
    updates = [update(model(values), ZERO, samples) for values, samples in FIVE]
    assert merged(ZERO, updates, **UNDEFENDED, **job).model["w"] == pytest.approx(expected)


def test_the_median_of_an_even_number_lies_between_the_middle_two():
    updates = [update(model(values), ZERO) for values, _ in FIVE[:4]]
    assert merged(ZERO, updates, **UNDEFENDED, averaging="median").model["w"].tolist() == [1.5, 6]


def test_krum_counts_only_n_minus_f_minus_2_neighbours():
    # The scores are 101, 82, 181, 104 and 148. With a third neighbour, 22 would be the one to go.
    updates = [update(model([value, 0]), ZERO) for value in (0, 1, 10, 20, 22)]
    result = merged(ZERO, updates, **UNDEFENDED, averaging="multi_krum")
    assert result.model["w"][0] == (0 + 1 + 20 + 22) / 4


def test_blocks_and_tensors_are_put_back_in_their_places(monkeypatch):
    monkeypatch.setattr(robust, "BLOCK_BYTES", 1)
    values = np.random.default_rng(0).normal(size=(5, 700)).astype(np.float32)
    models = [
        model(row[:400].reshape(20, 20), a=row[400:]) | {"count": np.array(n)}
        for n, row in enumerate(values)
    ]
    updates = [update(each, models[0]) for each in models]
    result = merged(models[0], updates, **UNDEFENDED, averaging="median").model
    assert [*result["w"].ravel(), *result["a"]] == np.median(values, axis=0).tolist()
    assert result["count"] == 4


# The averaged change is 1, and then 0.05. So Adam's and Yogi's first moments are 0.1 and 0.095,
# and their second moments 0.01 and then 0.99 * 0.01 + 0.000025, or 0.01 - 0.000025.
@pytest.mark.parametrize(
    ("optimizer", "moves"),
    [
        ("none", [1, 0.05]),
        ("fedavgm", [1, 0.9 + 0.05]),
        (
            "fedadam",
            [
                0.01 * math.sqrt(0.0199) / 0.19 * 0.1 / 0.101,
                0.01 * math.sqrt(0.029701) / 0.271 * 0.095 / (math.sqrt(0.009925) + 0.001),
            ],
        ),
        ("fedyogi", [0.01 * 0.1 / 0.101, 0.01 * 0.095 / (math.sqrt(0.009975) + 0.001)]),
    ],
)
def test_two_steps_of_each_server_optimizer(optimizer, moves):
    current, memory = ZERO, None
    for change, move in zip((1, 0.05), moves, strict=True):
        updates = [update(model(current["w"] + np.array([change, -change])), current)]
        result = merged(current, updates, memory, **UNDEFENDED, server_optimizer=optimizer)
        assert result.model["w"] - current["w"] == pytest.approx([move, -move], rel=1e-5)
        current, memory = result.model, result.memory


def test_a_late_update_brings_its_change_over_the_root_of_one_plus_its_staleness():
    old, current = model([0], running_var=[9]), model([10], running_var=[1])
    late = update(model([4], running_var=[2]), old, staleness=3)
    fresh = update(model([11], running_var=[4]), current)
    result = merged(current, [late, fresh], **UNDEFENDED).model
    assert result["w"] == 10 + (4 / 2 + 1) / 2
    assert result["running_var"] == 3, "as a change, from 9 to 2, it would turn negative"


def test_the_guard_changes_no_bit_of_an_ordinary_round():
    values = np.random.default_rng(0).normal(size=(4, 50))
    base = model(np.zeros(50))
    updates = [update(model(row), base, 10 + 9 * n) for n, row in enumerate(values)]
    guarded, plain = merged(base, updates), merged(base, updates, **UNDEFENDED)
    assert guarded.model["w"].tobytes() == plain.model["w"].tobytes()
    assert guarded.remarks == {}


def test_the_guard_shrinks_a_huge_change_and_its_weight():
    result = merged(ZERO, [update(model([value, 0]), ZERO) for value in (1, 1, 30)])
    assert result.model["w"][0] == pytest.approx((1 + 1 + 0.1 * 3) / 2.1)
    assert list(result.remarks) == [2]


def test_the_guard_caps_a_sample_count_at_five_times_the_median():
    updates = [update(model([v, 0]), ZERO, n) for v, n in ((1, 10), (1, 10), (-1, 10**9))]
    result = merged(ZERO, updates)
    assert result.model["w"][0] == pytest.approx((10 + 10 - 50) / 70)
    assert "counted as 50" in result.remarks[2]


def test_a_lone_update_is_held_to_the_last_rounds_size():
    result = merged(ZERO, [update(model([1e9, 0]), ZERO)], Memory(typical_norm=2))
    assert result.model["w"][0] == pytest.approx(6)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(
    st.lists(st.floats(0.5, 1), min_size=2, max_size=8),
    st.floats(-1e15, 1e15),
    st.integers(1, 10**9),
    st.integers(0, 8),
)
def test_no_one_update_moves_the_model_past_three_honest_changes(honest, value, samples, staleness):
    updates = [update(model([change, 0]), ZERO, 100) for change in honest]
    updates.append(update(model([value, 0]), ZERO, samples, staleness=staleness))
    assert abs(merged(ZERO, updates).model["w"][0]) <= 3.001 * max(honest)


BASE = model(np.zeros(300))


def alike(count, seed=0):
    chance = np.random.default_rng(seed)
    return [
        update(model(chance.normal(1, 0.3, 300)), BASE, 100, loss=chance.uniform(0.9, 1.1))
        for _ in range(count)
    ]


def stray(times, samples=100, **more):
    """About this many times as far from the others' median as they are."""
    return update(
        model(np.random.default_rng(99).normal(1, 0.3 * times, 300)), BASE, samples, **more
    )


def accused(updates, **job):
    return {n: why for n, why in merged(BASE, updates, **job).verdicts.items() if why}


@pytest.mark.parametrize("seed", range(3))
def test_a_minority_that_pulls_another_way_is_left_out(seed):
    honest, bad = alike(16, seed), [update(model(np.zeros(300)), BASE, 100)] * 4
    assert list(accused(honest + bad)) == [16, 17, 18, 19]
    assert (
        merged(BASE, honest + bad).model["w"].tobytes() == merged(BASE, honest).model["w"].tobytes()
    )


def test_a_far_outlier_is_found_though_the_others_differ_somewhat():
    chance = np.random.default_rng(0)
    honest = [update(model(chance.normal(1, s, 300)), BASE) for s in np.geomspace(0.18, 0.5, 10)]
    assert list(accused([*honest, stray(15)])) == [10]


def test_where_losses_show_skewed_data_a_device_must_stray_further():
    skewed = [replace(u, loss=1.3**n) for n, u in enumerate(alike(10))]
    assert not accused([*skewed, stray(2.5)])
    assert list(accused([*skewed, stray(5)])) == [10]


def test_a_high_loss_is_evidence_by_itself():
    assert "its loss is 3" in accused([*alike(10), stray(1, loss=3.3)])[10]


def test_with_data_split_by_class_nobody_is_accused():
    chance = np.random.default_rng(0)
    for count in (5, 6, 10, 20) * 10:
        hands = chance.integers(0, 10, (count, 2))
        changes = np.eye(10)[hands].sum(axis=1).repeat(30, axis=1)
        changes += chance.normal(0, 0.15, changes.shape)
        assert not accused([update(model(c), BASE, loss=chance.lognormal(0, 0.3)) for c in changes])


def test_the_fewer_the_updates_the_further_one_must_stray():
    assert accused([*alike(9), stray(2.5)])
    assert not accused([*alike(4), stray(2.5)])
    assert accused([*alike(4), stray(6)])
    assert merged(BASE, [*alike(3), stray(6)]).verdicts == {}


def test_a_late_update_is_judged_with_allowance_for_its_age():
    assert not accused([*alike(10), stray(2.5, staleness=3, loss=5)])
    assert list(accused([*alike(10), stray(5, staleness=3)])) == [10]


def test_little_data_excuses_straying_only_where_it_brings_little_weight():
    updates = [*alike(10), stray(3, samples=5)]
    assert not accused(updates)
    assert list(accused(updates, weighting="equal")) == [10]


def test_a_trusted_device_is_not_judged():
    assert not accused([*alike(10), stray(5, trusted=True)])


def test_only_strikes_in_a_row_bring_a_quarantine():
    standing = Standing()
    for number, evidence in enumerate(["far", None, "far"], 1):
        standing = standing.after(evidence, number)
        assert not standing.bars(number + 1)
    standing = standing.after("far", 4)
    assert [standing.bars(number) for number in (5, 14, 15)] == [True, True, False]
    assert standing.after(None, 15).state == "probation"
    assert standing.after(None, 15).after(None, 16).state == "clear"


@pytest.mark.parametrize("averaging", ["mean", "median", "trimmed_mean", "multi_krum"])
def test_memory_does_not_grow_with_the_cohort(averaging, monkeypatch):
    monkeypatch.setattr(robust, "BLOCK_BYTES", 64 << 10)
    base = model(np.zeros(100_000))
    one = update(model(np.ones(100_000)), base, staleness=1)  # Being late, it is copied.

    def peak(cohort):
        tracemalloc.start()
        try:
            merged(base, [one] * cohort, averaging=averaging, quarantine=False)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(40) < peak(5) + base["w"].nbytes
