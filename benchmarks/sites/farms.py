"""Six devices on two farms, with MNIST dealt out unevenly."""

import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from benchmarks.sites.data import Samples
from emberfl_agent.tasks.idx import read_split
from emberfl_cli.client import Client
from emberfl_cli.local import LocalAggregator
from emberfl_shared.tensors import Tensors, from_safetensors
from emberfl_shared.views import ENDED, JobView, TokenRequest
from tests.support.fleet import events, wait_for
from tests.support.warm import WarmAgent

FARMS = {"north": (0, 1, 2), "south": (3, 4, 5)}
AT_HOME = 0.9  # of the digits 0 to 4 are in the north, and of the others in the south
SIZES = (1 / 6, 2 / 6, 3 / 6)  # of a farm's devices
PATIENCE_SECONDS = 900


def read(mnist: Path, split: str) -> Samples:
    found = read_split(mnist, split)
    assert found, f"no MNIST in {mnist}"
    pixels = found[0].reshape(len(found[1]), -1).astype(np.float32)
    return (pixels - 33) / 79, found[1].astype(np.int64)


def deal(mnist: Path, scratch: Path) -> list[int]:
    """Writes each device's folder, and returns its number of training samples."""
    (inputs, labels), chance = read(mnist, "train"), np.random.default_rng(0)
    is_south = (labels >= 5) == (chance.random(len(labels)) < AT_HOME)
    owners = len(SIZES) * is_south + chance.choice(len(SIZES), len(labels), p=SIZES)
    counts = []
    for number in range(2 * len(SIZES)):
        rows = np.flatnonzero(owners == number)
        (folder := scratch / f"data-{number}").mkdir()
        validation, training = np.split(rows, [len(rows) // 20])
        for part, own in (("training", training), ("validation", validation)):
            np.savez(folder / part, inputs=inputs[own], labels=labels[own])
        counts.append(len(training))
    return counts


def device(home: Path, number: int, token: str, task: str, scratch: Path) -> WarmAgent:
    agent = WarmAgent(home / f"device-{number}", f"device-{number}")
    agent.join(token, task, scratch / f"data-{number}")
    agent.start()
    return agent


def token_of(client: Client) -> str:
    return client.create_token(TokenRequest(uses=2 * len(SIZES))).token


def _poll(ask: Callable[[], bool]) -> None:
    """Seldom, since asking costs the aggregator time."""
    wait_for(lambda: ask() or time.sleep(0.5), PATIENCE_SECONDS)


def await_devices(client: Client, count: int) -> None:
    def online() -> int:
        sites = {it.name: it.reachable and int(it.detail.split()[0]) for it in client.links()}
        return sum(sites.get(device.name, 1) for device in client.devices() if device.task_codes)

    _poll(lambda: online() == count)


def await_round(aggregator: LocalAggregator, job: str, number: int) -> None:
    wait_for(lambda: events(aggregator, "round_closed", job=job, round=number), PATIENCE_SECONDS)


def finish(client: Client, job: str, scratch: Path) -> tuple[JobView, Tensors]:
    _poll(lambda: client.job_status(job).state in ENDED)
    view = client.job(job)
    assert view.state == "finished", view.reason
    client.export(job, path := scratch / "model")
    return view, from_safetensors(path.read_bytes())
