"""Times rounds and restarts on a real aggregator and real agents."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from queue import Empty, SimpleQueue

from benchmarks.slow_link import SlowLink
from benchmarks.training import BATCH_SIZE, LEARNING_RATE
from benchmarks.workload import PATIENCE_SECONDS, Workload
from emberfl_cli.client import Client
from emberfl_cli.local import LocalAgent, LocalAggregator, LogEntry
from emberfl_shared.job_spec import JobSpec
from emberfl_shared.views import ENDED, JobView, TokenRequest

POLL_SECONDS = 1.0  # Seldom, since asking costs the aggregator time too.
# A round that outlasts every cut, with tensors to restore after each.
RESTART_STEPS, RESTART_INTERVAL = 200_000, 50
# As in Flower, devices only train: no scores, and no check of their labels for the quarantine.
TRAINING_ONLY = {"evaluation_samples": 0, "final_evaluation": False, "quarantine": False}


@dataclass(frozen=True)
class Fleet:
    workload: Workload
    aggregator: LocalAggregator
    client: Client
    agents: list[LocalAgent]

    def job(self, count: int, steps: int, name: str = "", **settings: object) -> JobView:
        """Runs `count` rounds to their end."""
        name = self._submit(name or f"steps-{steps}", rounds=count, steps=steps, **settings)
        done, give_up = 0, time.monotonic() + PATIENCE_SECONDS
        while (view := self.client.job(name, after=count)).state not in ENDED:
            if view.rounds_done > done:
                done, give_up = view.rounds_done, time.monotonic() + PATIENCE_SECONDS
            if time.monotonic() > give_up or (view.current and view.current.problems):
                raise SystemExit(f"emberfl is stuck: {view.reason}")
            time.sleep(POLL_SECONDS)
        view = self.client.job(name)
        if [len(round_.delivered) for round_ in view.rounds] != [len(self.agents)] * count:
            raise SystemExit(f"emberfl did not get every update: {view.reason}")
        return view

    def restarts(self, count: int) -> list[float]:
        """Seconds from starting a killed agent until it trains again. The others train on."""
        agent, entries = self.agents[0], SimpleQueue[LogEntry]()
        agent.on_entry = entries.put

        def wait_for(wanted: Callable[[LogEntry], bool]) -> LogEntry:
            try:
                while True:
                    entry = entries.get(timeout=PATIENCE_SECONDS)
                    if entry.get("pid") == agent.pid and wanted(entry):
                        return entry
            except Empty:
                raise SystemExit(f"{agent.name} went quiet:\n{agent.last_words()}") from None

        name = self._submit(
            "restarts", rounds=1, steps=RESTART_STEPS, checkpoint=RESTART_INTERVAL, **TRAINING_ONLY
        )
        seconds = []
        for _ in range(count):
            saved = wait_for(lambda entry: entry.get("event") == "saved" and entry["step"] > 0)
            agent.cut()
            began = time.monotonic()
            agent.start()
            back = wait_for(lambda entry: entry.get("event") in ("resumed", "started"))
            seconds.append(time.monotonic() - began)
            if back["round"] != saved["round"] or back["step"] < saved["step"]:
                raise SystemExit(f"{agent.name} lost work:\n{agent.last_words()}")
        self.client.steer_job(name, "cancel")
        return seconds

    def _submit(self, name: str, **settings: object) -> str:
        spec = JobSpec(
            name=name,
            task=self.workload.task.name,
            devices_per_round=len(self.agents),
            batch_size=BATCH_SIZE,
            learning_rate=LEARNING_RATE,
            **settings,
        )
        return self.client.submit(spec).name


@contextmanager
def running_fleet(
    workload: Workload, *, key_holder: bool = False, link: SlowLink | None = None
) -> Iterator[Fleet]:
    with ExitStack() as stack:
        options = [f"--advertise={link.address}"] if link else []
        aggregator = LocalAggregator(workload.scratch / "aggregator", *options)
        stack.callback(aggregator.cut)
        aggregator.start()
        if link:
            link.target = aggregator.port
        client = stack.enter_context(aggregator.client())
        token = client.create_token(TokenRequest(uses=len(workload.shards))).token
        agents = []
        for number, shard in enumerate(workload.shards, 1):
            agent = LocalAgent(workload.scratch / f"device-{number}", f"device-{number}")
            agent.join(token, workload.task_source, shard)
            stack.callback(agent.cut)
            agent.start()
            agents.append(agent)
        if key_holder:
            holder = LocalAgent(workload.scratch / "holder", "holder")
            holder.join_as_key_holder(client.create_token(TokenRequest()).token)
            stack.callback(holder.cut)
            holder.start()
        yield Fleet(workload, aggregator, client, agents)
