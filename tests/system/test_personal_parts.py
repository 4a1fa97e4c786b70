"""Local tensors and promotions in parts, with a real aggregator and real agents."""

import hashlib
import json
import shutil

import numpy as np
import pytest

from emberfl_agent.storage.home import Home
from emberfl_cli.local import LocalAgent
from emberfl_shared.tensors import from_safetensors, to_safetensors
from tests.support import personal
from tests.support.fleet import Fleet, events, wait_for
from tests.support.masked_fleet import SECURE, add_key_holder
from tests.support.released import released_environment
from tests.support.samples import write_samples
from tests.support.warm import WarmAgent


def add(fleet, name, task="Personal", environment=None, source=personal.__file__):
    agent = (LocalAgent if environment else WarmAgent)(fleet.folder / name, name, environment or {})
    fleet.agents.append(agent)
    write_samples(agent.home / "data", 40, seed=name)
    agent.join(fleet.token(), f"{source}:{task}", agent.home / "data")
    agent.start()
    return agent


def installed(fleet, agent, job, number):
    wait_for(lambda: fleet.device(agent.name).models.get(job) == number)
    path = Home(agent.home).models / f"{job}.safetensors"
    note, content = json.loads(path.with_suffix(".json").read_text()), path.read_bytes()
    assert (note["sha256"], note["size"]) == (hashlib.sha256(content).hexdigest(), len(content))
    return from_safetensors(content)


def exported(fleet, job, number=None):
    fleet.client.export(job, fleet.folder / "export", number)
    return from_safetensors((fleet.folder / "export").read_bytes())


def needs(fleet, name):
    """Of its task. Anything may be needed while the device is finding out."""
    code = fleet.client.device(name).task_codes["mine"]
    return code.needs or not code.digest


def differing(one, other):
    assert one.keys() == other.keys()
    return {name.split(".")[0] for name in one if not np.array_equal(one[name], other[name])}


@pytest.mark.slow
def test_each_device_trains_scores_and_is_promoted_its_own_parts(tmp_path):
    with Fleet(tmp_path) as fleet:
        a, b = add(fleet, "a"), add(fleet, "b")
        settings = {"task": "personal", "steps": 10, "quorum": 2, "devices_per_round": 2}
        fleet.submit(rounds=4, keep_models=2, **settings)
        view = fleet.finish()
        assert set(view.evaluation.devices) == {"a", "b"}
        states = Home(a.home).job_states
        wait_for(lambda: len(list(states.glob("job/*"))) == 2)

        shutil.rmtree(Home(b.home).spool.path)  # It builds the frozen tensors again.
        late = add(fleet, "late")
        fleet.client.promote("job", 3)
        own = {agent.name: installed(fleet, agent, "job", 3) for agent in (a, b)}
        export = exported(fleet, "job", 3)
        assert differing(own["a"], own["b"]) == differing(own["a"], export) == {"head", "norm"}
        assert [m["norm.num_batches_tracked"] for m in (own["a"], export)] == [30, 0]
        assert np.array_equal(own["a"]["first.weight"], own["a"]["second.weight"])
        wait_for(lambda: "has not trained" in (fleet.device("late").error or ""))
        assert not list(Home(late.home).models.glob("*.safetensors"))
        moved = fleet.client.job("job").spent.bytes_down - view.spent.bytes_down
        shared = sum(t.nbytes for n, t in export.items() if n.startswith(("body", "first")))
        assert shared < moved / 2 < 1.2 * shared

        stored = b"".join(
            p.read_bytes() for p in (tmp_path / "aggregator").rglob("*") if p.is_file()
        )
        assert own["a"]["body.bias"].tobytes() in stored
        assert own["a"]["head.bias"].tobytes() not in stored

        settings |= {"quorum": 3, "devices_per_round": 3}
        fleet.submit("later", initial_weights="job:job", **settings)
        fleet.finish("later")
        fleet.client.promote("later")
        steps = [installed(fleet, d, "later", 1)["norm.num_batches_tracked"] for d in (a, late)]
        assert steps == [50, 10]
        assert not any(events(agent, "failed") for agent in fleet.agents)


