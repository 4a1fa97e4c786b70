"""Real agents, each in a network namespace, through loss, delay and partitions.

Each agent's only link is a pair of TUN devices, between which this script carries IP packets. It
does what `tc netem` would, which not every kernel has. It needs root, and runs in a new namespace.

    python -m benchmarks.bad_network
"""

import argparse
import fcntl
import os
import queue
import random
import struct
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path

from emberfl_cli.local import LocalAgent, LocalAggregator
from emberfl_shared.job_spec import JobSpec
from emberfl_shared.views import TokenRequest
from tests.support.fleet import TASKS, events, wait_for
from tests.support.samples import write_samples

HUB, PORT = "10.77.0.1", 8470
TUNSETIFF, TUN_WITHOUT_HEADERS = 0x400454CA, 0x1001
JOINED_SECONDS, PARTED_SECONDS = (20, 60), (5, 45)
ALL_PARTED = (40, 85)  # seconds into the job; longer than the aggregator allows for silence


class Wire:
    def __init__(self, stack, number, seed):
        self.loss, self.delay, self.parted = 0.0, 0.0, False
        self.random, self.packets = random.Random(f"{seed}/{number}"), Counter()
        holder = ["unshare", "--net", "sh", "-c", "echo; read _"]
        held = stack.enter_context(
            subprocess.Popen(holder, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        )
        held.stdout.readline()
        self.inside = ["nsenter", f"--target={held.pid}", "--net"]
        near, far, address = f"near{number}", f"far{number}", f"10.77.1.{number + 1}"
        ends = _tun(near), _tun(far)
        _ip(f"link set {far} netns {held.pid}", f"link set {near} up")
        _ip(f"route add {address} dev {near} src {HUB}")
        _ip(f"addr add {address} peer {HUB} dev {far}", f"link set {far} up", inside=self.inside)
        for source, target in (ends, ends[::-1]):
            under_way = queue.SimpleQueue()
            for carry in ((self._take, source, under_way), (self._give, target, under_way)):
                threading.Thread(target=_until_unplugged, args=carry, daemon=True).start()

    def _take(self, source, under_way):
        while packet := os.read(source, 1 << 16):
            fate = "lost" if self.random.random() < self.loss else "carried"
            self.packets["cut off" if self.parted else fate] += 1
            if fate == "carried" and not self.parted:
                under_way.put((time.monotonic() + self.delay, packet))

    def _give(self, target, under_way):
        while True:
            due, packet = under_way.get()
            time.sleep(max(due - time.monotonic(), 0))
            os.write(target, packet)


class _Hub(LocalAggregator):
    def listen_on(self, port):
        self.command[self.command.index("--listen") + 1] = f"0.0.0.0:{port}"


def _until_unplugged(carry, *arguments):
    with suppress(OSError):  # A device goes with its namespace.
        carry(*arguments)


def _tun(name):
    descriptor = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(descriptor, TUNSETIFF, struct.pack("16sH22x", name.encode(), TUN_WITHOUT_HEADERS))
    return descriptor


def _ip(*commands, inside=()):
    for command in commands:
        subprocess.run([*inside, "ip", *command.split()], check=True)


def _partitions(draw):
    spans, end = [ALL_PARTED], 0
    for _ in range(100):
        start = end + draw.uniform(*JOINED_SECONDS)
        spans.append((start, end := start + draw.uniform(*PARTED_SECONDS)))
    return spans


def run_job(client, name, options, partitions):
    """Returns its rounds, the seconds that it took, and how many partitions began."""
    settings = {"rounds": options.rounds, "devices_per_round": options.devices, "steps": 40}
    params = {"hidden": 500, "step_seconds": 0.1}  # a model of 42 kB
    client.submit(
        JobSpec(name=name, task="tiny", reproducible=True, checkpoint=10, params=params, **settings)
    )
    began, count = time.monotonic(), 0
    while (job := client.job_status(name)).state == "running":
        seconds = time.monotonic() - began
        assert seconds < 60 * options.minutes, job.reason
        for wire, spans in partitions.items():
            parted = any(start <= seconds < end for start, end in spans)
            count, wire.parted = count + (parted and not wire.parted), parted
        time.sleep(1)
    assert job.state == "finished", job.reason
    return client.job(name).rounds, time.monotonic() - began, count


def measure(stack, folder, options):
    _ip("link set lo up", f"addr add {HUB} dev lo")
    hub = _Hub(folder / "aggregator", f"--advertise={HUB}:{PORT}")
    hub.listen_on(PORT)
    stack.callback(hub.cut)
    hub.start()
    client = stack.enter_context(hub.client())
    token = client.create_token(TokenRequest(uses=options.devices)).token
    wires = [Wire(stack, number, options.seed) for number in range(options.devices)]
    agents = [LocalAgent(folder / f"pi-{n}", f"pi-{n}") for n in range(options.devices)]
    for agent, wire in zip(agents, wires, strict=True):
        agent._program[:0] = agent.command[:0] = wire.inside
        write_samples(agent.home / "data", 60, seed=agent.name)
        agent.join(token, f"{TASKS}:Tiny", agent.home / "data")
        stack.callback(agent.cut)
        agent.start()
    wait_for(lambda: all(events(agent, "up") for agent in agents))

    for wire in wires:
        wire.loss, wire.delay, wire.packets = options.loss, options.delay, Counter()
    draw = random.Random(options.seed)
    rough, seconds, count = run_job(client, "rough", options, {w: _partitions(draw) for w in wires})
    packets = sum((wire.packets for wire in wires), Counter())
    print(f"Finished in {seconds:.0f} s, through {count} partitions; packets: {dict(packets)}")
    print(f"Devices went silent {len(events(hub, 'silent'))} times", flush=True)
    for wire in wires:
        wire.loss, wire.delay, wire.parted = 0, 0, False
    calm, seconds, _ = run_job(client, "calm", options, {})
    same = [(r.model_sha256, r.delivered) for r in rough] == [
        (r.model_sha256, r.delivered) for r in calm
    ]
    tracebacks = sum("Traceback" in e["message"] for s in (hub, *agents) for e in s.log)
    print(f"Undisturbed: {seconds:.0f} s. Same models: {same}. Tracebacks: {tracebacks}")
    return same and not tracebacks


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--loss", type=float, default=0.1, help="of packets, each way")
    parser.add_argument("--delay", type=float, default=0.2, help="in seconds, each way")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--minutes", type=float, default=30, help="after which a job has failed")
    parser.add_argument("--unshared", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not options.unshared:
        again = [sys.executable, "-m", "benchmarks.bad_network", *sys.argv[1:], "--unshared"]
        os.execvp("unshare", ["unshare", "--net", *again])
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        passed = measure(stack, Path(scratch), options)
    sys.exit(not passed)


if __name__ == "__main__":
    main()
