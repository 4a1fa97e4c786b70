"""Four peers in a ring, each with some of the classes, against one central job.

    python -m benchmarks.peers mnist DIR

Aggregators and agents are real processes, and every job setting but `rounds` and `seed` has its
default. The peers' jobs start one after another. For the middle third of the rounds the ring is
cut in two. Then it trains again, and one peer is killed for good halfway.
"""

import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, redirect_stdout
from io import StringIO
from pathlib import Path

import click
import numpy as np

from benchmarks.defences import data_folder, data_set
from benchmarks.sites import data, task
from emberfl_shared.job_spec import JobSpec
from emberfl_shared.tensors import from_safetensors
from emberfl_shared.wire.trust import JoinToken
from tests.support.fleet import Fleet, events, wait_for
from tests.support.proxies import Relay
from tests.support.warm import WarmAgent

# Whom each dials. The ring is 0-1-2-3-0, and no pair can be reached both ways.
DIALS = ((), (0,), (1,), (2, 0))
CUT = ((2, 1), (3, 0))
TEST_SHARE, START_GAP_SECONDS, PATIENCE_SECONDS = 6, 3.0, 900


@click.command(help=__doc__)
@data_set
@data_folder
@click.option("--classes", default="012,345,67,89", show_default=True, help="Of each peer.")
@click.option("--rounds", default=21, show_default=True)
@click.option("--seed", default=0, show_default=True)
@click.option("--compression", default="lossless", show_default=True)
def main(name: str, folder: Path, classes: str, rounds: int, seed: int, compression: str) -> None:
    inputs, labels = data.READERS[name](folder)
    inputs = inputs.reshape(len(labels), -1)
    is_test = np.arange(len(labels)) % TEST_SHARE == 0
    shards = [~is_test & np.isin(labels, list(map(int, own))) for own in classes.split(",")]
    params = {"inputs": inputs.shape[1], "outputs": int(labels.max()) + 1}
    settings = {"rounds": rounds, "seed": seed, "compression": compression, "params": params}
    jobs = [JobSpec(name=job, task="arrays", **settings) for job in ("parted", "bereft")]

    def accuracy(fleet: Fleet, job: JobSpec) -> float:
        wait_for(lambda: events(fleet.aggregator, "job_finished", job=job.name), PATIENCE_SECONDS)
        fleet.client.export(job.name, path := fleet.folder / "model")
        model = from_safetensors(path.read_bytes())
        hidden = np.maximum(inputs[is_test] @ model["0.weight"].T + model["0.bias"], 0)
        called = (hidden @ model["2.weight"].T + model["2.bias"]).argmax(1)
        return 100 * float(np.mean(called == labels[is_test]))

    # A fleet prints its processes' last words as it ends.
    with (
        tempfile.TemporaryDirectory() as scratch,
        redirect_stdout(StringIO()),
        ExitStack() as stack,
    ):
        for number, shard in enumerate(shards):
            (home := Path(scratch, f"data-{number}")).mkdir()
            for part, rows in (("training", shard), ("validation", np.flatnonzero(shard)[:200])):
                np.savez(home / part, inputs=inputs[rows], labels=labels[rows])
        with Fleet(Path(scratch, "centre"), heartbeat=10) as centre:
            for number in range(len(shards)):
                _add_device(centre, number)
            centre.client.submit(jobs[0])
            central = accuracy(centre, jobs[0])
        ring, relays = _ring(stack, Path(scratch))
        _train_through_a_partition(ring, relays, jobs[0])
        parted = [accuracy(peer, jobs[0]) for peer in ring]
        apart = [[e["round"] for e in events(peer.aggregator, "peer_missed")] for peer in ring]
        for peer in ring:
            peer.client.submit(jobs[1])
        _wait_for_round(ring[-1], jobs[1], rounds // 2)
        ring[-1].aggregator.cut()
        bereft = [accuracy(peer, jobs[1]) for peer in ring[:-1]]
    print(f"Central: {central:.1f}%")
    print(f"Peers, through a partition: {_listed(parted)}; each lost a peer in rounds {apart}")
    print(f"The furthest is {max(abs(central - each) for each in parted):.1f} points away")
    print(f"The rest, with one gone for good: {_listed(bereft)}")


def _add_device(fleet: Fleet, number: int) -> None:
    fleet.agents.append(agent := WarmAgent(fleet.folder / f"home-{number}", f"device-{number}"))
    agent.join(fleet.token(), f"{task.__file__}:Arrays", fleet.folder.parent / f"data-{number}")
    agent.start()


def _ring(stack: ExitStack, scratch: Path) -> tuple[list[Fleet], list[Relay]]:
    """With the relays of the links that are to be cut."""
    ring, to_cut = [], []
    for number, others in enumerate(DIALS):
        options = []
        for other in others:
            relay = stack.enter_context(Relay(ring[other].aggregator.port))
            to_cut += [relay] * ((number, other) in CUT)
            token = JoinToken.decode(ring[other].token())
            options += ["--peer", token.model_copy(update={"addresses": [relay.url]}).encode()]
        ring.append(stack.enter_context(Fleet(scratch / f"peer-{number}", *options, heartbeat=10)))
        _add_device(ring[-1], number)
    return ring, to_cut


def _train_through_a_partition(ring: list[Fleet], relays: list[Relay], job: JobSpec) -> None:
    for peer in ring:
        peer.client.submit(job)
        time.sleep(START_GAP_SECONDS)
    ports = [relay.target for relay in relays]
    _wait_for_round(ring[0], job, job.rounds // 3)
    for relay in relays:
        relay.target = None
        relay.cut()

    # A round here takes less time than a link does to be dialled again, so the jobs wait for it.
    def pause_in_time(peer: Fleet) -> None:
        _wait_for_round(peer, job, 2 * job.rounds // 3)
        peer.client.steer_job(job.name, "pause")

    with ThreadPoolExecutor(len(ring)) as threads:
        list(threads.map(pause_in_time, ring))
    for relay, port in zip(relays, ports, strict=True):
        relay.target = port
    for peer in ring:
        wait_for(lambda peer=peer: all(link.reachable for link in peer.client.links()))
    for peer in ring:
        peer.client.steer_job(job.name, "resume")


def _wait_for_round(peer: Fleet, job: JobSpec, number: int) -> None:
    closed = {"job": job.name, "round": number}
    wait_for(lambda: events(peer.aggregator, "round_closed", **closed), PATIENCE_SECONDS)


def _listed(figures: list[float]) -> str:
    return ", ".join(f"{figure:.1f}%" for figure in figures)


if __name__ == "__main__":
    main()
