"""`emberfl-agent check-task` names what a kill loses, and accuses nothing else."""

import json
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from tests.support.fleet import TASKS, run
from tests.support.fronts import write_pictures
from tests.support.samples import write_samples
from tests.support.warm import run_agent

FLAWED = TASKS.with_name("flawed.py")
LOOPS = TASKS.with_name("loops.py")
EXAMPLES = Path(__file__).parents[2] / "examples"


def check(task, data, *options, cold=False):
    """Warm processes start sooner, but share one seed for the hashes of strings."""
    start = partial(run, "emberfl-agent") if cold else run_agent
    done = start("check-task", task, "--data", data, "--json", *options)
    verdict = json.loads(done.stdout[done.stdout.index("{") :])
    assert done.returncode == (not verdict["ok"]), done.stderr
    return verdict


def having(verdict, status):
    return [finding for finding in verdict["findings"] if finding["status"] == status]


@pytest.mark.slow
def test_the_example_of_the_docs_passes(tmp_path):
    for label in ("normal", "worn"):
        (tmp_path / label).mkdir()
        for number, window in enumerate(np.random.default_rng(0).normal(size=(30, 128))):
            np.save(tmp_path / label / f"{number}.npy", window)
    task = f"{EXAMPLES}/own_task.py:Vibration"
    verdict = check(task, tmp_path, "--job", EXAMPLES / "own_job.toml")
    assert verdict["findings"] == having(verdict, "ok")
    assert verdict["step_seconds"] > 0 and verdict["checkpoint_bytes"] > 128 * 64


@pytest.mark.slow
def test_inputs_that_are_wrongly_called_fixed_fail(tmp_path):
    task = f"{TASKS.with_name('fronts.py')}:Flipping"
    (failed,) = having(check(task, write_pictures(tmp_path)), "failed")
    assert "they are not fixed" in failed["detail"] and "fixed_inputs = False" in failed["remedy"]


@pytest.mark.slow
def test_each_piece_of_lost_state_is_named(tmp_path):
    update, *state = having(check(f"{FLAWED}:Forgetful", tmp_path), "failed")
    assert "2 of 2 tensors differ" in update["detail"] and "0.weight" in update["detail"]
    named = {finding["detail"].split()[0]: finding["remedy"] for finding in state}
    assert named.keys() == {"flawed.calls", "model.0.seen", "task.average", "task.generator"}
    assert "register_buffer" in named["model.0.seen"]
    assert "global generators" in named["task.generator"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "kind", "words"),
    [
        ("Unseeded", "randomness", "different from the start: task.generator"),
        ("NoisyData", "randomness", "reading a sample"),
        pytest.param(
            "Unordered", "data order", "step 1 gets other samples", marks=pytest.mark.long
        ),
        ("Unloadable", "state", "could not be restored"),
        ("Closure", "state", "first differs at step 11"),
        ("NeedsParams", "training", "KeyError: 'outputs'"),
    ],
)
def test_other_causes_are_told_apart(tmp_path, monkeypatch, task, kind, words):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    failed = having(check(f"{FLAWED}:{task}", tmp_path, cold=task == "Unordered"), "failed")
    cause = next(finding for finding in failed if finding["check"] != "update")
    assert cause["check"] == kind and words in cause["detail"] and cause["remedy"]


@pytest.mark.slow
def test_lost_state_that_changes_no_tensor_is_only_a_warning(tmp_path):
    verdict = check(f"{FLAWED}:Logging", tmp_path)
    assert verdict["ok"] and "task.last_call" in having(verdict, "warning")[0]["detail"]


@pytest.mark.slow
def test_state_that_is_kept_properly_is_not_accused(tmp_path):
    write_samples(tmp_path, 30, seed=1)
    verdict = check(f"{TASKS}:Awkward", tmp_path)
    assert verdict["findings"] == having(verdict, "ok")


@pytest.mark.slow
def test_a_metric_that_is_no_mean_is_named(tmp_path):
    write_samples(tmp_path, 30, seed=1)
    (tmp_path / "rmse.py").write_text(
        "from tests.support.tasks import Tiny\n"
        "class Rmse(Tiny):\n"
        "    def metrics(self, model, batch):\n"
        "        return {'rmse': model(batch[0]).square().mean().sqrt()}\n"
    )
    (failed,) = having(check(f"{tmp_path}/rmse.py:Rmse", tmp_path), "failed")
    assert "for rmse" in failed["detail"] and "predictions()" in failed["detail"]


@pytest.mark.slow
def test_every_later_hook_is_tried(tmp_path):
    job = tmp_path / "job.toml"
    job.write_text('name = "all"\ntask = "line"\nepochs = 2\nstatistics = true\n')
    verdict = check(f"{LOOPS}:WithEverything", tmp_path, "--job", job)
    said = {finding["check"]: finding["detail"] for finding in having(verdict, "ok")}
    assert verdict["ok"] and said["describe_data"] == "statistics of x"
    assert "sample_weights, train_step" in said["hooks"] and "round 10 of 10" in said["context"]
    assert "2.weight, 2.bias" in said["local_tensors"] and "all 4 tensors" in said["update"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "kind", "words"),
    [
        ("Misdeclared", "train_step", "never calls this train_step"),
        ("Widening", "context", "in round 10 of 10"),
        ("ForgetsItsHead", "update", "differ after the kill: own"),
        ("NoSuchHead", "training", "head.*"),
        ("DescribesSums", "describe_data", "for each sample"),
    ],
)
def test_a_fault_in_a_later_hook_is_named(tmp_path, task, kind, words):
    findings = check(f"{LOOPS}:{task}", tmp_path)["findings"]
    fault = next(finding for finding in findings if finding["status"] != "ok")
    assert fault["check"] == kind and words in fault["detail"]
    assert "Traceback" not in fault["detail"]


@pytest.mark.slow
def test_a_private_job_is_tried_with_the_same_noise_in_each_run_and_no_masks(tmp_path):
    pytest.importorskip("opacus")
    job = tmp_path / "job.toml"
    job.write_text('name = "a"\ntask = "line"\n[privacy]\nepsilon = 3\nsecure_aggregation = true\n')
    verdict = check(f"{LOOPS}:Line", tmp_path, "--job", job, "--steps", 6)
    assert verdict["findings"] == having(verdict, "ok")
