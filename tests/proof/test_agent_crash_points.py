"""A real agent is recorded from joining to a job's end, and cut at every sync.

The aggregator is put back to the same moment, and both go on as real processes.
"""

import shutil
from contextlib import ExitStack

import pytest

from emberfl_agent.storage.home import Home
from emberfl_agent.storage.spool import is_intact
from emberfl_cli.local import LocalAgent, LocalAggregator
from emberfl_shared.errors import EmberError
from emberfl_shared.job_spec import JobSpec
from emberfl_shared.views import TokenRequest
from tests.proof.disk import FATES, STRIDES, Recorder
from tests.support.fleet import TASKS, events, wait_for
from tests.support.samples import write_samples
from tests.support.servers import free_ports
from tests.support.warm import WarmAgent, WarmAggregator

pytestmark = [pytest.mark.slow, pytest.mark.local_stores]

TASK = f"{TASKS}:Awkward"
JOB = JobSpec(
    name="job",
    task="awkward",
    rounds=1,
    devices_per_round=1,
    steps=6,
    checkpoint=2,
    batch_size=8,
    final_evaluation=False,
    reproducible=True,
)


class Recording:
    """Its promises are the agent's log entries. The token is for one use."""

    def __init__(self, folder):
        self.data = folder / "data"
        write_samples(self.data, 20, seed=0)
        (self.port,) = free_ports(1)
        with Recorder(folder / "disk") as self.recorder, ExitStack() as stack:
            disk, shim = self.recorder.folder, self.recorder.environment
            aggregator = LocalAggregator(disk / "aggregator", port=self.port)
            aggregator.environment |= shim
            agent = LocalAgent(disk / "home", "a", shim)
            agent.on_entry = self.recorder.promise
            client = _started(stack, aggregator)
            self.token = client.create_token(TokenRequest()).token
            agent.join(self.token, TASK, self.data)
            self.recorder.promise({"event": "joined"})
            self.outcome = _run_job(stack, client, aggregator, agent)
            wait_for(lambda: not list(agent.home.glob("spool/work/*")))

    def cuts(self, fate, **options):
        return self.recorder.cuts(fate, at=_is_the_agents, **options)

    def recover(self, cut, folder):
        cut.restore(folder)
        told = [entry.get("event") for entry in cut.promises]
        saved = max((e["step"] for e in cut.promises if e.get("event") == "saved"), default=-1)
        home = Home(folder / "home")
        if "joined" in told:
            assert home.membership() and home.identity() and home.settings().tasks
        assert _newest_in_spool(home) >= saved or told.count("delivered") == 2, "a save is lost"
        with ExitStack() as stack:
            aggregator = WarmAggregator(folder / "aggregator", port=self.port)
            agent = WarmAgent(home.path, "a")
            client = _started(stack, aggregator)
            if not home.has_joined():
                agent.join(self.token, TASK, self.data)
            assert _run_job(stack, client, aggregator, agent) == self.outcome
        begun = events(agent, "started") + events(agent, "resumed")
        assert all(entry["step"] >= saved for entry in begun), "saved steps were done again"
        assert not [e for e in agent.log + aggregator.log if "Traceback" in e["message"]]
        shutil.rmtree(folder)


def _is_the_agents(sync):
    return sync.path.is_relative_to("home")


def _newest_in_spool(home):
    folders = home.spool.path.glob("work/*")
    spooled = (c for folder in folders for c in home.spool.work(folder.name).checkpoints())
    return max((c.step for c in spooled if is_intact(c.path)), default=-1)


def _started(stack, aggregator):
    stack.callback(aggregator.cut)
    aggregator.start()
    return stack.enter_context(aggregator.client())


def _run_job(stack, client, aggregator, agent):
    stack.callback(lambda: print(agent.last_words()))
    stack.callback(agent.cut)
    finished = client.submit(JOB).state == "finished"
    agent.start()
    wait_for(lambda: events(agent, "up") and (finished or events(aggregator, "job_finished")))
    (round_,) = client.job("job").rounds
    attempts = [len(client.round("job", number).assignments.items) for number in (0, 1)]
    return round_.model_sha256, round_.loss, round_.delivered, attempts


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    return Recording(tmp_path_factory.mktemp("recorded"))


@pytest.mark.timeout(1200)
@pytest.mark.parametrize("fate", FATES)
@pytest.mark.parametrize("stride", STRIDES)
def test_a_cut_at_any_sync_ends_in_the_same_model(recording, tmp_path, fate, stride):
    cuts = list(recording.cuts(fate))
    print(f"{sum(map(_is_the_agents, recording.recorder.syncs()))} syncs, {len(cuts)} restarts")
    assert len(cuts) > 30
    for cut in cuts[::stride]:
        print(cut.title)
        recording.recover(cut, tmp_path / "disk")


@pytest.mark.long
@pytest.mark.parametrize(
    ("kind", "where"),
    [("file", "home/*"), ("folder", "home"), ("file", "work/*/*"), ("folder", "work/*")],
)
def test_it_fails_without_a_sync(recording, tmp_path, kind, where):
    cuts = recording.cuts("nothing", removed=lambda s: s.kind == kind and s.path.match(where))
    saves = [cut for cut in cuts if "saved" in [e.get("event") for e in cut.promises]]
    with pytest.raises((AssertionError, EmberError), match=r"save is lost|join"):
        recording.recover(saves[0], tmp_path / "disk")
