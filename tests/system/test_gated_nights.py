"""Real agents train night after night on data that drifts, and only better models reach them."""

import hashlib
import itertools
import random
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import pytest

from emberfl_agent.storage.home import Home
from emberfl_cli.client import RefusedError
from emberfl_shared.job_spec import JobChange
from emberfl_shared.tensors import from_safetensors
from tests.support.fleet import Fleet, events, wait_for
from tests.support.masked_fleet import SECURE, add_key_holder
from tests.support.warm import WarmAgent

TASKS = Path(__file__).parents[1] / "support" / "drifting.py"
JOB = {"task": "drifting", "rounds": 2, "steps": 60, "batch_size": 20, "learning_rate": 0.1}
JOB |= {"checkpoint": 30, "promote": {"name": "pumps", "if_better": "f1"}}
CENTRES = np.random.default_rng(0).normal(size=(2, 4, 16))


def readings(seed, drift):
    """The classes' centres turn towards others, which they reach at a drift of 1."""
    rng, angle = np.random.default_rng(seed), drift * np.pi / 2
    y = rng.integers(4, size=500)
    centres = np.cos(angle) * CENTRES[0] + np.sin(angle) * CENTRES[1]
    return (centres[y] + rng.normal(size=(500, 16))).astype(np.float32), y


def write_night(fleet, night, drift, relabel=lambda y: y):
    for n, agent in enumerate(fleet.agents):
        x, y = readings([night, n], drift)
        np.savez(agent.home / "data" / "night.npz", x=x, y=relabel(y))


def add(fleet, names, task="Drifting"):
    for name in names:
        fleet.agents.append(agent := WarmAgent(fleet.folder / name, name))
        (agent.home / "data").mkdir(parents=True)
        agent.join(fleet.token(), f"{TASKS}:{task}", agent.home / "data")
        agent.start()


def path_on(agent):
    return Home(agent.home).models / "pumps.safetensors"


def accuracy_on(agent, drift):
    """Of the installed file, on fresh readings, as the device's application would work it out."""
    (x, y), model = readings(99, drift), from_safetensors(path_on(agent).read_bytes())
    for layer in ("base", "body", "head"):
        x = np.maximum(x, 0) if layer == "head" else x
        x = x @ model[f"{layer}.weight"].T + model[f"{layer}.bias"]
    return (x.argmax(1) == y).mean()


def verdict_once_installed(fleet, job="job"):
    verdict = fleet.finish(job).judged.verdict
    wait_for(lambda: not fleet.client.model("pumps").current.awaited_count)
    print(verdict)
    return verdict


def digest(path):
    with suppress(FileNotFoundError):
        return hashlib.sha256(path.read_bytes()).hexdigest()
    return None


@contextmanager
def application_reading(path):
    """Gives what it has found there, each time that this changed."""
    seen, done = [None], threading.Event()

    def read():
        while not done.wait(0.002):
            if (found := digest(path)) != seen[-1]:
                seen.append(found)

    reader = threading.Thread(target=read)
    reader.start()
    try:
        yield seen
    finally:
        done.set()
        reader.join()


def cut_at(fleet, watched, event, count, rng):
    """The aggregator and the first agent, just after that many such events."""
    wait_for(lambda: len(events(watched, event)) >= count)
    time.sleep(rng.uniform(0, 0.05))
    for service in (both := (fleet.aggregator, fleet.agents[0])):
        service.cut()
    for service in both:
        service.start()


@pytest.mark.long
def test_the_promoted_model_follows_drift_and_skips_ruined_nights_through_cuts(tmp_path):
    rng = random.Random(0)
    with Fleet(tmp_path) as fleet:
        add(fleet, "ab")
        first, _ = fleet.agents
        nights = itertools.count(1)

        def night(drift, cut_after=None, **labels):
            write_night(fleet, number := next(nights), drift, **labels)
            told = len(events(fleet.aggregator, cut_after))
            if number == 1:
                fleet.submit(quorum=2, **JOB)
            else:
                fleet.client.update_job("job", JobChange(rounds=2 * number))
            if cut_after:
                cut_at(fleet, fleet.aggregator, cut_after, told + 1, rng)
            verdict = verdict_once_installed(fleet)
            if verdict.ships:
                fleet.client.export("job", tmp_path / "export")
                shipped.append(digest(tmp_path / "export"))
            return verdict

        shipped = [None]
        with application_reading(path_on(first)) as seen:
            assert night(0).ships
            assert accuracy_on(first, 0) > 0.9 and accuracy_on(first, 0.7) < 0.8
            assert night(0.7, cut_after="model_promoted").ships
            assert accuracy_on(first, 0.7) > 0.9

            ruined = night(0.7, cut_after="round_closed", relabel=lambda y: (y + 1) % 4)
            assert ruined.new > ruined.promoted and not ruined.ships
            assert "validation labels look renumbered" in ruined.reason
            assert "has fallen" in fleet.client.model("pumps").current.trouble
            assert accuracy_on(first, 0.7) > 0.9

            assert night(1.3).ships
            assert accuracy_on(first, 1.3) > 0.9
            assert fleet.client.model("pumps").current.trouble is None
            wait_for(lambda: seen[-1] == shipped[-1])
        assert seen == shipped and len(shipped) == 4

        fleet.client.steer_model("pumps", "rollback")
        wait_for(lambda: digest(path_on(first)) == shipped[-2])
        first.cut()
        fleet.client.steer_model("pumps", "withdraw")
        first.start()
        for agent in fleet.agents:
            wait_for(lambda agent=agent: not list(path_on(agent).parent.glob("pumps.*")))


@pytest.mark.long
@pytest.mark.parametrize(("task", "settings"), [("OwnHeads", {}), ("Drifting", SECURE)])
def test_the_gate_works_across_jobs_with_local_tensors_and_under_masks(tmp_path, task, settings):
    with Fleet(tmp_path) as fleet:
        add(fleet, "abc", task)
        if settings:
            add_key_holder(fleet)
        write_night(fleet, 1, 0)
        fleet.submit("first", quorum=3, **JOB, **settings)
        assert verdict_once_installed(fleet, "first").ships
        was = fleet.client.model("pumps").current.metrics["f1"]

        other = {"params": {"hidden": 8}} if settings else {}
        fleet.submit("weak", quorum=3, **JOB | {"steps": 1} | other, **settings)
        verdict = verdict_once_installed(fleet, "weak")
        assert (verdict.ships, verdict.devices, verdict.samples) == (False, 3, 600)
        assert verdict.promoted == pytest.approx(was)

        write_night(fleet, 2, 0.7)
        fleet.client.update_job("first", JobChange(rounds=4))
        assert verdict_once_installed(fleet, "first").ships
        assert accuracy_on(fleet.agents[0], 0.7) > 0.9

        write_night(fleet, 3, 0.7, relabel=np.random.default_rng(0).permutation)
        fleet.client.update_job("first", JobChange(rounds=6))
        assert not verdict_once_installed(fleet, "first").ships


@pytest.mark.long
def test_a_task_with_no_validation_dataset_is_refused_a_gate(tmp_path):
    with Fleet(tmp_path) as fleet:
        add(fleet, "a", "Unvalidated")
        wait_for(lambda: any(code.digest for code in fleet.client.device("a").task_codes.values()))
        with pytest.raises(RefusedError, match="has no validation_dataset"):
            fleet.submit(**JOB | {"task": "unvalidated"})
