"""Secure aggregation and privacy budgets, on a simulated fleet."""

import pytest

from emberfl_shared.errors import EmberError
from emberfl_simulator.reports import summary
from emberfl_simulator.study import runs_of
from tests.simulator.test_later_settings import train  # noqa: F401
from tests.support.scenarios import simulate, table

MASKS = {"secure_aggregation": True}


def stop():
    raise KeyboardInterrupt


@pytest.mark.slow
def test_masks_change_the_bytes_and_not_the_scores(train):  # noqa: F811
    plain, masked = train("Tiny", steps=5), train("Tiny", steps=5, privacy=MASKS)
    assert masked.metrics == pytest.approx(plain.metrics, abs=1e-4)
    assert masked.model_sha256 != plain.model_sha256
    assert masked.cost.bytes_up > plain.cost.bytes_up
    with pytest.raises(KeyboardInterrupt):
        train("Tiny", steps=5, privacy=MASKS, on_round=stop)
    assert train("Tiny", steps=5, privacy=MASKS) == masked


def test_a_fleet_under_the_least_count_is_refused():
    with pytest.raises(EmberError, match="least_count"):
        simulate({"privacy": MASKS}, {"count": 2})


def test_no_device_trains_more_often_than_its_budget_was_planned_for():
    job = {"rounds": 10, "devices_per_round": 2, "steps": 5, "privacy": {"epsilon": 3}}
    run = simulate(job | {"reproducible": True}, {"count": 4})
    assert run.participation.most == 5 and not run.stalled


def test_a_sweep_can_hold_the_job_without_noise():
    job = {"privacy": {"delta": 1e-6, **MASKS}}
    runs = runs_of(table(job, sweep={"job.privacy.epsilon": ["none", 2]}))
    assert [(run.scenario.job.privacy.epsilon, run.scenario.job.masked) for run in runs] == [
        (None, True),
        (2, True),
    ]


@pytest.mark.slow
def test_a_budget_is_spent_as_planned_and_costs_accuracy(train):  # noqa: F811
    job = {"steps": 5, "learning_rate": 0.5}
    loose, tight = (train("Tiny", privacy={"epsilon": epsilon}, **job) for epsilon in (50, 0.1))
    assert 0.09 < tight.epsilon_spent <= 0.1 and 45 < loose.epsilon_spent <= 50
    assert loose.metrics["loss"] < tight.metrics["loss"] / 2
    assert tight.rounds[-1].loss is None
    assert "Epsilon spent" in summary.table([loose, tight])[0]
    with pytest.raises(KeyboardInterrupt):
        train("Tiny", privacy={"epsilon": 0.1}, on_round=stop, **job)
    assert train("Tiny", privacy={"epsilon": 0.1}, **job) == tight
    with pytest.raises(EmberError, match="train_step"):
        train("Everything", privacy={"epsilon": 1}, **job)
