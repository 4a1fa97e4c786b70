"""A sparse job is cut at every sync of a remainder or a difference, on either side.

Each model depends on both remainders, so one that is lost or added twice ends in another model.
"""

import pytest

from emberfl_shared.job_spec import JobSpec
from tests.proof.disk import FATES
from tests.proof.recorded_pair import RecordedPair
from tests.support.fleet import TASKS

pytestmark = [pytest.mark.long, pytest.mark.local_stores]

JOB = JobSpec(
    name="job",
    task="tiny",
    rounds=2,
    devices_per_round=1,
    steps=3,
    batch_size=8,
    checkpoint="never",
    final_evaluation=False,
    reproducible=True,
    compression="sparse",
    params={"hidden": 100},
)


def _is_of_a_remainder(sync):
    return "job-state" in sync.path.parts


def _is_its_own(sync):
    return _is_of_a_remainder(sync) or {"jobs", "job"} <= set(sync.path.parts)


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    def models(client, _agent):
        return [round_.model_sha256 for round_ in client.job("job").rounds]

    return RecordedPair(tmp_path_factory.mktemp("recorded"), f"{TASKS}:Tiny", JOB, models)


@pytest.mark.parametrize("fate", FATES)
def test_a_cut_at_any_sync_ends_in_the_same_models(recording, tmp_path, fate):
    cuts = recording.cuts(fate, at=_is_its_own)
    assert any("differences" in cut.title for cut in cuts)
    for cut in cuts:
        recording.recover(cut, tmp_path / "disk")


def test_it_fails_without_a_sync(recording, tmp_path):
    cuts = recording.cuts(
        "nothing",
        at=_is_of_a_remainder,
        removed=lambda sync: sync.kind == "file" and _is_of_a_remainder(sync),
    )
    with pytest.raises(AssertionError, match="went astray"):
        recording.recover(cuts[-1], tmp_path / "disk")