@pytest.mark.long
def test_a_rollback_and_cuts_and_a_base_that_no_device_can_build(tmp_path):
    given = {name: t.numpy() + 0.01 for name, t in personal.Personal().model().state_dict().items()}
    given = {name: t for name, t in given.items() if name.startswith(("base", "head"))}
    (tmp_path / "first").write_bytes(to_safetensors(given))
    with Fleet(tmp_path) as fleet:
        a = add(fleet, "a")
        settings = {"task": "personal", "steps": 10, "params": {"step_seconds": 0.1}}
        fleet.submit(rounds=4, keep_models=9, initial_weights=str(tmp_path / "first"), **settings)
        wait_for(lambda: events(a, "saved", round=3, step=5))
        fleet.client.steer_job("job", "pause")
        assert fleet.client.job("job").rounds_done in (2, 3)
        rolled = fleet.client.roll_back("job", 1).rounds_done
        a.cut()
        shutil.rmtree(Home(a.home).spool.path)
        if fleet.client.job("job").state == "paused":
            fleet.client.steer_job("job", "resume")
        a.start()
        fleet.finish()

        shutil.rmtree(Home(a.home).spool.path / "models")
        steps = {}
        for number in (2, rolled, 5):
            fleet.client.promote("job", number)
            model = installed(fleet, a, "job", number)
            steps[number] = model["norm.num_batches_tracked"]
        assert steps == {2: 20, rolled: 10, 5: 10 * (6 - rolled)}
        assert np.array_equal(model["base.weight"], given["base.weight"])
        assert np.array_equal(exported(fleet, "job")["head.weight"], given["head.weight"])


@pytest.mark.long
def test_they_last_under_secure_aggregation(tmp_path):
    with Fleet(tmp_path) as fleet:
        a, *_ = (add(fleet, name) for name in "abc")
        add_key_holder(fleet)
        fleet.submit(task="personal", rounds=2, steps=10, **SECURE)
        assert fleet.finish().evaluation.metrics["accuracy"] > 0
        fleet.client.promote("job")
        assert installed(fleet, a, "job", 2)["norm.num_batches_tracked"] == 20


@pytest.mark.long
def test_devices_that_cannot_keep_local_tensors_get_other_jobs_only(tmp_path):
    source = tmp_path / "mine.py"
    source.write_text(MINE)
    in_memory = {"EMBERFL_AGENT_JOB_STATE": f"/dev/shm/emberfl-{tmp_path.name}"}
    with Fleet(tmp_path) as fleet:
        old = add(fleet, "old", "Mine", released_environment(), source)
        add(fleet, "forgetful", "Mine", in_memory, source)
        new = add(fleet, "new", "Mine", source=source)
        fleet.submit(task="mine", rounds=2, quorum=1)
        view = fleet.finish()
        assert "needs an upgrade" in view.left_out["old"] and not events(old, "started")
        assert "needs lasting storage" in view.left_out["forgetful"]

        source.write_text(MINE.replace('("2.*",)', "()"))
        for name in ("new", "forgetful"):
            wait_for(lambda name=name: not needs(fleet, name))
        fleet.submit("plain", task="mine", quorum=1)
        fleet.finish("plain")
        fleet.client.promote("plain")
        export = exported(fleet, "plain")
        assert not any(differing(installed(fleet, d, "plain", 1), export) for d in (old, new))


MINE = """
import json
import torch
from torch import nn
from emberfl_agent import Task

class Mine(Task):
    name = "mine"
    local_tensors = ("2.*",)

    def model(self):
        base = nn.Linear(16, 8).requires_grad_(False)
        return nn.Sequential(base, nn.Linear(8, 8), nn.Linear(8, 4))

    def dataset(self, data_dir):
        samples = (json.loads(path.read_text()) for path in sorted(data_dir.glob("*.json")))
        return [(torch.tensor(features), label) for features, label in samples]

    def loss(self, model, batch):
        return nn.functional.cross_entropy(model(batch[0]), batch[1])
"""
