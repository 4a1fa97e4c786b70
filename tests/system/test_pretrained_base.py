"""Real agents and a frozen base: who builds it, who uploads it, and who has to fetch it."""

import csv
import runpy
import shutil
import sys
import threading
from pathlib import Path

import pytest
import safetensors.torch
import torch

from emberfl_shared.job_spec import JobSpec
from emberfl_shared.settings_file import read_settings
from tests.support import tasks
from tests.support.fleet import TASKS, events, wait_for
from tests.support.samples import write_samples
from tests.support.warm import WarmAgent

EXAMPLE = Path(__file__).parents[2] / "examples" / "lora"
DISTILBERT = "distilbert/distilbert-base-uncased"
write_notes = runpy.run_path(str(EXAMPLE / "make_notes.py"))["write_notes"]


def join(fleet, name, task):
    agent = WarmAgent(fleet.folder / name, name)
    fleet.agents.append(agent)
    agent.join(fleet.token(), task, agent.home / "data")
    agent.start()
    return agent


def large_blobs(fleet, size):
    files = (fleet.aggregator.state / "blobs").rglob("*")
    return [path for path in files if path.is_file() and path.stat().st_size >= size]


@pytest.mark.slow
def test_only_a_device_that_cannot_build_the_base_fetches_it_and_just_once(fleet, tmp_path):
    def run(name, **settings):
        fleet.submit(name, task="frozen-backbone", steps=3, checkpoint="never", **settings)
        view = fleet.finish(name)
        assert len(view.rounds[0].delivered) == len(fleet.agents)
        return view.spent

    def add(name):
        write_samples(tmp_path / name / "data", 60, seed=name)
        return join(fleet, name, f"{TASKS.with_name('uneven_base.py')}:UnevenBackbone")

    builder = add("a")
    first = run("first")
    fleet.client.export("first", tmp_path / "model")
    size = (tmp_path / "model").stat().st_size
    assert first.bytes_down < size / 10
    tasks.FrozenBackbone().model().load_state_dict(safetensors.torch.load_file(tmp_path / "model"))

    odd = add("odd")
    shutil.rmtree(builder.home / "spool" / "models")
    second = run("second", initial_weights="job:first")
    assert size / 2 < second.bytes_down < 1.2 * size and second.bytes_up < size / 4
    assert events(builder, "base_built") and events(odd, "base_differs")

    odd.cut()
    odd.start()
    other = run("other", seed=1, initial_weights="job:first", reinitialize=["backbone.3.bias"])
    assert other.bytes_down > size
    assert run("third", initial_weights="job:second").bytes_down < size / 4

    late = add("late")
    fleet.client.promote("first")
    wait_for(lambda: events(late, "promoted"))
    assert events(late, "base_built") and fleet.client.job("first").spent.bytes_down < size / 4
    assert (late.home / "models/first.safetensors").read_bytes() == (
        tmp_path / "model"
    ).read_bytes()


def tiny_distilbert(folder):
    """Random weights, and the words of the example's notes."""
    from transformers import DistilBertConfig, DistilBertModel, DistilBertTokenizer

    write_notes(folder)
    with (folder / "notes.csv").open() as file:
        words = {word for text, _ in csv.reader(file) for word in text[:-1].lower().split()}
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *sorted(words)]
    DistilBertTokenizer({word: n for n, word in enumerate(vocabulary)}).save_pretrained(folder)
    torch.manual_seed(0)
    config = DistilBertConfig(vocab_size=20_000, dim=48, hidden_dim=64, n_layers=1, n_heads=2)
    DistilBertModel(config).save_pretrained(folder)
    return str(folder)


