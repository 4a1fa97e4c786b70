"""Two sites of three devices, through an outage and kills, against an unbroken run.

    python -m benchmarks.sites.outage MNIST

It needs root. Each site is in a network namespace, with one veth pair as its uplink and another to
its devices. The northern uplink is down for ten rounds, and meanwhile that site is killed. Later
the centre and the southern site are killed in mid-round. A round here takes less time than a link
does to be dialled again, so the job is paused while the northern site finds its way back.
"""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import click
import numpy as np

from benchmarks.sites import farms, tally
from emberfl_cli.client import Client
from emberfl_cli.local import LocalAggregator, Service
from emberfl_shared.job_spec import JobSpec
from emberfl_shared.tensors import Tensors
from tests.support.fleet import events, wait_for

CENTRE, PORT, HEARTBEAT = "10.78.0.1", 8470, 2
STEPS, DEVICES = 50, 6
PARAMS = {"inputs": 784, "outputs": 10, "devices": DEVICES, "steps_a_round": STEPS}


class _Aggregator(LocalAggregator):
    def __init__(self, stack: ExitStack, state: Path, address: str, *options: str) -> None:
        super().__init__(state, f"--heartbeat={HEARTBEAT}", *options)
        self.command[self.command.index("--listen") + 1] = f"{address}:{PORT}"
        self.command.append(f"--advertise={address}:{PORT}")
        stack.callback(self.cut)

    def listen_on(self, port: int) -> None:
        self.port = port

    def kill_and_start(self) -> None:
        self.cut()
        self.start()


def _ip(*commands: str, inside: tuple[str, ...] = ()) -> None:
    for command in commands:
        subprocess.run([*inside, "ip", *command.split()], check=True)


def _site(stack: ExitStack, scratch: Path, name: str, number: int, token: str) -> _Aggregator:
    holder = ["unshare", "--net", "sh", "-c", "echo; read _"]
    held = subprocess.Popen(holder, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    stack.enter_context(held).stdout.readline()
    inside, uplink, local = (
        ("nsenter", f"--target={held.pid}", "--net"),
        f"10.78.{number}",
        f"10.79.{number}",
    )
    for pair, net in ((name, uplink), (f"{name}-lan", local)):
        _ip(f"link add name {pair} type veth peer name {pair}-in netns {held.pid}")
        _ip(f"addr add {net}.1/24 dev {pair}", f"link set {pair} up")
        _ip(f"addr add {net}.2/24 dev {pair}-in", f"link set {pair}-in up", inside=inside)
    _ip("link set lo up", f"route add {CENTRE} via {uplink}.1", inside=inside)
    site = _Aggregator(stack, scratch / name, f"{local}.2", "--upstream", token, "--name", name)
    site.command[:0] = inside
    site.start()
    return site


def _await(condition: Callable[[], object]) -> None:
    wait_for(condition, farms.PATIENCE_SECONDS)


def _break(
    client: Client, centre: _Aggregator, north: _Aggregator, south: _Aggregator, job: JobSpec
) -> None:
    def await_update(site: Service, since: int) -> None:
        """So that what comes next falls in mid-round."""
        _await(lambda: any(entry.get("event") == "round_closed" for entry in site.log[since:]))

    cut_after, outage = job.rounds // 5, job.offline_rounds
    _await(lambda: events(north, "sent_up", job=job.name, round=cut_after))
    _ip("link set north down")
    farms.await_round(north, job.name, cut_after + outage // 2)
    north.kill_and_start()
    farms.await_round(centre, job.name, cut_after + outage)
    client.steer_job(job.name, "pause")
    farms.await_round(north, job.name, cut_after + outage)
    _ip("link set north up")
    farms.await_devices(client, DEVICES)
    client.steer_job(job.name, "resume")
    for victim, rounds_on in ((centre, 2), (south, 4)):
        farms.await_round(centre, job.name, cut_after + outage + rounds_on)
        await_update(south, len(south.log))
        victim.kill_and_start()


def _accuracy(model: Tensors, mnist: Path) -> float:
    inputs, labels = farms.read(mnist, "t10k")
    hidden = np.maximum(inputs @ model["0.weight"].T + model["0.bias"], 0)
    return 100 * float(
        np.mean((hidden @ model["2.weight"].T + model["2.bias"]).argmax(1) == labels)
    )


def measure(stack: ExitStack, scratch: Path, mnist: Path, **settings: int) -> bool:
    samples = np.array(farms.deal(mnist, scratch))
    _ip("link set lo up", f"addr add {CENTRE} dev lo")
    (centre := _Aggregator(stack, scratch / "centre", CENTRE)).start()
    client, sites, devices = stack.enter_context(centre.client()), [], []
    for number, (name, own) in enumerate(farms.FARMS.items(), 1):
        sites.append(_site(stack, scratch, name, number, farms.token_of(client)))
        token = farms.token_of(stack.enter_context(sites[-1].client()))
        for place in own:
            devices.append(
                farms.device(scratch, place, token, f"{tally.__file__}:Tallied", scratch)
            )
            stack.callback(devices[-1].cut)
    farms.await_devices(client, DEVICES)
    is_right = True
    for name in ("unbroken", "broken"):
        job = JobSpec(
            name=name, task="arrays", steps=STEPS, params=PARAMS, final_evaluation=False, **settings
        )
        client.submit(job)
        if name == "broken":
            _break(client, centre, *sites, job)
        view, model = farms.finish(client, name, scratch)
        delivered = (events(device, "delivered", job=name) for device in devices)
        acknowledged = [sum(entry["round"] > 0 for entry in own) for own in delivered]
        counted = model["tally"] * samples.sum() / samples
        is_right &= bool(np.allclose(counted, acknowledged, atol=0.01))
        missed = sum("north" not in round_.delivered for round_ in view.rounds)
        print(f"{name.title()}: {_accuracy(model, mnist):.2f}%, {missed} rounds without the north")
        print(f"  Updates acknowledged to each device: {acknowledged}")
        print(f"  Counted in the model: [{', '.join(f'{n:.2f}' for n in counted)}]", flush=True)
    logs = [entry["message"] for service in (centre, *sites, *devices) for entry in service.log]
    tracebacks = [message for message in logs if "Traceback" in message]
    print(f"Each counted once: {is_right}. Tracebacks: {len(tracebacks)}", *tracebacks, sep="\n")
    return is_right and not tracebacks


@click.command(help=__doc__)
@click.argument("mnist", type=click.Path(exists=True, path_type=Path))
@click.option("--rounds", default=30, show_default=True)
@click.option("--offline-rounds", default=10, show_default=True, help="The outage's length too.")
@click.option("--deadline", default=60, show_default=True, help="In seconds.")
@click.option("--seed", default=0, show_default=True)
@click.option("--unshared", is_flag=True, hidden=True)
def main(mnist: Path, unshared: bool, **settings: int) -> None:
    if not unshared:
        again = [sys.executable, "-m", "benchmarks.sites.outage", *sys.argv[1:], "--unshared"]
        os.execvp("unshare", ["unshare", "--net", *again])
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        passed = measure(stack, Path(scratch), mnist, **settings)
    sys.exit(not passed)


if __name__ == "__main__":
    main()
