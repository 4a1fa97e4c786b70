"""A weak device, its helper and the aggregator lose power together, and end in the same models.

The cuts come at every sync of a parcel, of its upload, and of the state that the helper keeps.
"""

from pathlib import Path

import pytest

from emberfl_cli.local import LocalAgent
from emberfl_shared.job_spec import JobSpec
from emberfl_shared.views import TokenRequest
from tests.proof.disk import FATES
from tests.proof.recorded_pair import RecordedPair
from tests.support.fleet import events
from tests.support.helpers import FRONTED, pair
from tests.support.warm import WarmAgent

pytestmark = [pytest.mark.long, pytest.mark.local_stores, pytest.mark.timeout(1800)]

JOB = JobSpec(
    name="job",
    task="fronted",
    rounds=2,
    devices_per_round=1,
    steps=3,
    checkpoint="never",
    batch_size=8,
    compression="sparse",
    reproducible=True,
)


class WithHelper(RecordedPair):
    def _finish(self, stack, client, agent):
        home = agent.home.with_name("helper")
        if home.exists():
            helper = WarmAgent(home, "helper")
        else:
            helper = LocalAgent(home, "helper", agent.environment)
            helper.join(client.create_token(TokenRequest()).token, "digits", home.parent)
            pair(agent, helper, "--task", FRONTED)
        stack.callback(lambda: print(helper.last_words()))
        stack.callback(helper.cut)
        helper.start()
        outcome = super()._finish(stack, client, agent)
        assert not events(agent, "started"), "the device trained by itself"
        return outcome


def outcome_of(client, _agent):
    view = client.job("job")
    return [round_.model_sha256 for round_ in view.rounds], view.metrics


def is_of_the_split(sync):
    folders = ("home/spool/parcels", "helper/job-state", "aggregator/blobs/uploads")
    return any(sync.path.is_relative_to(Path(folder)) for folder in folders)


@pytest.mark.parametrize("fate", FATES)
def test_a_cut_at_any_sync_ends_in_the_same_models(tmp_path, fate):
    recorded = WithHelper(tmp_path, FRONTED, JOB, outcome_of)
    cuts = recorded.cuts(fate, at=is_of_the_split)
    assert len(cuts) > 10
    for cut in cuts:
        recorded.recover(cut, tmp_path / "recovered")
