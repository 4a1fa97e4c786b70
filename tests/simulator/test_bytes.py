"""What simulated devices download and upload, beside their updates."""

import pytest

from emberfl_simulator.sizes import PAPER_CNN_BYTES
from tests.support.scenarios import simulate

LINKED = {"bandwidth": "10Mbit/s", "checkpoint_time": 0.2}


def downloads(job, **devices):
    """Of each round, as shares of the raw model."""
    run = simulate({"devices_per_round": 1, "selection": "balanced"} | job, devices)
    return [round_.cost.bytes_down / PAPER_CNN_BYTES for round_ in run.rounds]


def test_a_newcomer_builds_the_first_model_unless_the_job_was_given_one():
    assert downloads({"rounds": 4}) == pytest.approx([0, 0.6, 0.6, 0.84])
    assert downloads({"rounds": 2, "initial_weights": "given"}) == pytest.approx([0.84, 0.84])


def test_under_sparse_a_device_fetches_a_difference_for_each_round_that_it_has_missed():
    fetched = downloads({"rounds": 7, "compression": "sparse"}, count=5)
    assert [size / fetched[1] for size in fetched] == pytest.approx([0, 1, 2, 3, 4, 5, 5])


def test_only_a_fleet_that_loses_its_spools_comes_to_upload_its_saves():
    def last_round(spool_loss):
        devices = LINKED | {"step_time": 60, "spool_loss": spool_loss, "faults": {"every": "1h"}}
        return simulate({"rounds": 2, "steps": 20, "deadline": "1h"}, devices).rounds[-1].cost

    kept, lost = last_round(0), last_round(1)
    assert kept.checkpoints > 50 and kept.checkpoint_uploads == 0
    assert lost.checkpoint_uploads > 20
