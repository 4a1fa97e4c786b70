"""A real aggregator and real agents on loopback, over TLS."""

import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

from emberfl_cli.local import LocalAgent, LocalAggregator
from emberfl_shared.job_spec import JobSpec
from emberfl_shared.views import TokenRequest
from tests.support.samples import write_samples
from tests.support.servers import chosen_urls
from tests.support.warm import WarmAgent, WarmAggregator

TASKS = Path(__file__).with_name("tasks.py")


def wait_for(condition, seconds=120):
    """The condition's first true value. The limit only keeps a broken run from hanging."""
    give_up = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < give_up, "waited in vain"
        time.sleep(0.02)
    return value


def events(service, name, **fields):
    wanted = {"event": name, **fields}.items()
    return [entry for entry in service.log if wanted <= entry.items()]


def run(program, *arguments, **options):
    """`emberfl` or `emberfl-agent`, as a user would call it."""
    command = [Path(sys.executable).with_name(program), *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=280, **options)


class Fleet(ExitStack):
    def __init__(self, folder, *options, heartbeat=0.5, port=0, warm=True):
        """Unless `warm`, each process starts from nothing, as it must to be measured."""
        super().__init__()
        self.folder, self._warm = folder, warm
        self.agents = []
        options += tuple(f"--{key}={url}" for key, url in chosen_urls().items())
        self.aggregator = (WarmAggregator if warm else LocalAggregator)(
            folder / "aggregator", "--heartbeat", str(heartbeat), *options, port=port
        )
        self.callback(self._end)
        self.aggregator.start()
        self.client = self.enter_context(self.aggregator.client())

    def token(self):
        return self.client.create_token(TokenRequest()).token

    def add(self, name, task="Tiny", samples=60, *, start=True, token=None, environment=None):
        """Join an agent that has a class of tasks.py, and samples that depend on its name."""
        # Some variables are read as a process starts.
        kind = WarmAgent if self._warm and not environment else LocalAgent
        agent = kind(self.folder / name, name, environment or {})
        self.agents.append(agent)
        write_samples(agent.home / "data", samples, seed=name)
        agent.join(
            token or self.token(), task if ":" in task else f"{TASKS}:{task}", agent.home / "data"
        )
        if start:
            agent.start()
        return agent

    def submit(self, name="job", **settings):
        defaults = {"task": "tiny", "rounds": 1, "steps": 20, "batch_size": 8, "checkpoint": 5}
        defaults["devices_per_round"] = len(self.agents)
        return self.client.submit(JobSpec(name=name, **defaults | settings))

    def finish(self, name="job"):
        wait_for(lambda: self.client.job(name).state not in ("running", "paused"))
        view = self.client.job(name)
        assert view.state == "finished", view.reason
        return view

    def device(self, name):
        return next(device for device in self.client.devices() if device.name == name)

    def _end(self):
        for service in [*self.agents, self.aggregator]:
            service.cut()
            print(f"--- {service.command[2:]}\n{service.last_words()}")
        for service in [*self.agents, self.aggregator]:
            unhandled = [e["message"] for e in service.log if e["message"].startswith("Traceback")]
            assert not unhandled, "a process printed a traceback"
