"""The dashboard and the command say the same of a repeating job."""

import pytest

from tests.aggregator.test_budgets import start as start_private
from tests.aggregator.test_repeating_jobs import run, sleep, work
from tests.dashboard.test_privacy_shown import shown  # noqa: F401


@pytest.mark.slow
def test_the_schedule_the_rest_and_both_budgets_are_shown(served, shown, tmp_path):  # noqa: F811
    pair = start_private(served, "ab", rounds=1, every="0 2 * * *")
    work(served, pair, spent={"epsilon": 2.9})
    run(served, pair)
    resting = ("resting", "the next begins on sat 2027-01-16 02:00 utc", "at 0 2 * * * utc")
    shown(*resting, absent=["time left", "stalled"])
    served.emberfl("job", "update", "job", "--every", "90m")
    sleep(served, 5400)
    work(served, pair, spent={"epsilon": 4.2, "in_run": 2.8})
    shown("1 round every 90 min", "2.8 of 3 in this run", "4.2", absent=["resting"])
