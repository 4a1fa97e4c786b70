"""Each kind of work, and each way that it can fail."""

import errno
import math
import os
import shutil
import threading

import numpy as np
import pytest
import torch

from emberfl_agent.storage.spool import Spool, WorkFolder
from emberfl_agent.trainer.control import Control
from emberfl_agent.trainer.loading import load_task
from emberfl_agent.trainer.serving import answer
from emberfl_agent.trainer_messages import Packed, Saved, Started, Stop, Stopped
from emberfl_shared import codec
from emberfl_shared.errors import EmberError
from tests.support.samples import write_samples
from tests.support.trainer import TASKS, Job, result_of, run


@pytest.fixture
def data(tmp_path):
    write_samples(tmp_path / "data", 30, seed=1)
    return tmp_path / "data"


@pytest.fixture
def job_of(tmp_path, data):
    return lambda task, **recipe: Job(tmp_path / "spool", f"{TASKS}:{task}", data, **recipe)


@pytest.fixture
def change_tiny(monkeypatch):
    return lambda name, value: monkeypatch.setattr(load_task(f"{TASKS}:Tiny"), name, value)


def test_the_first_model_depends_on_the_seed_alone(job_of):
    job = job_of("Tiny")
    elsewhere = result_of(job.work("a", kind="initialize", device="other", round=7))
    assert elsewhere.sha256 == job.first.sha256 != job_of("Tiny", seed=1).first.sha256
    assert job.first.task_version == "1"


def test_the_first_model_leaves_out_ties_and_provided_tensors(job_of):
    job = job_of("Awkward")
    result = result_of(job.work("a", kind="initialize", provided=["conv.bias"]))
    sent = codec.decode(job.update("a", result), {})
    assert job.layout.keys() - sent.keys() == {"conv.bias", "output.weight"}
    assert job.layout["output.weight"].tied_to == "embedding.weight"
    assert job.layout["narrow.weight"].dtype == "bfloat16"
    assert job.layout["norm.num_batches_tracked"].role == "buffer"


def test_an_update_depends_on_device_and_round_but_not_on_earlier_work(job_of):
    job = job_of("Awkward")
    first = result_of(job.work("a"))
    others = [job.work("b", device="other"), job.work("c", round=2)]
    assert len({first.sha256, *(result_of(work).sha256 for work in others)}) == 3
    again = result_of(job.work("d", attempt=2, evaluation_samples=None, interval=2))
    assert again.sha256 == first.sha256
    assert job.spool.work("d").result() == again


def test_training_learns(job_of):
    job = job_of("Tiny", steps=100, learning_rate=0.2)
    result = result_of(job.work("a", evaluation_samples=None))
    job.publish(job.trained("a", result))
    after = result_of(job.work("b", kind="evaluate", evaluation_samples=None))
    assert result.evaluation.metrics["accuracy"] < 0.5 < 0.8 < after.evaluation.metrics["accuracy"]
    assert after.evaluation.metrics["loss"] < result.loss < result.evaluation.metrics["loss"]
    assert after.sha256 is None


def test_the_default_optimizer_is_torchs_sgd_bit_for_bit(job_of, change_tiny):
    job = job_of("Tiny")
    default = result_of(job.work("a"))
    change_tiny("optimizer", lambda task, model: torch.optim.SGD(model.parameters(), lr=0.03))
    assert result_of(job.work("b")).sha256 == default.sha256


def test_int8_quantises_parameters_and_leaves_buffers_exact(job_of):
    exact, lossy = (
        job.trained("a", result_of(job.work("a")))
        for job in (job_of("Awkward"), job_of("Awkward", compression="int8"))
    )
    assert np.array_equal(exact["norm.running_var"], lossy["norm.running_var"])
    assert 0 < np.abs(exact["transposed"] - lossy["transposed"]).max() < 0.002


def test_metrics_are_means_per_sample_and_finite(job_of, change_tiny):
    job = job_of("Tiny")
    change_tiny("metrics", lambda task, model, batch: {"size": len(batch[1]), "bad": math.nan})
    evaluation = result_of(job.work("a", kind="evaluate", evaluation_samples=None)).evaluation
    assert evaluation.metrics.keys() == {"loss"}
    assert evaluation.withheld == {"size": "no_mean", "bad": "not_finite"}


def test_evaluation_keeps_to_its_limit_and_its_subset(job_of, change_tiny):
    job = job_of("Tiny")
    one, two = (result_of(job.work(f"a{n}", round=n, evaluation_samples=19)) for n in (1, 2))
    assert one.evaluation == two.evaluation
    assert one.evaluation.samples == 19
    assert result_of(job.work("b", evaluation_samples=0)).evaluation is None
    for nothing in (None, []):
        change_tiny("validation_dataset", lambda *_, nothing=nothing: nothing)
        assert result_of(job.work("c", kind="evaluate", evaluation_samples=9)).evaluation is None


def test_a_stop_interrupts_an_evaluation(job_of, change_tiny):

    work = job_of("Tiny").work("a", kind="evaluate", evaluation_samples=None)
    control = Control(work.assignment.plan)
    change_tiny("metrics", lambda *_: setattr(control, "stop", Stop(save=True)) or {})
    assert answer((work, control), pytest.fail) == Stopped()


@pytest.mark.parametrize("count", [1, 3])
def test_less_data_than_a_batch_trains(job_of, data, count):
    for path in sorted(data.iterdir())[count:]:
        path.unlink()
    work = job_of("Tiny").work("a").model_copy(update={"min_samples": count})
    assert result_of(work).samples == count


