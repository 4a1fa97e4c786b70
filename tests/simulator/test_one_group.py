"""Sweeps and cases that change one group of devices."""

import pytest

from emberfl_shared.errors import EmberError
from emberfl_simulator.reports import report_plots, summary
from emberfl_simulator.run import time_only
from emberfl_simulator.study import runs_of
from tests.support.scenarios import IDEAL

FLEET = {
    "job": {"rounds": 2, "steps": 10, "devices_per_round": "100%", "reproducible": True},
    "devices": [
        {"name": "pi.4", "count": 2, "step_time": 5, **IDEAL},
        {"name": "jetson", "count": 2, "step_time": 1, **IDEAL},
    ],
}


def test_a_sweep_changes_only_the_group_that_it_names():
    study = runs_of(FLEET | {"sweep": {"devices.pi.4.count": [0, 1, 3]}})
    runs = [time_only(run.scenario).model_copy(update={"settings": run.settings}) for run in study]
    assert [run.rounds[0].delivered for run in runs[:2]] == [
        ["jetson-1", "jetson-2"],
        ["jetson-1", "jetson-2", "pi.4-1"],
    ]
    assert [run.seconds for run in runs] == pytest.approx([20, 100, 100])
    assert "Fleet time (s) against devices.pi.4.count" in "".join(
        report_plots.comparisons(study, runs)
    )


def test_two_groups_are_told_apart_and_a_plain_key_changes_all():
    sweep = {"devices": {"jetson": {"count": [5], "faults": {"every": [9]}}, "watts": [7]}}
    (run,) = runs_of(FLEET | {"sweep": sweep})
    pi, jetson = run.scenario.devices
    assert (pi.count, jetson.count) == (2, 5) and jetson.faults.every and not pi.faults.every
    assert pi.watts == jetson.watts and pi.watts.values == (7,)
    assert summary.label(run.settings) == "jetson count 5, jetson every 9, watts 7"


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("devices.nano.count", 1, "the groups are named pi.4, jetson"),
        ("devices.jetson.cuont", 1, "cuont"),
        ("devices.jetson.count", -1, "whole number"),
        ("devices.count", 0, "every group has a count of 0"),
    ],
)
def test_a_mistake_is_named(key, value, cause):
    with pytest.raises(EmberError, match=cause):
        runs_of(FLEET | {"sweep": {key: [value]}})
