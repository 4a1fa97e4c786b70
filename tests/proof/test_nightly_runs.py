"""A few nights of the year that `python -m benchmarks.year` runs."""

from contextlib import closing
from datetime import date

import pytest

from emberfl_aggregator.decisions import run_times
from tests.proof.nightly_fleet import NightlyFleet

pytestmark = pytest.mark.slow
SMALL = {"devices": 4, "cohort": 2, "rounds": 1, "mishaps": 0.3}


@pytest.mark.parametrize(
    "first_day", [pytest.param(date(2027, 3, 27), marks=pytest.mark.long), date(2027, 10, 30)]
)
def test_each_night_runs_once_as_the_clocks_change(tmp_path, first_day):
    with closing(NightlyFleet(tmp_path, first_day, **SMALL)) as fleet:
        for outage_hours in (0, 0, 36, 0, 0, 0):
            fleet.night(outage_hours)
    assert [fleet.seen[what] for what in ("on time", "nights lost whole", "late")] == [4, 1, 1]
    assert fleet.seen["device cuts"] and fleet.seen["aggregator crashes"]


def test_a_second_run_in_the_repeated_hour_is_caught(tmp_path, monkeypatch):
    def both(_line, reading):
        return [reading.replace(fold=fold).timestamp() for fold in (0, 1)]

    monkeypatch.setattr(run_times, "_instants", both)
    fleet = NightlyFleet(tmp_path, date(2027, 10, 31), **SMALL)
    with closing(fleet), pytest.raises(AssertionError, match="runs began at"):
        fleet.night()
