"""`emberfl simulate`, as a user runs it."""

import csv
import json
import os
import signal
import subprocess
import sys

import pytest
import tomli_w

from emberfl_cli.exits import Exit
from tests.support.fleet import TASKS, run, wait_for
from tests.support.samples import write_samples
from tests.support.scenarios import table

FAULTS = {"faults": {"every": 15, "downtime": 2}}
JOB = {"rounds": 3, "devices_per_round": 3, "steps": 20, "batch_size": 8, "deadline": 30}


def write_scenario(folder, job=None, devices=FAULTS, **settings):
    (folder / "study.toml").write_text(tomli_w.dumps(table(JOB | (job or {}), devices, **settings)))


def write_training(folder, task="Tiny", job=None, **settings):
    write_samples(folder / "data", 200, seed=0)
    training = {"data": "data", "source": f"{TASKS}:{task}", "split": "dirichlet"}
    write_scenario(folder, {"task": task.lower()} | (job or {}), training=training, **settings)


def simulate(folder, *options, **more):
    done = run("emberfl", "simulate", "study.toml", *options, cwd=folder, **more)
    assert done.returncode == 0, done.stderr
    return done


def results(folder, *options):
    return json.loads(simulate(folder, "--json", *options).stdout)


def interrupt(folder, kept):
    """Press Ctrl-C once a file that matches `kept` is there."""
    command = [sys.executable, "-m", "emberfl_cli", "simulate", "study.toml", "--workers", "1"]
    with subprocess.Popen(
        command, cwd=folder, stderr=subprocess.PIPE, text=True, start_new_session=True
    ) as process:
        wait_for(lambda: any(folder.glob(f"study-results/runs/{kept}")) or process.poll())
        os.killpg(process.pid, signal.SIGINT)
        said = process.communicate(timeout=60)[1]
    assert process.returncode == Exit.INTERRUPTED, said
    assert "The same command goes on" in said
    assert "Traceback" not in said


@pytest.mark.slow
def test_a_sweep_writes_its_files_without_torch(tmp_path):
    name = "=1+1 <script>[red]"
    cases = {name: {}, "hopeless": {"devices": {"step_time": 100}, "strict_deadline": True}}
    write_scenario(tmp_path, seeds=2, cases=cases, sweep={"job.checkpoint": [2, 5, 10]})
    done = simulate(tmp_path, "--workers", 1, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "emberfl_simulator.engine.engine" in imported
    assert not imported & {"torch", "ray"}
    assert done.stdout.count(name) == 3

    folder = tmp_path / "study-results"
    written = json.loads((folder / "results.json").read_text())
    assert written == results(tmp_path)
    assert written["summary"][-1]["figures"]["failed"] == {"mean": 9, "deviation": 0}
    runs, rounds = (
        list(csv.DictReader((folder / file).read_text().splitlines()))
        for file in ("runs.csv", "rounds.csv")
    )
    assert (len(runs), len(rounds)) == (12, 36)
    assert runs[0]["case"] == rounds[0]["case"] == f"'{name}"
    assert [int(row["failed"]) for row in runs] == [run["failed"] for run in written["runs"]]
    page = (folder / "report.html").read_text()
    assert "<script" not in page
    assert "&lt;script&gt;" in page
    assert "Failed assignments against job.checkpoint" in page
    assert "Redone work" in page


def test_a_stalled_run_says_why(tmp_path):
    job = {"devices_per_round": 1, "checkpoint": 5}
    write_scenario(tmp_path, job, {"count": 1, "faults": {"probability": 0}})
    done = simulate(tmp_path, "--set", "devices.faults.probability=1")
    assert "(stalled)" in done.stdout
    assert "round 1, after" in done.stderr


@pytest.mark.slow
def test_a_sweep_goes_on_after_ctrl_c(tmp_path):
    write_scenario(tmp_path, {"rounds": 40, "checkpoint": "never"}, seeds=12)
    interrupt(tmp_path, "*.json")
    kept = {path: path.stat().st_mtime_ns for path in tmp_path.glob("study-results/runs/*.json")}
    assert 0 < len(kept) < 12
    assert results(tmp_path) == results(tmp_path, "--out", "unbroken")
    assert kept == {path: path.stat().st_mtime_ns for path in kept}


@pytest.mark.long
def test_training_goes_on_after_ctrl_c(tmp_path):
    write_training(tmp_path, "Awkward", {"rounds": 8})
    interrupt(tmp_path, "*.model")
    assert results(tmp_path) == results(tmp_path, "--out", "unbroken")


@pytest.mark.long
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("bug", "ValueError: a bug in the task"),
        pytest.param("exit", "SystemExit: 2", marks=pytest.mark.slow),
        pytest.param("nan", "training diverged in round 1", marks=pytest.mark.slow),
        pytest.param("SIGKILL", "a worker process died", marks=pytest.mark.slow),
    ],
)
def test_a_failing_task_is_explained(tmp_path, fault, message):
    write_training(tmp_path, "Faulty", {"params": {"fault": fault}})
    done = run("emberfl", "simulate", "study.toml", "--workers", 1, cwd=tmp_path)
    assert done.returncode == 1
    assert message in done.stderr.partition("Error: ")[2]
    assert "concurrent/futures" not in done.stderr


@pytest.mark.long
def test_ray_gives_the_same_results(tmp_path):
    write_training(tmp_path, "Awkward", seeds=2)
    on_ray = results(tmp_path, "--ray", "local", "--workers", 2, "--out", "on-ray")
    assert on_ray == results(tmp_path, "--workers", 1)
    assert len({run["model_sha256"] for run in on_ray["runs"]}) == 2
