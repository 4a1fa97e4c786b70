import pytest
from click.testing import CliRunner

from benchmarks import forecasts


@pytest.mark.slow
def test_a_new_fleets_forecasts_are_withheld_and_then_near_the_truth(monkeypatch, tmp_path):
    monkeypatch.setattr(forecasts, "FLEETS", {})
    monkeypatch.setattr(forecasts, "COHORTS", {100: 1})
    monkeypatch.setattr(forecasts, "SPANS", ((1, 1), (2, 4)))
    printed = CliRunner().invoke(forecasts.main, ["--traces", tmp_path], catch_exceptions=False)
    first, later = printed.output.splitlines()[-1].strip("| ").split(" | ")[2:]
    shown, _, figures = later.partition(": ")
    predicted, missed = map(int, figures.split(", "))
    assert (first, shown) == ("withheld", "100%")
    assert missed > 20 and predicted == pytest.approx(missed, abs=8)
