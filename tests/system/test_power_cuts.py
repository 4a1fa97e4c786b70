"""Real processes, killed with SIGKILL."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.torch
import torch

from tests.support import gated, tasks
from tests.support.fleet import Fleet, events, wait_for
from tests.support.samples import write_samples

AWKWARD = {
    "task": "awkward",
    "rounds": 2,
    "steps": 40,
    "learning_rate": 0.01,
    "reproducible": True,
    "params": {"step_seconds": 0.02},
}


def cut_after_upload(*agents, number, step=10):
    """Kill each agent once the aggregator holds its checkpoint of that round and step."""

    def cut(agent):
        def uploaded():
            started = events(agent, "started", job="job", round=number)
            since = agent.log[agent.log.index(started[0]) :] if started else []
            return any(e.get("event") == "uploaded" and e["step"] >= step for e in since)

        wait_for(uploaded)
        agent.cut()

    with ThreadPoolExecutor() as pool:
        list(pool.map(cut, agents))


def wipe(agent):
    shutil.rmtree(agent.home / "spool")


def corrupt(agent):
    for path in (agent.home / "spool").rglob("*"):
        if path.is_file() and (content := bytearray(path.read_bytes())):
            content[len(content) // 2] ^= 1
            path.write_bytes(content)


def add_samples(agent):
    write_samples(agent.home / "data", 25, seed=agent.name, start=60)


def final_hash(view):
    return view.rounds[-1].model_sha256


@pytest.mark.slow
def test_every_kind_of_cut_leaves_the_model_bit_for_bit_the_same(fleet, tmp_path):
    """BatchNorm, dropout, tied weights, bf16, Adam and a scheduler, cut in the second epoch."""
    gates = {name: tmp_path / "gates" / name for name in "abc"}
    task = f"{gated.__file__}:Gated"
    agents = [fleet.add(n, task, environment={"TASK_GATE": str(g)}) for n, g in gates.items()]
    fleet.submit("unbroken", **AWKWARD)
    unbroken = fleet.finish("unbroken")

    for gate in gates.values():  # Round 2 must not end before its cut.
        gate.mkdir(parents=True)
        (gate / "round-1").touch()
    fleet.submit(**AWKWARD)
    cut_after_upload(*agents, number=2)
    shutil.rmtree(tmp_path / "gates")
    fleet.aggregator.cut()
    for agent, mishap in zip(agents, (wipe, corrupt, add_samples), strict=True):
        mishap(agent)
        agent.start()
    fleet.aggregator.start()
    broken = fleet.finish()

    assert final_hash(broken) == final_hash(unbroken)
    assert broken.metrics == unbroken.metrics
    assert all(events(agent, "resumed")[-1]["step"] >= 10 for agent in agents)
    assert [device.faults for device in fleet.client.devices()] == [1, 1, 1]

    fleet.client.export("job", tmp_path / "model.safetensors")
    model = tasks.AwkwardModel()
    model.load_state_dict(safetensors.torch.load_file(tmp_path / "model.safetensors"))
    features, labels = tasks.Tiny().validation_dataset(None).tensors
    accuracy = (model.eval()(features).argmax(1) == labels).float().mean()
    assert float(accuracy) == pytest.approx(broken.metrics["accuracy"])
    assert model.norm.num_batches_tracked == 80


@pytest.mark.slow
def test_int8_resumes_exactly_from_the_spool_and_usably_without_it(fleet):
    agent = fleet.add("a", "Awkward")
    job = AWKWARD | {"compression": "int8", "rounds": 2}
    fleet.submit("unbroken", **job)
    unbroken = fleet.finish("unbroken")
    fleet.submit(**job)
    cut_after_upload(agent, number=1)
    agent.start()
    cut_after_upload(agent, number=2)
    wipe(agent)
    agent.start()
    broken = fleet.finish()
    assert broken.rounds[0].model_sha256 == unbroken.rounds[0].model_sha256
    assert [entry["step"] >= 10 for entry in events(agent, "resumed")] == [True, True]
    assert broken.metrics["loss"] == pytest.approx(unbroken.metrics["loss"], rel=0.05)


@pytest.mark.slow
def test_a_fleet_dark_past_the_deadline_finishes_its_round(fleet):
    agents = [fleet.add(name) for name in "ab"]
    fleet.submit(steps=100, deadline=3, quorum=2, params={"step_seconds": 0.02})
    cut_after_upload(*agents, number=1, step=5)
    wait_for(
        lambda: (
            "past the deadline" in (why := fleet.client.job("job").reason)
            and "a, b to come back" in why
        )
    )
    for agent in agents:
        agent.start()
    assert fleet.finish().rounds[0].delivered == ["a", "b"]
    assert all(events(agent, "resumed") for agent in agents)


def test_training_goes_on_while_the_aggregator_is_dead(fleet):
    agent = fleet.add("a")
    fleet.submit(steps=40, params={"step_seconds": 0.02})
    wait_for(lambda: events(agent, "saved", step=5))
    fleet.aggregator.cut()
    wait_for(lambda: list(agent.home.glob("spool/work/*/result-*")))
    agent.cut()
    fleet.aggregator.start()
    agent.start()
    assert fleet.finish().rounds[0].delivered == ["a"]
    assert len(events(agent, "started") + events(agent, "resumed")) == 1


def test_a_frozen_backbone_is_in_no_round(tmp_path):
    with Fleet(tmp_path) as fleet:
        fleet.add("a", "FrozenBackbone")
        fleet.submit(task="frozen-backbone", rounds=3, checkpoint="never")
        rounds = fleet.finish().rounds
        fleet.client.export("job", tmp_path / "model.safetensors")
    head_bytes = 4 * (300 + 1) * tasks.CLASSES
    assert all(max(r.bytes_down, r.bytes_up) < 1.1 * head_bytes for r in rounds)
    exported = safetensors.torch.load_file(tmp_path / "model.safetensors")
    tasks.FrozenBackbone().model().load_state_dict(exported)
    assert torch.equal(exported["backbone.1.running_var"], torch.ones(256))
