"""A device sends nothing that rests on a few samples, and nobody else can repeat its draws."""

import random
import shutil
import sys
from collections import defaultdict

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from emberfl_agent.trainer.loading import digest_of, load_task
from emberfl_agent.trainer.samples import Batches
from emberfl_agent.trainer.seeding import seed_everything
from emberfl_agent.trainer_messages import Started
from emberfl_shared.job_spec import JobSpec
from tests.support.samples import write_samples
from tests.support.trainer import TASKS, Job, cut_after, result_of, resume, run

DRAWING = f"{TASKS.with_name('unusual.py')}:Drawing"
SECRET_HOOKS = {"optimizer", "loss", "batch", "metrics", "predictions"}


@pytest.fixture
def data(tmp_path):
    write_samples(tmp_path / "data", 30, seed=1)
    return tmp_path / "data"


@pytest.fixture
def job_of(tmp_path, data):
    def make(task=DRAWING, **recipe):
        return Job(tmp_path / "spool", task, data, **{"reproducible": False} | recipe)

    return make


def delete_all_but(count, data):
    for path in sorted(data.iterdir())[count:]:
        path.unlink()


@pytest.mark.parametrize(
    ("steps", "batch_size", "present", "used"), [(1, 1, 30, 1), (3, 3, 30, 9), (50, 8, 9, 9)]
)
def test_an_update_on_few_samples_is_refused(job_of, data, steps, batch_size, present, used):
    delete_all_but(present, data)
    work = job_of(steps=steps, batch_size=batch_size).work("a", interval=1)
    (failed,) = run(work)  # No checkpoint or score leaves either.
    assert failed.error == "too_few_samples" and f"on {used} distinct" in failed.detail
    assert result_of(work.model_copy(update={"min_samples": used})).samples == present


def test_files_that_vanish_do_not_count_also_after_a_cut(job_of, data):
    def delete(report, control):
        if isinstance(report, Started):
            delete_all_but(9, data)

    job = job_of()
    assert run(job.work("a", interval=4), delete)[-1].error == "too_few_samples"
    assert job.spool.work("a").result() is None


def test_samples_used_before_a_cut_count(job_of):
    job = job_of(steps=10, batch_size=1)
    work = job.work("cut", interval=9)
    unbroken = cut_after(job, work, 9)
    started, result = resume(work)
    assert (started, result.sha256) == (9, unbroken.sha256)


class Listed(list):
    fixed_inputs = False

    def sample_ids(self, _):
        return None


@given(st.integers(1, 25), st.integers(1, 6), st.integers(1, 12), st.integers(1, 15))
def test_the_count_is_of_the_samples_that_batches_hold(count, steps, size, floor):
    recipe = JobSpec(name="j", task="t", steps=steps, batch_size=size).recipe()
    batches = Batches(Listed(), range(count), recipe, (b"secret",), None, floor)
    planned = batches.planned(steps)
    distinct = {sample for step in range(steps) for sample in batches.at(step)}
    assert min(len(distinct), floor) == min(len(planned), floor) == min(len(batches.used), floor)


def test_a_checkpoint_is_not_carried_over_to_other_settings(job_of):
    job = job_of()
    cut_after(job, job.work("cut", interval=4), 8)
    shorter = job.recipe.model_copy(update={"steps": 9})
    assert run(job.work("cut", recipe=shorter))[0] == Started(step=0, restored=None)


@pytest.mark.parametrize("kind", ["train", "evaluate"])
def test_labels_are_checked_on_enough_samples_or_not_at_all(job_of, kind):
    job = job_of()
    few, enough = (
        result_of(job.work(f"a{n}", kind=kind, label_check_samples=n, evaluation_samples=3))
        for n in (9, 10)
    )
    assert few.label_check is None and few.evaluation.samples
    assert sum(count for *_, count in enough.label_check) == 10


