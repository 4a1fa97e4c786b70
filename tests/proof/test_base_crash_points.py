"""A real agent builds a job's frozen tensors and uploads them, and both sides are cut at a sync."""

import pytest

from emberfl_shared.job_spec import JobSpec
from tests.proof.disk import FATES
from tests.proof.recorded_pair import RecordedPair
from tests.support.fleet import TASKS

pytestmark = [pytest.mark.long, pytest.mark.local_stores]

JOB = JobSpec(
    name="job",
    task="frozen-backbone",
    rounds=1,
    devices_per_round=1,
    steps=3,
    checkpoint="never",
    reproducible=True,
    final_evaluation=False,
)


def _export(client, agent):
    export = agent.home.with_name("export")
    client.export("job", export)
    assert client.job("job").spent.bytes_down < export.stat().st_size / 10
    return export.read_bytes()


def _is_of_a_base(sync):
    places = ("home/spool", "home/spool/models", "aggregator/blobs/bases")
    return any(str(path) in places for path in (sync.path, sync.path.parent))


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    return RecordedPair(
        tmp_path_factory.mktemp("recorded"), f"{TASKS}:FrozenBackbone", JOB, _export
    )


@pytest.mark.parametrize("fate", FATES)
def test_a_cut_at_any_sync_of_a_base_ends_in_the_same_export(recording, tmp_path, fate):
    cuts = recording.cuts(fate, at=_is_of_a_base)
    assert len(cuts) > 5
    for cut in cuts:
        recording.recover(cut, tmp_path / "disk")