def test_missing_and_empty_data_are_told_apart(job_of, data):
    shutil.rmtree(data)
    job = job_of("Tiny")  # The first model needs no data.
    assert run(job.work("a"))[-1].error == "missing_data"
    assert run(job.work("a", kind="evaluate"))[-1].error == "missing_data"
    data.mkdir()
    assert run(job.work("a"))[-1].error == "no_samples"


@pytest.mark.parametrize(
    ("fault", "kind", "detail"),
    [
        ("nan", "diverged", "loss is nan at step 1"),
        ("memory", "out_of_memory", "allocate"),
        ("import", "missing_package", "a_package_that_is_not_installed"),
        ("bug", "task_error", "Traceback"),
        ("exit", "task_error", "SystemExit"),
    ],
)
def test_failures_name_their_cause(job_of, fault, kind, detail):
    job = job_of("Faulty", params={"fault": fault})
    failed = run(job.work("a", interval=1))[-1]
    assert failed.error == kind and detail in failed.detail
    assert job.spool.work("a").result() is None


def test_weights_that_overflow_in_the_last_step_are_not_sent(job_of, change_tiny):
    change_tiny("loss", lambda task, model, batch: model(batch[0]).sum() * 1e20)
    assert (
        run(job_of("Tiny", steps=1, batch_size=10, learning_rate=1e30).work("a"))[-1].error
        == "diverged"
    )


def test_an_unreadable_sample_is_bad_data(job_of, change_tiny):
    class Unreadable(list):
        def __getitem__(self, position):
            raise EmberError("clip \udcff.wav is not a WAV file")

    change_tiny("dataset", lambda *_: Unreadable(range(10)))
    change_tiny("sample_ids", lambda *_: None)
    failed = run(job_of("Tiny").work("a"))[-1]
    assert failed.error == "bad_data" and "not a WAV file" in failed.model_dump_json()


@pytest.mark.parametrize(("ids", "detail"), [(["a"], "1 ids for 30"), (["a"] * 30, "'a' for more")])
def test_wrong_sample_ids_are_explained(job_of, change_tiny, ids, detail):
    change_tiny("sample_ids", lambda *_: ids)
    assert detail in run(job_of("Tiny").work("a"))[-1].detail


def test_no_room_for_the_update_is_a_full_disk(job_of, monkeypatch):
    job = job_of("Tiny")

    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(WorkFolder, "save_update", full)
    assert run(job.work("a"))[-1].error == "disk_full"


def test_another_model_or_version_is_refused(job_of):
    job = job_of("Tiny")
    wider = job.recipe.model_copy(update={"params": {"hidden": 9}})
    failed = run(job.work("a", recipe=wider))[-1]
    assert failed.error == "model_mismatch" and "0.bias is float32 [9]" in failed.detail
    assert run(job.work("a", layout_sha256="0" * 64))[-1].error == "model_mismatch"
    assert run(job.work("a", task_version="2"))[-1].error == "task_version"


@pytest.fixture
def download(job_of):
    """The job, the base's file, a packed next model's file, and work on that model."""
    job = job_of("Tiny")
    old, old_hash = job.base, job.pinned["model"]
    job.publish({name: array + 0.01 for name, array in old.items()})
    packed = Packed(sha256=job.pinned["model"], base=old_hash)
    job.spool.model_path(packed.sha256).unlink()
    path = job.spool.packed_path(packed.sha256, packed.base)
    path.write_bytes(b"".join(codec.encode(job.base, old)))
    return job, job.spool.model_path(old_hash), path, job.work("a", packed=[packed])


def test_a_download_is_unpacked_once(download):
    job, _, packed, work = download
    first = result_of(work)
    assert not packed.exists() and job.spool.model_path(work.assignment.model).exists()
    assert result_of(work).sha256 == first.sha256


def test_steps_begin_while_the_model_is_written_and_checkpoints_wait_for_it(download, monkeypatch):
    job, _, _, work = download
    started, save, was_there = threading.Event(), Spool.save_model, []

    def slowly(*arguments):
        assert started.wait(60)
        save(*arguments)

    def hear(report, _):
        if isinstance(report, Started | Saved):
            was_there.append(job.spool.model_path(work.assignment.model).exists())
            started.set()

    monkeypatch.setattr(Spool, "save_model", slowly)
    assert run(work, hear)[-1].result.sha256
    assert was_there[:2] == [False, True]


def test_no_room_for_the_model_is_a_full_disk_and_keeps_the_download(download, monkeypatch):
    _, _, packed, work = download

    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(Spool, "save_model", full)
        assert run(work)[-1].error == "disk_full"
    assert packed.exists() and result_of(work).sha256


@pytest.mark.parametrize("damage", ["packed", "other model", "base", "no base", "no packed"])
def test_a_bad_download_is_deleted(download, damage):
    job, base, packed, work = download
    if damage == "packed":
        packed.write_bytes(packed.read_bytes()[:-1])
    elif damage == "other model":
        packed.write_bytes(b"".join(codec.encode({"x": np.zeros(1)}, {})))
    elif damage == "base":
        base.write_bytes(base.read_bytes()[:-1] + b"?")
    else:
        (base if damage == "no base" else packed).unlink()
    assert run(work)[-1].error == "damaged_spool"
    assert not packed.exists() and not job.spool.model_path(work.assignment.model).exists()
    assert base.exists() == ("base" not in damage)


@pytest.mark.parametrize("part", ["model", "frozen"])
def test_a_damaged_model_is_deleted(job_of, part):
    job = job_of("FrozenBackbone")
    path = job.spool.model_path(job.pinned[part])
    path.write_bytes(path.read_bytes()[:-1] + b"?")
    assert run(job.work("a"))[-1].error == "damaged_spool"
    assert not path.exists()