@pytest.mark.long
@pytest.mark.local_stores
@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    ("base", "steps", "jobs"),
    [
        pytest.param(None, 80, 2, id="tiny"),
        pytest.param(DISTILBERT, 8, 10, id="distilbert"),
    ],
)
def test_the_lora_example(fleet, tmp_path, monkeypatch, base, steps, jobs):
    base = base or tiny_distilbert(tmp_path / "tiny")
    example = shutil.copytree(EXAMPLE, tmp_path / "example")
    task = example / "notes_task.py"
    task.write_text(task.read_text().replace(DISTILBERT, base))
    for name in ("north", "south"):
        write_notes(tmp_path / name / "data")
        agent = join(fleet, name, f"{task}:Notes")
    written = read_settings(JobSpec, example / "job.toml").model_dump(exclude_unset=True)

    def submit(name, **settings):
        fleet.client.submit(JobSpec(**written | {"name": name} | settings))

    def finish(name):
        wait_for(lambda: events(fleet.aggregator, "job_finished", job=name), seconds=600)
        return fleet.client.job(name)

    repeatable = {"rounds": 1, "steps": steps, "checkpoint": 3, "reproducible": True}
    submit("calm", **repeatable)
    calm, is_cut = finish("calm"), threading.Event()

    def cut_once(entry):
        if entry.get("event") == "saved" and entry["step"] and not is_cut.is_set():
            agent.cut()
            is_cut.set()

    agent.on_entry = cut_once
    submit("cut", **repeatable)
    wait_for(is_cut.is_set, seconds=600)
    agent.start()
    cut = finish("cut")
    assert events(agent, "resumed")[0]["step"] > 0
    assert cut.rounds[0].model_sha256 == calm.rounds[0].model_sha256

    whole, trainable = tmp_path / "whole", tmp_path / "trainable"
    fleet.client.export("cut", whole)
    fleet.client.export("cut", trainable, trainable=True)
    small = sum(tensor.nbytes for tensor in safetensors.torch.load_file(trainable).values())
    large = whole.stat().st_size - small

    fleet.client.promote("cut")
    wait_for(lambda: all(events(each, "promoted") for each in fleet.agents), seconds=600)
    wait_for(lambda: fleet.client.job("cut").promoted.held_count == 2)
    promotion = (fleet.client.job("cut").spent.bytes_down - cut.spent.bytes_down) / 2
    assert (agent.home / "models" / "cut.safetensors").read_bytes() == whole.read_bytes()
    assert 0 < promotion <= 1.2 * small

    names = ["calm", "cut", *(f"seed-{seed}" for seed in range(2, jobs))]
    brief = {"rounds": 1, "steps": 2, "devices_per_round": 1, "final_evaluation": False}
    for seed, name in enumerate(names[2:], 2):
        submit(name, seed=seed, **brief if seed > 2 else {})  # The first is the example's own job.
        scores = finish(name).evaluation
        if seed == 2:
            print(scores.metrics)
            assert scores.metrics["accuracy"] > 0.9
    spent = [fleet.client.job(name).spent for name in names]
    assert sum(job.bytes_down for job in spent) < large / 2
    assert [job.bytes_up > large * 0.9 for job in spent] == [True] + [False] * (jobs - 1)
    assert len(large_blobs(fleet, large // 2)) == 1
    print(f"{small=} {large=} {promotion=} {spent=}")

    monkeypatch.syspath_prepend(example)
    monkeypatch.delitem(sys.modules, "notes_task", raising=False)
    runpy.run_path(str(example / "to_peft.py"))["write_adapter"](trainable, tmp_path / "adapter")
    notes = sys.modules["notes_task"].Notes(written["params"])
    tokens, trained = notes.encode(["The hose leaks.", "A fuse trips again."]), notes.model()
    untrained = trained.eval()(**tokens).logits
    trained.load_state_dict(safetensors.torch.load_file(whole))

    from peft import AutoPeftModelForSequenceClassification

    adapted = AutoPeftModelForSequenceClassification.from_pretrained(
        tmp_path / "adapter", num_labels=3
    )
    assert torch.equal(adapted.eval()(**tokens).logits, trained(**tokens).logits)
    assert not torch.equal(trained(**tokens).logits, untrained)
