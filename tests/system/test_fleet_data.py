"""From three sites' logs to a promoted model, with no command that reads two sites' files."""

import csv
import json
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from threading import Event

import numpy as np
import pytest
import tomli
from click.testing import CliRunner

from emberfl_cli.client import Client
from emberfl_cli.main import main
from emberfl_shared.statistics import model_notes
from tests.support.fleet import wait_for
from tests.support.samples import write_samples
from tests.support.warm import WarmAgent, run_agent

SITES = {"north": (900, 0), "south": (500, 0), "west": (250, 8)}  # rows, and how much warmer


def write_log(path, rows, warmer, seed):
    """The fault shows in the last digits of a frequency near a billion."""
    rng = np.random.default_rng(seed)
    hertz, celsius = rng.normal(1e9, 1, rows), rng.normal(20 + warmer, 3, rows)
    faults = np.where(hertz > 1e9 + 0.5, "drift", "none").astype(object)
    faults[seed] = "Jane dropped it"
    path.parent.mkdir(parents=True)
    with path.open("w", newline="") as file:
        times = (f"2026-01-01 {n // 60:02}:{n % 60:02}" for n in range(rows))
        columns = zip(times, hertz.tolist(), celsius.tolist(), faults, strict=True)
        csv.writer(file).writerows([("Time", "Clock (Hz)", "Temp", "Fault"), *columns])
    return np.c_[hertz, celsius]


def command(fleet, *arguments, status=0):
    environment = {"EMBERFL_PROFILE": str(fleet.folder / "aggregator" / "operator.json")}
    result = CliRunner(env=environment, catch_exceptions=False).invoke(
        main, list(map(str, arguments))
    )
    print(result.output)
    assert result.exit_code == status
    assert "Jane" not in result.output
    return json.loads(result.stdout) if "--json" in arguments else result.output


@pytest.mark.slow
def test_three_sites_logs_become_a_scored_and_promoted_model(fleet):
    emberfl = partial(command, fleet)
    logs = []
    for seed, (name, site) in enumerate(SITES.items()):
        fleet.agents.append(agent := WarmAgent(fleet.folder / name, name))
        logs.append(write_log(agent.home / "data" / "log.csv", *site, seed))
        agent.join(fleet.token(), "table", agent.home / "data")
        agent.start()
    union, west = np.concatenate(logs), fleet.agents[-1]

    data = emberfl("data", "table", "--json")
    for place, name in enumerate(("clock_hz", "temp")):
        column = data["columns"][name]
        assert column["mean"] == pytest.approx(union[:, place].mean(), rel=1e-14)
        assert column["std"] == pytest.approx(union[:, place].std(), rel=1e-9)
    assert [name for name, own in data["devices"].items() if own["differences"]] == ["west"]
    assert data["columns"]["fault"]["rare"] == 3

    job, export = fleet.folder / "job.toml", fleet.folder / "model.safetensors"
    assert "time is left out" in emberfl("job", "init", job, "--task", "table", "--from-fleet")
    params = tomli.loads(job.read_text())["params"]
    assert (params["label"], params["classes"]) == ("fault", ["drift", "none"])
    job.write_text(job.read_text().replace("rounds = 20", "rounds = 2"))
    trained = emberfl("job", "submit", job, "--wait", "--json")["evaluation"]
    assert trained["metrics"]["accuracy"] > 0.93
    assert emberfl("evaluate", "table", "--json")["metrics"] == trained["metrics"]
    emberfl("job", "promote", "table")
    wait_for((promoted := west.home / "models" / "table.safetensors").exists)
    with promoted.open("rb") as file:
        assert model_notes.read(file).params == params

    # The same job, with no [params] at all, makes the same of its own round of statistics.
    fleet.submit("own", task="table", statistics=True, steps=100, learning_rate=0.1)
    own = fleet.finish("own").evaluation
    assert own.metrics["accuracy"] > 0.9
    emberfl("job", "export", "own", "-o", export)
    emberfl("device", "label", "west", "site=west")
    part = emberfl("evaluate", export, "--target", "site=west", "--json")
    assert part["devices"] == {"west": own.devices["west"].model_dump()}

    west.cut()
    scores = emberfl("evaluate", "table", "--round", 1, "--wait", "2s")
    assert "round 1 of table" in scores
    assert "west" in scores.partition("MISSING")[2]
    assert [view.name for view in fleet.client.jobs()] == ["own", "table"]
    assert not [f for f in (fleet.folder / "aggregator").glob("*.*") if b"Jane" in f.read_bytes()]


@pytest.mark.long
def test_a_task_of_ones_own_is_described_through_cuts_and_under_masks(fleet, monkeypatch):
    emberfl, source = partial(command, fleet), Path(__file__).parents[1] / "support/described.py"
    for name, samples in {"a": 200, "b": 120, "c": 90, "tiny": 9}.items():
        fleet.agents.append(agent := WarmAgent(fleet.folder / name, name))
        write_samples(agent.home / "data", samples, seed=name)
        agent.join(fleet.token(), f"{source}:Described", agent.home / "data")
        agent.start()
    first = fleet.agents[0]

    polled, findings = Event(), Client.findings
    monkeypatch.setattr(Client, "findings", lambda *asked: polled.set() or findings(*asked))
    (first.home / "data" / "hold").touch()
    with ThreadPoolExecutor() as background:
        asked = background.submit(emberfl, "data", "described", "--json")
        wait_for((first.home / "data" / "held").exists)
        wait_for(polled.is_set)  # From then on it outwaits a restart of any length.
        for service in (first, fleet.aggregator):
            service.cut()
        (first.home / "data" / "hold").unlink()
        for service in (fleet.aggregator, first):
            service.start()
        plain = asked.result()
    assert (plain["samples"], plain["missing"]) == (410, ["tiny"])
    assert "withheld" in plain["missing_because"]["tiny"]

    fleet.agents.append(holder := WarmAgent(fleet.folder / "holder", "holder"))
    run_agent("join", fleet.token(), "--home", holder.home, "--name", "holder", "--key-holder")
    holder.start()
    masked = emberfl("data", "described", "--secure", "--json")
    assert (masked["columns"], masked["devices"]) == (plain["columns"], {})

    fleet.submit(task="described", statistics=True)
    trained = fleet.finish().evaluation
    plain["columns"]["kind"]["of_head"] = True
    assert emberfl("data", "--job", "job", "--json")["columns"] == plain["columns"]
    scores = emberfl("evaluate", "job", "--secure", "--json")
    assert scores["metrics"]["accuracy"] == pytest.approx(trained.metrics["accuracy"])

    holder.cut()
    failure = emberfl("data", "described", "--secure", "--wait", "3s", status=1)
    assert "key holder holder is offline" in failure
