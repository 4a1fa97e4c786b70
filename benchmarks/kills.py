"""SIGKILL for agents, replicas and PostgreSQL under a reproducible job.

Two replicas share PostgreSQL and SeaweedFS on loopback. The job runs for as many rounds as the
kills take. Then a new fleet on SQLite runs as many undisturbed, and every round's model must match.

    python -m benchmarks.kills
"""

import argparse
import json
import os
import random
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import psutil

from emberfl_shared.job_spec import JobChange, JobSpec
from emberfl_shared.views import TokenRequest
from tests.support import servers
from tests.support.fleet import TASKS, events, run, wait_for
from tests.support.samples import write_samples
from tests.support.warm import WarmAgent, WarmAggregator

NAMES = "abcd"
JOB = {
    "name": "job",
    "task": "awkward",
    "devices_per_round": len(NAMES),
    "steps": 20,
    "batch_size": 8,
    "learning_rate": 0.003,
    "checkpoint": 5,
    "reproducible": True,
    "server_optimizer": "fedavgm",  # so that the aggregator has state of its own to lose
    "server_momentum": 0.5,
    "params": {"step_seconds": 0.02},
}
SHARES = {"agent": 65, "replica": 25, "database": 10}
TOGETHER = 0.15  # the chance that one more is killed before any is started again
LONGEST_PAUSE = 0.5
WORK_BEGINS, WORK_ENDS = ("started", "resumed"), ("up", "delivered", "stopped")


def enrol(stack, folder, replica):
    agents = [WarmAgent(folder / name, name) for name in NAMES]
    with replica.client() as client:
        token = client.create_token(TokenRequest(uses=len(agents))).token
    for agent in agents:
        write_samples(agent.home / "data", 60, seed=agent.name)
        agent.join(token, f"{TASKS}:Awkward", agent.home / "data")
        stack.callback(agent.cut)
        agent.start()
    return agents


def finish(client):
    while (job := client.job_status("job")).state == "running":
        time.sleep(1)
    assert job.state == "finished", job.reason
    return client.job("job").rounds


class Killer:
    def __init__(self, seed, agents, replicas, postgres):
        self.random = random.Random(seed)
        self.victims = {"database": [postgres], "replica": replicas, "agent": agents}
        self.kills, self.at_work = Counter(), Counter()
        self._born = dict.fromkeys(agents, 0)  # where its present life begins in its log

    def strike(self, most):
        """Kill one or a few, and start them again. It waits a little for an agent to be at work."""
        give_up = time.monotonic() + self.random.uniform(0, 20)
        while not any(map(self._trains, self.victims["agent"])) and time.monotonic() < give_up:
            time.sleep(0.02)
        time.sleep(self.random.uniform(0, LONGEST_PAUSE))
        dead = []
        while not dead or (len(dead) < most and self.random.random() < TOGETHER):
            (kind,) = self.random.choices(list(SHARES), list(SHARES.values()))
            if living := [victim for victim in self.victims[kind] if victim not in dead]:
                busy = [victim for victim in living if self._works(kind, victim)]
                dead.append(victim := self.random.choice(busy or living))
                victim.cut()
                self.kills[kind] += 1
                self.at_work[kind] += victim in busy
        for victims in self.victims.values():  # A replica does not start without its database.
            for victim in filter(dead.__contains__, victims):
                if victim in self._born:
                    self._born[victim] = len(victim.log)
                victim.start()

    def _works(self, kind, victim):
        if kind == "database":
            return _has_callers(victim.port)
        assert victim.running, f"it ended by itself:\n{victim.last_words()}"
        return self._trains(victim) if kind == "agent" else _has_callers(victim.port)

    def _trains(self, agent):
        """Or hands its update in."""
        told = (entry.get("event") for entry in reversed(agent.log[self._born[agent] :]))
        return next((name for name in told if name in WORK_BEGINS + WORK_ENDS), "") in WORK_BEGINS


def _has_callers(port):
    return any(
        connection.laddr.port == port and connection.status == psutil.CONN_ESTABLISHED
        for connection in psutil.net_connections("tcp4")
    )


def disturbed(folder, options):
    with ExitStack() as stack:
        postgres = stack.enter_context(servers.PostgresServer())
        s3 = stack.enter_context(servers.S3Server())
        ports = servers.free_ports(2)
        places = [f"--database={servers.new_database(postgres.url)}"]
        places.append(f"--store={servers.new_prefix(s3.endpoint)}")
        settings = [*places, "--heartbeat=2", *(f"--advertise=127.0.0.1:{port}" for port in ports)]
        replicas = [WarmAggregator(folder / str(port), *settings, port=port) for port in ports]
        for replica in replicas:
            stack.callback(replica.cut)
            replica.start()
        agents = enrol(stack, folder, replicas[0])
        with replicas[0].client() as client:
            client.submit(JobSpec(**JOB, rounds=100_000))

        killer, began = Killer(options.seed, agents, replicas, postgres), time.monotonic()
        while (left := options.kills - killer.kills.total()) > 0:
            if time.monotonic() - began > 60 * options.minutes:
                break
            killer.strike(left)
            print(f"{time.monotonic() - began:.0f} s: {dict(killer.kills)}", file=sys.stderr)
        seconds = time.monotonic() - began

        closed = sum(len(events(replica, "round_closed")) for replica in replicas)
        wait_for(lambda: sum(len(events(r, "round_closed")) for r in replicas) > closed + 1, 600)
        with replicas[0].client() as client:
            client.update_job("job", JobChange(rounds=client.job_status("job").rounds_done + 3))
            rounds = finish(client)
        verified = run("emberfl", "verify", "--state", replicas[0].state, *places)
        logs = [entry for service in (*agents, *replicas) for entry in service.log]
        return rounds, {
            "kills": killer.kills,
            "kills of one at work": killer.at_work,
            "seconds": round(seconds),
            "resumes": sum(entry.get("event") == "resumed" for entry in logs),
            "failures": Counter(e["message"][-200:] for e in logs if e.get("event") == "failed"),
            "tracebacks": Counter(e["message"][-200:] for e in logs if "Traceback" in e["message"]),
            "verified": verified.returncode == 0,
        }


def undisturbed(folder, rounds):
    with ExitStack() as stack:
        aggregator = WarmAggregator(folder / "aggregator")
        stack.callback(aggregator.cut)
        aggregator.start()
        enrol(stack, folder, aggregator)
        with aggregator.client() as client:
            client.submit(JobSpec(**JOB, rounds=rounds))
            return finish(client)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=1000)
    parser.add_argument("--minutes", type=float, default=120, help="after which it kills no more")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    os.environ.update(servers.CREDENTIALS)
    with tempfile.TemporaryDirectory() as scratch:
        rounds, report = disturbed(Path(scratch, "disturbed"), options)
        print(json.dumps(report, indent=2), flush=True)
        calm = undisturbed(Path(scratch, "calm"), len(rounds))
    outcomes = [[(r.model_sha256, r.delivered) for r in played] for played in (rounds, calm)]
    same = sum(ours == theirs for ours, theirs in zip(*outcomes, strict=True))
    distinct = len({r.model_sha256 for r in calm})
    print(f"{same} of {len(calm)} rounds have the undisturbed run's model ({distinct} distinct)")
    sys.exit(same != len(calm) or not report["verified"])


if __name__ == "__main__":
    main()
