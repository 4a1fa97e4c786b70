"""Pooled statistics against NumPy on the union, and what never leaves a device."""

from collections import Counter
from fractions import Fraction

import numpy as np
import pytest

from emberfl_shared.errors import EmberError
from emberfl_shared.statistics import counting, exact_sums, fleet_params, pooling
from emberfl_shared.wire.statistics import GRID_BITS, Column, DataReport

DRAWS = {
    "normal": lambda rng, n: rng.normal(20, 3, n),
    "a billion, give or take one": lambda rng, n: rng.normal(1e9, 1, n),
    "tiny": lambda rng, n: rng.normal(0, 1e-12, n),
    "long tail": lambda rng, n: rng.lognormal(0, 1, n),
    "rounded": lambda rng, n: rng.normal(-40, 5, n).round(),
    "float32": lambda rng, n: rng.uniform(0, 1, n).astype(np.float32).astype(float),
}


def report(numbers=(), labels=(), min_samples=10):
    counter = counting.ColumnCounter("x")
    for piece in np.array_split(np.asarray(numbers, float), 3):
        counter.add_numbers(piece)
    counter.add_labels(Counter(labels))
    made = counting.report(len(numbers) or len(labels), [counter], min_samples)
    sent = DataReport.model_validate_json(made.model_dump_json())
    assert sent.fault() is None
    return sent


def pooled(*reports):
    return pooling.pool(pooling.add(reports))["x"]


@pytest.mark.parametrize("draw", DRAWS)
def test_figures_equal_numpys_on_the_union(draw):
    rng = np.random.default_rng(list(DRAWS).index(draw))
    sites = [DRAWS[draw](rng, size) for size in (6000, 900, 40)]
    reports, union = [report(site) for site in sites], np.concatenate(sites)
    column = pooled(*reports)
    assert column == pooled(*reversed(reports))
    assert column.count == len(union)
    assert column.mean == pytest.approx(union.mean(), rel=1e-14, abs=1e-9 * union.std())
    assert column.std == pytest.approx(union.std(), rel=1e-12, abs=0)
    assert len(column.histogram) >= 8
    for low, high, count in column.histogram:
        assert count <= ((low <= union) & (union < high)).sum()
    counts = [count for *_, count in column.histogram]
    assert sum(counts) > 0.93 * len(union) > 1.5 * max(counts)


def test_sums_are_exact_over_the_whole_range():
    rng = np.random.default_rng(0)
    values = exact_sums.on_grid(rng.normal(size=500) * 10.0 ** rng.integers(-50, 38, 500))
    steps = [Fraction(value) * 2**GRID_BITS for value in values]
    assert exact_sums.sums_of(values) == (sum(steps), sum(step**2 for step in steps))
    alike = np.full(300_000, np.nextafter(2.0, 0))  # whose limbs are all ones
    step = Fraction(alike[0]) * 2**GRID_BITS
    assert exact_sums.sums_of(alike) == (300_000 * step, 300_000 * step**2)


@pytest.mark.parametrize("seed", range(20))
def test_every_bin_that_is_sent_holds_five_numbers_and_says_so_truly(seed):
    rng = np.random.default_rng(seed)
    values = rng.standard_cauchy(rng.integers(10, 400)) * 10.0 ** rng.integers(-3, 6)
    values = np.append(values.round(rng.integers(0, 4)), 1e30)
    for level, edge, count in report(values).columns[0].bins:
        inside = (edge <= values) & (values - edge < 2.0**level)
        assert count == inside.sum() >= 5
        assert not inside[-1]


def test_values_that_repeat_get_bins_of_their_own():
    column = pooled(report([0] * 30 + [1] * 10), report([1] * 10 + [2] * 6 + [np.nan, np.inf]))
    assert column.histogram == [(0, 1, 30), (1, 2, 20), (2, 3, 6)]
    assert column.missing == 2


def test_rare_names_and_thin_columns_stay_on_the_device():
    one = report(labels=["ok"] * 20 + ["leak"] * 5 + ["Jane Roe"] * 4 + ["x" * 101] * 9)
    assert one.columns[0].labels == {"leak": 5, "ok": 20}
    thin = report([12345.0] * 9 + [np.nan] * 50)
    assert thin.columns[0].model_dump(exclude_defaults=True) == {"name": "x", "withheld": 1}
    total = pooling.add([one, thin])
    statistics = pooling.pool(total)
    assert statistics["x"].shares == {"leak": 5 / 38, "ok": 20 / 38}
    assert list(pooling.withheld(total, statistics)) == [
        "x: the values of 1 device with too few of them",
        "the names of rare values in x (13 samples)",
    ]
    assert report(labels=["ok"] * 90 + ["leak"] * 24, min_samples=50).columns[0].labels == {
        "ok": 90
    }


def test_a_sensors_error_code_does_not_set_the_scale():
    readings = np.random.default_rng(0).normal(20, 2, 2000)
    assert fleet_params.scale_of(column := pooled(report(readings))) == [column.mean, column.std]
    readings[::50] = -9999
    centre, spread = fleet_params.scale_of(pooled(report(readings)))
    assert (centre, spread) == pytest.approx((20, 2), abs=0.5)


def test_params_are_completed_and_never_overruled():
    statistics = {
        "fault": Column(count=100, counts={"leak": 40, "none": 60}),
        "mode": Column(count=100, counts={"day": 50, "night": 50}),
        "temp_c": Column(count=90, missing=10, mean=20.0, std=2.0),
        "time": Column(count=100, rare=100),
        "unix_time": Column(count=100, mean=1.8e9, std=3e4),
        "cycle_time": Column(count=100, mean=9.0, std=1.0),
        "extra": Column(count=95, lacking=1, mean=1.0, std=1.0),
    }
    assert fleet_params.completed("table", {}, statistics) == {
        "label": "fault",
        "classes": ["leak", "none"],
        "categories": {"mode": ["day", "night"]},
        "numbers": {"cycle_time": [9, 1], "temp_c": [20, 2]},
    }
    given = {"label": "Mode", "classes": ["night", "day"], "numbers": ["Temp (C)"]}
    filled = fleet_params.completed("table", given, statistics)
    assert filled == given | {"numbers": {"Temp (C)": [20, 2]}}
    with pytest.raises(EmberError, match=r"no column 'falt'.*fault"):
        fleet_params.completed("table", {"label": "falt"}, statistics)
    with pytest.raises(EmberError, match="one of a, b"):
        fleet_params.completed("table", {}, dict.fromkeys("ab", statistics["mode"]))
