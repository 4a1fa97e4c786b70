"""`compression = "sparse"` in the trainer: its remainder, and its checkpoints."""

import errno

import numpy as np
import pytest
import torch

from emberfl_agent.storage.job_state import JobState
from emberfl_agent.trainer import moments, state_tree
from emberfl_agent.trainer_messages import Started
from emberfl_shared.codec import sparse
from emberfl_shared.wire.job_updates import AcceptedUpdate, JobStart
from tests.support.samples import write_samples
from tests.support.tasks import Tiny
from tests.support.trainer import Job, cut_after, result_of, resume, run


class WithAdam(Tiny):
    def optimizer(self, model):
        return torch.optim.Adam(model.parameters(), lr=0.001)


@pytest.fixture
def job(tmp_path):
    write_samples(tmp_path / "data", 30, seed=1)
    recipe = {"compression": "sparse", "params": {"hidden": 3000}}
    return Job(tmp_path / "spool", f"{__file__}:WithAdam", tmp_path / "data", **recipe)


def change_in(job, name, result):
    trained = dict(sparse.decode(job.update(name, result), job.base))
    return np.concatenate([(trained[key] - job.base[key]).ravel() for key in job.base])


def test_it_resumes_exactly_with_its_remainder_and_usably_from_a_small_upload(job):
    first = result_of(job.work("earlier"))
    accepted = AcceptedUpdate(job="job", assignment="earlier", sha256=first.sha256)
    work = job.work("cut", interval=8, start=JobStart(accepted=accepted))
    unbroken = cut_after(job, work, 8)
    assert unbroken.sha256 != first.sha256  # Only the remainder differs.
    started, result = resume(work)
    assert (started, result.sha256) == (8, unbroken.sha256)
    expected = change_in(job, "cut", result)

    exact, uploaded, *_ = job.spool.work("cut").checkpoints()
    assert uploaded.path.stat().st_size < exact.path.stat().st_size / 50
    exact.path.unlink()
    reports = run(work)
    assert reports[0] == Started(step=8, restored=uploaded.path)
    change = change_in(job, "cut", reports[-1].result)
    assert np.corrcoef(change, expected)[0, 1] > 0.6
    assert np.linalg.norm(change) == pytest.approx(np.linalg.norm(expected), rel=0.3)


def test_a_device_that_cannot_keep_a_remainder_still_gives_its_update(job, monkeypatch, caplog):
    def refuse(*_):
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr(JobState, "stage", refuse)
    assert result_of(job.work("work")).sha256
    assert "cannot be kept" in caplog.text


@pytest.mark.parametrize(
    ("name", "settings", "is_restarted"),
    [
        ("AdamW", {"amsgrad": True}, True),
        ("RMSprop", {"momentum": 0.5, "centered": True}, True),
        ("SGD", {"momentum": 0.9}, True),
        ("NAdam", {}, False),
        ("Adagrad", {"initial_accumulator_value": 1}, False),
    ],
)
def test_an_optimizer_loses_its_moments_only_if_it_is_then_as_new(name, settings, is_restarted):
    def stepped(state=None):
        weight = torch.nn.Parameter(torch.ones(3))
        optimizer = getattr(torch.optim, name)([weight], lr=0.1, **settings)
        if state:
            optimizer.load_state_dict(state)
        weight.grad = torch.tensor([1.0, -2, 3])
        optimizer.step()
        return weight, optimizer.state_dict()

    (weight, state), arrays = stepped(), {}
    tree = state_tree.flatten(state, arrays, "")
    zeros = {key: np.zeros_like(arrays[key]) for key in moments.restartable(tree)}
    assert zeros.keys() == (arrays.keys() if is_restarted else set())
    if is_restarted:
        assert torch.equal(stepped(state_tree.unflatten(tree, zeros))[0], weight)
