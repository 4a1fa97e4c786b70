"""Choosing the GPU, leaving it, and placing tensors. torch's `meta` device stands in for it."""

import asyncio
import math
from collections import OrderedDict, namedtuple
from dataclasses import dataclass

import pytest
import torch
from torch import nn

from emberfl_agent import Task
from emberfl_agent.commands.check_task import check_task
from emberfl_agent.commands.trial_run import TrialRunError, result_of, trial_run
from emberfl_agent.daemon.supervision import gpu_use
from emberfl_agent.trainer import state_tree
from emberfl_agent.trainer.accelerator import require_working
from emberfl_agent.trainer.loop import Learner
from emberfl_agent.trainer.optimizing import TaskOptimizer
from emberfl_agent.trainer.placement import CPU, moved
from emberfl_agent.trainer_messages import Failed, TaskSource
from emberfl_shared.job_spec import JobSpec
from tests.support.samples import write_samples
from tests.support.trainer import TASKS, Job, run

META = torch.device("meta")
JOB = JobSpec(name="job", task="line", steps=6)
without_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU")
Pair = namedtuple("Pair", "left right")


@dataclass(frozen=True)
class Record:
    features: torch.Tensor
    label: str


class Adam(Task):
    name = "adam"
    dataset = loss = None

    def model(self):
        return nn.Linear(2, 2).bfloat16()

    def optimizer(self, model):
        return torch.optim.Adam(model.parameters())


def stand_in(tmp_path, monkeypatch, fault, task="Line"):
    (tmp_path / "fault").write_text(fault)
    monkeypatch.setenv("GPU_FAULT", str(tmp_path / "fault"))
    return TaskSource(task=f"{TASKS.with_name('broken_gpu.py')}:{task}", data=tmp_path)


def on_broken_gpu(tmp_path, monkeypatch, fault, setting):
    """The results of two rounds, and how often the GPU was tried."""
    source = stand_in(tmp_path, monkeypatch, fault)
    monkeypatch.setattr(gpu_use, "FIRST_PAUSE", math.inf)

    async def rounds():
        async with trial_run(source, JOB, 1, setting) as trial:
            await trial.initialize()
            return [result_of(await trial.train(name)) for name in ("one", "two")]

    return asyncio.run(rounds()), len((tmp_path / "tries").read_text())


@pytest.mark.slow
@without_gpu
@pytest.mark.parametrize("fault", [pytest.param("raises", marks=pytest.mark.long), "dies"])
def test_a_gpu_that_fails_is_tried_once_and_the_cpu_does_the_work(tmp_path, monkeypatch, fault):
    (one, two), tries = on_broken_gpu(tmp_path, monkeypatch, fault, "auto")
    assert tries == 1
    assert one.sha256 == two.sha256 and one.samples == 64


@without_gpu
@pytest.mark.slow
def test_a_gpu_that_was_insisted_on_is_not_swapped_for_the_cpu(tmp_path, monkeypatch):
    with pytest.raises(TrialRunError, match="no kernel image") as caught:
        on_broken_gpu(tmp_path, monkeypatch, "raises", "cuda")
    assert caught.value.kind == "gpu_unusable"


@without_gpu
@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "cause"),
    [("unseen", "gpu_unseen"), pytest.param("raises", "gpu_failed", marks=pytest.mark.long)],
)
def test_a_gpu_that_comes_late_is_used_by_the_same_job(tmp_path, monkeypatch, fault, cause):
    source = stand_in(tmp_path, monkeypatch, fault)
    (tmp_path / "etc" / "nv_tegra_release").mkdir(parents=True)
    monkeypatch.setattr(gpu_use, "FIRST_PAUSE", 0)

    async def rounds():
        async with trial_run(source, JOB, 1, "auto") as trial:
            await trial.initialize()
            (tmp_path / "fault").write_text("works")  # for trainers that start from now on
            for name in ("one", "two"):
                result_of(await trial.train(name))
                yield trial.supervisor.gpu.processor

    async def processors():
        return [processor async for processor in rounds()]

    assert asyncio.run(processors()) == [cause, "gpu"]


@pytest.mark.long
@without_gpu
def test_check_task_tells_an_inexact_gpu_from_lost_state(tmp_path, monkeypatch):
    source = stand_in(tmp_path, monkeypatch, "works", "Scattering")
    findings, cost = asyncio.run(check_task(source, JOB, 1, "auto"))
    (warning,) = [finding for finding in findings if finding.status != "ok"]
    assert (warning.check, warning.status) == ("gpu", "warning") and "inexact" in warning.detail
    assert cost.memory_bytes > 100 << 20


@without_gpu
def test_with_no_gpu_auto_is_the_cpu_and_cuda_is_an_error(tmp_path):
    write_samples(tmp_path / "data", 20, seed=1)
    job = Job(tmp_path / "spool", f"{TASKS}:Tiny", tmp_path / "data")
    cpu, auto, cuda = (
        run(job.work(setting).model_copy(update={"accelerator": setting}))[-1]
        for setting in ("cpu", "auto", "cuda")
    )
    assert auto.result.sha256 == cpu.result.sha256
    assert isinstance(cuda, Failed) and cuda.error == "gpu_unusable"


@pytest.mark.slow
def test_the_test_step_passes_where_kernels_run_and_fails_where_none_do():
    require_working(CPU)
    with pytest.raises(Exception, match="a test step failed on meta"):
        require_working(META)


def test_every_tensor_of_a_nested_batch_moves_and_the_containers_stay():
    x = torch.ones(2, 1)
    packed = nn.utils.rnn.pack_sequence([x])
    batch = OrderedDict(pair=Pair(x, [x, "name"]), record=Record(x, "cat"), rest=(packed, 3))
    there = moved(batch, META)
    assert type(there) is OrderedDict and there["record"].label == "cat"
    assert there["pair"].left.is_meta and there["pair"].right[0].is_meta
    assert there["record"].features.is_meta and there["rest"][0].data.is_meta
    assert (there["pair"].right[1], there["rest"][1]) == ("name", 3)
    assert batch["pair"].left is batch["record"].features is x


def test_the_model_and_its_batches_go_to_the_learners_device():
    learner = Learner(Adam(), 0, META)
    assert learner.model.weight.is_meta and learner.layout == Learner(Adam(), 0).layout
    assert learner.batch_of([{"x": torch.ones(2)}])["x"].is_meta


def test_restored_optimizer_state_lands_beside_its_parameter_in_its_own_type():
    task = Adam()
    model = task.model()
    saving = TaskOptimizer(task, model, 5)
    model(torch.ones(2).bfloat16()).sum().backward()
    saving.step()
    saved = saving.state_dict()
    saved["optimizer"]["state"][0]["exp_avg"] = torch.ones(2, 2)
    restoring = TaskOptimizer(task, task.model().to(META), 5)
    restoring.load_state_dict(saved)
    state = restoring.state_dict()["optimizer"]["state"][0]
    assert state["exp_avg"].is_meta and state["exp_avg_sq"].is_meta
    assert state["exp_avg"].dtype == torch.float32
    assert state["step"].item() == 1  # Adam counts on the CPU.


def test_a_tasks_tensors_return_to_the_side_that_they_were_saved_from():
    arrays = {}
    tree = state_tree.flatten([torch.ones(2), torch.ones(2)], arrays, "")
    tree[2][0] = "gpu_tensor"
    assert [t.device for t in state_tree.unflatten(tree, arrays, META)] == [CPU, META]
    assert [t.tolist() for t in state_tree.unflatten(tree, arrays, CPU)] == [[1, 1], [1, 1]]
