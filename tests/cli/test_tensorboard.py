"""`emberfl tensorboard`, read back by TensorBoard's own reader."""

import sys
from datetime import datetime

import pytest
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray

from emberfl_cli import tensorboard_log
from emberfl_cli.exits import Exit
from tests.dashboard.test_pages import play_round


def curves(reader):
    reader.Reload()
    return {
        tag: [
            (event.step, make_ndarray(event.tensor_proto).item()) for event in reader.Tensors(tag)
        ]
        for tag in reader.Tags()["tensors"]
    }


def new_reader(run):
    return EventAccumulator(str(run), tensor_size_guidance={"scalars": 0})


@pytest.fixture
def two_rounds(served):
    (device,) = served.join("a")
    served.start(rounds=9, guard=False)
    play_round(served, device, 1, accuracy=0.125)
    play_round(served, device, 2, accuracy=0.25)
    return device


def test_each_point_is_read_once_as_the_job_goes_on(served, two_rounds, tmp_path):
    def write():
        return served.json("tensorboard", "--logdir", tmp_path / "runs")["rounds_written"]

    assert write() == {"job": 2}
    running = new_reader(tmp_path / "runs/job")
    assert curves(running)["validation/accuracy"] == [(1, 0.25)]
    assert write() == {"job": 0}
    play_round(served, two_rounds, 4, accuracy=0.5)
    assert write() == {"job": 2}  # Round 2 has got its score.
    seen = curves(running)
    assert seen == curves(new_reader(tmp_path / "runs/job"))
    assert seen["training/loss"] == [(1, 1), (2, 0.5), (3, 0.25)]
    assert seen["validation/accuracy"] == [(1, 0.25), (2, 0.5)]
    assert seen["cost/bytes_up"] == [(r["number"], r["bytes_up"]) for r in served.job()["rounds"]]
    closed = [r["closed_at"].replace("Z", "+00:00") for r in served.job()["rounds"]]
    assert [event.wall_time for event in running.Tensors("training/loss")] == pytest.approx(
        [datetime.fromisoformat(at).timestamp() for at in closed], abs=1e-3
    )


@pytest.mark.slow
@pytest.mark.parametrize("lost", [tensorboard_log.NOTE, tensorboard_log.PREFIX + "*0"])
def test_a_cut_or_a_deleted_file_is_made_good(served, two_rounds, tmp_path, lost):
    served.emberfl("tensorboard", "job", "--logdir", tmp_path)
    play_round(served, two_rounds, 4)
    served.emberfl("tensorboard", "job", "--logdir", tmp_path)
    whole = curves(new_reader(tmp_path / "job"))
    next((tmp_path / "job").glob(lost)).unlink()
    served.emberfl("tensorboard", "job", "--logdir", tmp_path)
    assert curves(new_reader(tmp_path / "job")) == whole


def test_mistakes_are_named(served, tmp_path, monkeypatch):
    assert (
        "nope"
        in served.emberfl("tensorboard", "nope", "--logdir", tmp_path, status=Exit.NOT_FOUND).stderr
    )
    monkeypatch.delitem(sys.modules, "emberfl_cli.tensorboard_log")
    monkeypatch.setitem(sys.modules, "tensorboardX", None)
    assert ".[tensorboard]" in served.emberfl("tensorboard", status=1).stderr