def test_deleted_files_do_not_count_for_the_label_check(job_of, data, monkeypatch):
    job = job_of()
    monkeypatch.setattr(
        load_task(DRAWING), "validation_dataset", lambda *_: delete_all_but(9, data)
    )
    work = job.work("a", kind="evaluate", label_check_samples=30, evaluation_samples=None)
    assert result_of(work).label_check is None


def draws(job, /, name="a", secret="ab", **assignment):
    """By hook, everything that each generator gave."""
    seen = sys.modules[load_task(DRAWING).__module__].seen
    seen.clear()
    shutil.rmtree(job.spool.work(name).path, ignore_errors=True)
    work = job.work(name, evaluation_samples=None, label_check_samples=10, **assignment)
    result_of(work.model_copy(update={"sealing_secret": secret * 32}))
    by_hook = defaultdict(set)
    for hook, values in seen:
        by_hook[hook].update(map(repr, values))
    return by_hook


@pytest.mark.parametrize("other", ["secret", "name", "job", "round", "recipe", "model"])
def test_other_work_shares_no_draws_but_keeps_its_model_and_split(job_of, other):
    job = job_of()
    first = draws(job)
    assert first == draws(job, attempt=2) and first.keys() > SECRET_HOOKS
    if other == "model":
        job.publish({name: array + 1 for name, array in job.base.items()})
    recipe = job.recipe.model_copy(update={"learning_rate": 0.02})
    changes = {"secret": "cd", "name": "b", "job": "next", "round": 2, "recipe": recipe}
    second = draws(job, **{key: value for key, value in changes.items() if key == other})
    for hook, values in first.items():
        assert values.isdisjoint(second[hook]) if hook in SECRET_HOOKS else values == second[hook]


def test_the_same_work_on_other_samples_gets_other_noise(job_of, data):
    job = job_of()
    first = draws(job)
    write_samples(data, 1, seed=1, start=30)
    assert first["loss"].isdisjoint(draws(job)["loss"])


def test_a_reproducible_job_needs_no_secret(job_of):
    job = job_of(reproducible=True)
    assert draws(job) == draws(job, "b", "cd")


def test_a_secret_key_fills_torchs_whole_generator():
    """NumPy's Mersenne Twister, given the words, must draw what torch does."""
    seed_everything(b"secret", 3)
    words = torch.get_rng_state().numpy()[24 : 24 + 8 * 624].view(np.uint64)
    twister = np.random.MT19937()
    twister.state = {"bit_generator": "MT19937", "state": {"key": words.copy(), "pos": 624}}
    drawn = torch.rand(700)
    assert (drawn * 2**24).tolist() == (twister.random_raw(700) % 2**24).tolist()
    from_its_seed = torch.Generator().manual_seed(torch.initial_seed())
    assert not torch.equal(drawn, torch.rand(700, generator=from_its_seed))


def test_a_secret_key_leaves_no_spare_normal_from_earlier_draws():
    def normals():
        seed_everything(b"secret", 3)
        return torch.randn(()).item(), random.gauss(0, 1), np.random.normal()

    assert normals() == normals()


def test_secret_draws_resume_exactly_from_the_uploaded_copy_alone(job_of):
    job = job_of(f"{TASKS}:Awkward")
    work = job.work("cut", interval=4, evaluation_samples=None)
    unbroken = cut_after(job, work, 8)
    job.spool.work("cut").checkpoints()[1].path.unlink()
    started, result = resume(job.work("cut", attempt=2))
    assert (started, result.sha256) == (8, unbroken.sha256)


def test_a_job_runs_one_digest_of_the_code(job_of):
    job = job_of()
    assert job.first.task_digest == digest_of(DRAWING) is not None
    assert result_of(job.work("a", task_digest=job.first.task_digest)).sha256
    failed = run(job.work("b", task_digest="another"))[-1]
    assert failed.error == "task_version" and job.first.task_digest in failed.detail
