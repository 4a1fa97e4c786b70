"""A real agent keeps state for two rounds, installs the model, and is cut at every sync of either.

The aggregator is put back to the same moment, and both go on as real processes. Each update
depends on the state, so a state that is lost, or moves on twice, ends in another model.
"""

from pathlib import Path

import pytest

from emberfl_agent.storage.home import Home
from emberfl_shared.job_spec import JobSpec
from tests.proof.disk import FATES
from tests.proof.recorded_pair import RecordedPair
from tests.support.fleet import TASKS, wait_for

pytestmark = [pytest.mark.slow, pytest.mark.local_stores]

STATES, MODELS = Path("home/job-state"), Path("home/models")
GONE = STATES / "gone"  # of a job that the aggregator does not have
JOB = JobSpec(
    name="job",
    task="halved",
    rounds=2,
    devices_per_round=1,
    steps=3,
    checkpoint="never",
    batch_size=8,
    reproducible=True,
)


def _is_of_the_state(sync):
    return sync.path.is_relative_to(STATES)


def _is_its_own(sync):
    return _is_of_the_state(sync) or sync.path.is_relative_to(MODELS)


def _models(client, agent):
    """Each round's model, and the promoted one with the device's own head."""
    client.promote("job")
    note = Home(agent.home).models / "job.json"
    wait_for(lambda: note.exists() or "has not trained" in (client.device("a").error or ""))
    assert note.exists(), "the state went astray"
    wait_for(lambda: not (agent.home.parent / GONE).exists())
    models = [round_.model_sha256 for round_ in client.job("job").rounds][: JOB.rounds]
    return models, note.with_suffix(".safetensors").read_bytes()


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    task = f"{TASKS.with_name('halving.py')}:Halved"
    return RecordedPair(tmp_path_factory.mktemp("recorded"), task, JOB, _models)


@pytest.mark.parametrize("fate", FATES)
def test_a_cut_at_any_sync_ends_in_the_same_models_and_state(recording, tmp_path, fate):
    def once_restored(folder):
        if (installed := folder / MODELS / "job.safetensors").exists():
            assert installed.read_bytes() == recording.outcome[1], "an application saw half a model"
        (folder / GONE).mkdir(parents=True)
        (folder / GONE / f"local-a-{'0' * 64}-{'0' * 64}").touch()

    cuts = recording.cuts(fate, at=_is_its_own)
    assert len(cuts) > 6
    for cut in cuts:
        recording.recover(cut, tmp_path / "disk", once_restored)


def test_it_fails_without_a_sync(recording, tmp_path):
    cuts = recording.cuts(
        "nothing", at=_is_of_the_state, removed=lambda s: s.kind == "file" and _is_of_the_state(s)
    )
    with pytest.raises(AssertionError, match="went astray"):
        recording.recover(cuts[-1], tmp_path / "disk")
