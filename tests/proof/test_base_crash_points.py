"""A real agent builds a job's frozen tensors and uploads them, and both sides are cut at a sync."""

import shutil
from contextlib import ExitStack

import pytest

from emberfl_cli.local import LocalAgent, LocalAggregator
from emberfl_shared.job_spec import JobSpec
from emberfl_shared.views import TokenRequest
from tests.proof.disk import FATES, Recorder
from tests.support.fleet import TASKS, events, wait_for
from tests.support.samples import write_samples
from tests.support.servers import free_ports
from tests.support.warm import WarmAgent, WarmAggregator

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


class Recording:
    def __init__(self, folder):
        write_samples(folder / "data", 20, seed=0)
        (self.port,) = free_ports(1)
        self.export = folder / "export"
        with Recorder(folder / "disk") as self.recorder, ExitStack() as stack:
            disk, shim = self.recorder.folder, self.recorder.environment
            aggregator = LocalAggregator(disk / "aggregator", port=self.port)
            aggregator.environment |= shim
            agent = LocalAgent(disk / "home", "a", shim)
            client = _started(stack, aggregator)
            token = client.create_token(TokenRequest()).token
            agent.join(token, f"{TASKS}:FrozenBackbone", folder / "data")
            client.submit(JOB)
            self.outcome = self._finish(stack, client, agent)

    def recover(self, cut, folder):
        cut.restore(folder)
        with ExitStack() as stack:
            client = _started(stack, WarmAggregator(folder / "aggregator", port=self.port))
            agent = WarmAgent(folder / "home", "a")
            assert self._finish(stack, client, agent) == self.outcome
            assert client.job("job").spent.bytes_down < len(self.outcome) / 10
        assert not events(agent, "failed")
        shutil.rmtree(folder)

    def _finish(self, stack, client, agent):
        stack.callback(lambda: print(agent.last_words()))
        stack.callback(agent.cut)
        agent.start()
        wait_for(lambda: client.job("job").state == "finished")
        client.export("job", self.export)
        return self.export.read_bytes()


def _started(stack, aggregator):
    stack.callback(aggregator.cut)
    aggregator.start()
    return stack.enter_context(aggregator.client())


def _is_of_a_base(sync):
    places = ("home/spool", "home/spool/models", "aggregator/blobs/bases")
    return any(str(path) in places for path in (sync.path, sync.path.parent))


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    return Recording(tmp_path_factory.mktemp("recorded"))


@pytest.mark.parametrize("fate", FATES)
def test_a_cut_at_any_sync_of_a_base_ends_in_the_same_export(recording, tmp_path, fate):
    cuts = list(recording.recorder.cuts(fate, at=_is_of_a_base))
    assert len(cuts) > 5
    for cut in cuts:
        print(cut.title)
        recording.recover(cut, tmp_path / "disk")
