"""examples/onnx: one exported graph runs each promotion, in a process without torch."""

import os
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from emberfl_agent.trainer.loading import load_task
from tests.support.fleet import wait_for

EXAMPLE = Path(__file__).parents[2] / "examples/onnx"
SOURCE = f"{Path(__file__).parents[1]}/support/normed.py:Normed"


def export(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["export_graph.py", *map(str, arguments)])
    runpy.run_path(str(EXAMPLE / "export_graph.py"), run_name="__main__")


def run_without_torch(folder, weights, inputs):
    """Importing torch or emberfl fails in that process."""
    for package in ("torch", "emberfl_agent", "emberfl_shared"):
        (folder / f"{package}.py").write_text("raise ImportError")
    np.save(folder / "in.npy", inputs)
    command = [sys.executable, EXAMPLE / "run_promoted.py", "graph.onnx", weights, "in.npy", "out"]
    environment = os.environ | {"PYTHONPATH": str(folder)}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    return done.stderr if done.returncode else np.load(folder / "out.npy")


def in_torch(model, weights, inputs):
    model.load_state_dict(load_file(weights))
    return model.eval()(inputs).detach().numpy()


@pytest.mark.long
def test_a_graph_exported_before_training_runs_each_promotion(fleet, tmp_path, monkeypatch):
    (tmp_path / "job.toml").write_text('name = "job"\ntask = "tiny"')
    application = tmp_path / "application"
    application.mkdir()
    export(monkeypatch, tmp_path / "job.toml", application / "graph.onnx", 16, "--task", SOURCE)

    agent = fleet.add("a", SOURCE)
    wait_for(lambda: fleet.device("a").state == "idle")
    fleet.submit(rounds=2)
    fleet.finish()
    model, inputs = load_task(SOURCE)().model(), torch.randn(5, 16)
    promoted, answers = agent.home / "models/job.safetensors", []
    for number in (1, 2):
        fleet.client.promote("job", number)
        wait_for(lambda: fleet.device("a").models == {"job": number})  # noqa: B023
        answers.append(run_without_torch(application, promoted, inputs.numpy()))
        np.testing.assert_allclose(answers[-1], in_torch(model, promoted, inputs), atol=1e-5)
    assert not np.allclose(*answers, atol=1e-3)

    save_file(load_file(promoted) | {"7.bias": torch.zeros(5)}, tmp_path / "wider")
    assert "no 7.bias of shape (4,)" in run_without_torch(application, "../wider", inputs.numpy())


@pytest.mark.long
def test_the_built_in_resnet(tmp_path, monkeypatch):
    job = tmp_path / "job.toml"
    job.write_text('name="a"\ntask="images"\nparams={classes=["a", "b"], model="resnet18"}')
    export(monkeypatch, job, tmp_path / "graph.onnx", 3, 64, 64)
    assert (tmp_path / "graph.onnx").stat().st_size < 1e6
    model = load_task("images")({"classes": ["a", "b"], "model": "resnet18"}).model()
    model(inputs := torch.randn(3, 3, 64, 64))  # BatchNorm's figures move.
    save_file({k: v.contiguous() for k, v in model.state_dict().items()}, tmp_path / "weights")
    answer = run_without_torch(tmp_path, "weights", inputs.numpy())
    np.testing.assert_allclose(answer, in_torch(model, tmp_path / "weights", inputs), atol=1e-4)
