"""A device's lasting state, between a real trainer and what the aggregator says it has accepted."""

import shutil

import numpy as np
import pytest

from emberfl_agent.storage.mounts import is_lasting
from emberfl_shared import codec
from emberfl_shared.system.durable import read_chunks
from emberfl_shared.updates.catalog import STEPS
from emberfl_shared.wire.job_updates import AcceptedUpdate, JobStart, JobUpdates
from tests.support import halving
from tests.support.samples import write_samples
from tests.support.trainer import TASKS, Job, result_of


@pytest.fixture
def plain(tmp_path):
    write_samples(tmp_path / "data", 30, seed=1)
    return Job(tmp_path / "spool", f"{TASKS}:Tiny", tmp_path / "data", steps=3)


@pytest.fixture
def job(plain, monkeypatch):
    monkeypatch.setitem(STEPS, "halving", halving.ENTRY)
    return plain


def train(job, name, after=None, **assignment):
    result = result_of(job.work(name, start=JobStart(accepted=after), **assignment))
    return AcceptedUpdate(job="job", assignment=name, sha256=result.sha256)


def files(job):
    return sorted(path.name[:7] for path in job.state.path.iterdir())


def test_without_state_nothing_is_written(plain):
    train(plain, "a")
    assert not plain.state.path.exists()


def test_state_comes_back_with_its_update_and_outlasts_the_spool(job):
    first = train(job, "a")
    assert train(job, "b").sha256 == first.sha256
    shutil.rmtree(job.spool.path)
    job.publish(job.base)
    half = codec.decode(read_chunks(job.state.intact("steps", first)), {})["halving/0.bias"]
    sent = job.trained("c", train(job, "c", first))["0.bias"] - job.base["0.bias"]
    assert np.abs(half).max() > 1e-4
    assert np.allclose(sent, 1.5 * half, atol=1e-6)


def test_only_states_that_may_be_asked_for_stay(job):
    first = train(job, "a")
    assert train(job, "a", round=2) != first, "two updates for one assignment"
    for name in "bc":
        train(job, name, first)
    job.state.settle(JobUpdates(kept=[first], undecided=["c"]))
    assert files(job) == ["steps-a", "steps-c"] and job.state.intact("steps", first)
    job.state.stage("local", "a", first.sha256, [b"head"])
    job.state.settle(JobUpdates(kept=[first], over=True))
    assert files(job) == ["local-a"]
    job.state.settle(JobUpdates())
    assert not job.state.path.exists()


def test_local_tensors_outlast_an_aggregator_that_is_back_from_a_backup(plain):
    freed = AcceptedUpdate(job="job", assignment="old", sha256="0" * 64)
    plain.state.stage("local", "new", "1" * 64, [b"head"])
    plain.state.settle(JobUpdates(start=JobStart(accepted=freed), kept=[freed]))
    assert plain.state.intact("local", freed).read_bytes() == b"head"


def test_an_earlier_round_stands_in_for_damaged_local_tensors(plain):
    older, newer = (AcceptedUpdate(job="job", assignment=n, sha256="0" * 64) for n in "ab")
    for update in (older, newer):
        plain.state.stage("local", update.assignment, update.sha256, [update.assignment.encode()])
    plain.state.intact("local", newer).write_bytes(b"damage")
    plain.state.settle(JobUpdates(start=JobStart(accepted=newer), kept=[older, newer]))
    assert plain.state.intact("local", newer).read_bytes() == b"a"


def test_files_that_are_not_its_own_are_left_alone(plain):
    plain.state.stage("local", "a", "0" * 64, [b"head"])
    (plain.state.path / "notes").touch()
    plain.state.settle(JobUpdates())
    assert files(plain) == ["notes"]


def test_damaged_state_is_named_and_left_aside(job, caplog):
    first = train(job, "a")
    path = job.state.intact("steps", first)
    path.write_bytes(path.read_bytes()[:-1])
    assert train(job, "b", first).sha256 == first.sha256
    assert f"without the job's state in {path}" in caplog.text


def test_a_folder_in_memory_does_not_last(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "emberfl_agent.storage.mounts.is_in_memory", lambda path: "ram" in path.name
    )
    assert is_lasting(tmp_path / "not" / "yet") and not is_lasting(tmp_path / "ram")
