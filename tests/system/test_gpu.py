"""Real trainers and agents on a CUDA GPU. Without one, these are skipped."""

import asyncio

import pytest
import torch

from emberfl_agent.commands.check_task import check_task
from emberfl_agent.trainer_messages import TaskSource
from emberfl_shared.job_spec import JobSpec
from tests.support.fleet import TASKS, events, wait_for
from tests.support.samples import write_samples

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


def source(name):
    file, _, task = name.partition(":")
    return f"{TASKS.with_name(file)}.py:{task}"


def faults(tmp_path, task, on, **settings):
    write_samples(tmp_path, 60, seed=1)
    job = JobSpec(name="job", task="task", steps=8, batch_size=8, **settings)
    findings, _ = asyncio.run(check_task(TaskSource(task=source(task), data=tmp_path), job, 1, on))
    return [finding for finding in findings if finding.status != "ok"]


@pytest.mark.parametrize(
    "task",
    [
        "gpu_tasks:Awkward",
        "tasks:FrozenBackbone",
        "personal:Personal",
        "gpu_tasks:Recurrent",
        "gpu_tasks:Attending",
        "gpu_tasks:Autocasting",
    ],
)
def test_resuming_in_a_new_process_is_exact(tmp_path, task):
    assert not faults(tmp_path, task, "cuda")


def test_an_operation_that_does_not_repeat_still_trains_there_and_says_so(tmp_path):
    (warning,) = faults(tmp_path, "gpu_tasks:Pooling", "auto")
    assert (warning.check, warning.status) == ("gpu", "warning") and "inexact" in warning.detail


def test_a_reproducible_job_keeps_its_bytes_through_kills(fleet):
    agents = [fleet.add(name, source("gpu_tasks:Awkward")) for name in ("one", "two")]
    settings = {"task": "awkward", "rounds": 2, "steps": 40, "reproducible": True}
    settings["params"] = {"step_seconds": 0.05}
    fleet.submit("unbroken", **settings)
    unbroken = fleet.finish("unbroken")
    fleet.submit("cut", **settings)
    for agent in agents:
        wait_for(lambda agent=agent: events(agent, "saved", job="cut"))
        agent.cut()
        agent.start()
    assert fleet.finish("cut").rounds[-1].model_sha256 == unbroken.rounds[-1].model_sha256
    for agent in agents:
        assert events(agent, "resumed", job="cut")
        assert {entry["processor"] for entry in events(agent, "processor")} == {"gpu"}


@pytest.mark.parametrize(
    "settings",
    [
        {"compression": "int8"},
        {"epochs": 2, "accumulate": 2, "max_grad_norm": 1, "proximal_mu": 0.01},
        {"privacy": {"epsilon": 8}},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_default_agents_learn_on_the_gpu(fleet, settings):
    agents = [fleet.add(name, samples=400) for name in ("one", "two")]
    fleet.client.submit(JobSpec(name="job", task="tiny", rounds=3, learning_rate=0.3, **settings))
    assert fleet.finish().evaluation.metrics["accuracy"] > 0.5
    for agent in agents:
        assert {entry["processor"] for entry in events(agent, "processor")} == {"gpu"}
