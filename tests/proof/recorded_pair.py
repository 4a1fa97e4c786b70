"""A real aggregator and a real agent run a job on one recorded disk, and go on from its cuts."""

import shutil
from contextlib import ExitStack

from emberfl_cli.local import LocalAgent, LocalAggregator
from emberfl_shared.views import TokenRequest
from tests.proof.disk import Recorder
from tests.support.fleet import events, wait_for
from tests.support.samples import write_samples
from tests.support.servers import free_ports
from tests.support.warm import WarmAgent, WarmAggregator


class RecordedPair:
    """`outcome_of(client, agent)` is asked of each finished job, and must always be the same."""

    def __init__(self, folder, task, job, outcome_of):
        write_samples(folder / "data", 20, seed=0)
        (self.port,) = free_ports(1)
        self._job, self._outcome_of = job, outcome_of
        with Recorder(folder / "disk") as self.recorder, ExitStack() as stack:
            disk, shim = self.recorder.folder, self.recorder.environment
            aggregator = LocalAggregator(disk / "aggregator", port=self.port)
            aggregator.environment |= shim
            agent = LocalAgent(disk / "home", "a", shim)
            client = _started(stack, aggregator)
            agent.join(client.create_token(TokenRequest()).token, task, folder / "data")
            client.submit(job)
            self.outcome = self._finish(stack, client, agent)

    def cuts(self, fate, **options):
        return list(self.recorder.cuts(fate, **options))

    def recover(self, cut, folder, once_restored=lambda folder: None):
        print(cut.title)
        cut.restore(folder)
        once_restored(folder)
        with ExitStack() as stack:
            client = _started(stack, WarmAggregator(folder / "aggregator", port=self.port))
            agent = WarmAgent(folder / "home", "a")
            assert self._finish(stack, client, agent) == self.outcome, "the job went astray"
        assert not events(agent, "failed")
        shutil.rmtree(folder)

    def _finish(self, stack, client, agent):
        stack.callback(lambda: print(agent.last_words()))
        stack.callback(agent.cut)
        agent.start()
        wait_for(lambda: client.job(self._job.name).state == "finished")
        return self._outcome_of(client, agent)


def _started(stack, aggregator):
    stack.callback(aggregator.cut)
    aggregator.start()
    return stack.enter_context(aggregator.client())
