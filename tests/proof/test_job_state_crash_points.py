"""A real agent keeps state for two rounds, installs the model, and is cut at every sync of either.

The aggregator is put back to the same moment, and both go on as real processes. Each update
depends on the state, so a state that is lost, or moves on twice, ends in another model.
"""

import shutil
from contextlib import ExitStack
from pathlib import Path

import pytest

from emberfl_agent.storage.home import Home
from emberfl_cli.local import LocalAgent, LocalAggregator
from emberfl_shared.job_spec import JobSpec
from emberfl_shared.views import TokenRequest
from tests.proof.disk import FATES, Recorder
from tests.support.fleet import TASKS, events, wait_for
from tests.support.samples import write_samples
from tests.support.servers import free_ports
from tests.support.warm import WarmAgent, WarmAggregator

pytestmark = [pytest.mark.slow, pytest.mark.local_stores]

STATES, MODELS = Path("home/job-state"), Path("home/models")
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


class Recording:
    def __init__(self, folder):
        write_samples(folder / "data", 20, seed=0)
        (self.port,) = free_ports(1)
        with Recorder(folder / "disk") as self.recorder, ExitStack() as stack:
            disk, shim = self.recorder.folder, self.recorder.environment
            aggregator = LocalAggregator(disk / "aggregator", port=self.port)
            aggregator.environment |= shim
            agent = LocalAgent(disk / "home", "a", shim)
            client = _started(stack, aggregator)
            token = client.create_token(TokenRequest()).token
            agent.join(token, f"{TASKS.with_name('halving.py')}:Halved", folder / "data")
            client.submit(JOB)
            self.outcome = _finish(stack, client, agent)

    def cuts(self, fate, **options):
        return list(self.recorder.cuts(fate, **options))

    def recover(self, cut, folder):
        cut.restore(folder)
        if (installed := folder / MODELS / "job.safetensors").exists():
            assert installed.read_bytes() == self.outcome[1], "the application saw half a model"
        gone = folder / STATES / "gone"
        gone.mkdir(parents=True)
        (gone / f"local-a-{'0' * 64}-{'0' * 64}").touch()
        with ExitStack() as stack:
            client = _started(stack, WarmAggregator(folder / "aggregator", port=self.port))
            agent = WarmAgent(folder / "home", "a")
            assert _finish(stack, client, agent) == self.outcome, "the state went astray"
            wait_for(lambda: not gone.exists())
        assert not events(agent, "failed")
        shutil.rmtree(folder)


def _is_of_the_state(sync):
    return sync.path.is_relative_to(STATES)


def _is_its_own(sync):
    return _is_of_the_state(sync) or sync.path.is_relative_to(MODELS)


def _started(stack, aggregator):
    stack.callback(aggregator.cut)
    aggregator.start()
    return stack.enter_context(aggregator.client())


def _finish(stack, client, agent):
    """Each round's model, and the promoted one with the device's own head."""
    stack.callback(lambda: print(agent.last_words()))
    stack.callback(agent.cut)
    agent.start()
    wait_for(lambda: client.job("job").state == "finished")
    client.promote("job")
    note = Home(agent.home).models / "job.json"
    wait_for(lambda: note.exists() or "has not trained" in (client.device("a").error or ""))
    assert note.exists(), "the state went astray"
    models = [round_.model_sha256 for round_ in client.job("job").rounds][: JOB.rounds]
    return models, note.with_suffix(".safetensors").read_bytes()


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    return Recording(tmp_path_factory.mktemp("recorded"))


@pytest.mark.parametrize("fate", FATES)
def test_a_cut_at_any_sync_ends_in_the_same_models_and_state(recording, tmp_path, fate):
    cuts = recording.cuts(fate, at=_is_its_own)
    assert len(cuts) > 6
    for cut in cuts:
        print(cut.title)
        recording.recover(cut, tmp_path / "disk")


def test_it_fails_without_a_sync(recording, tmp_path):
    cuts = recording.cuts(
        "nothing", at=_is_of_the_state, removed=lambda s: s.kind == "file" and _is_of_the_state(s)
    )
    with pytest.raises(AssertionError, match="went astray"):
        recording.recover(cuts[-1], tmp_path / "disk")
