"""Six devices behind slow uplinks: without a site, at two sites, and at one.

    python -m benchmarks.sites.uplink MNIST

All are real processes, and a relay on loopback stands for each uplink. Times and bytes are the
means of the rounds after the first, and bytes include TLS and check-ins. Beside the one site a
seventh device works at the centre, or the site would have each model already.
"""

import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import click
import numpy as np

from benchmarks.memory import peak_mib
from benchmarks.sites import farms, nets
from benchmarks.slow_link import SlowLink
from emberfl_cli.local import LocalAggregator, LogEntry
from emberfl_shared.job_spec import JobSpec
from emberfl_shared.tensors import Tensors
from emberfl_shared.wire.trust import JoinToken

PARAMS = {"net": "plain", "inputs": 784, "outputs": 10}
EVERYONE = [number for own in farms.FARMS.values() for number in own]
LAYOUTS = {"No site": {}, "Two sites": farms.FARMS, "One site": {"north": EVERYONE}}


class Run(NamedTuple):
    model: Tensors
    seconds: float
    down: float  # bytes, on one uplink
    up: float
    site_mib: float


@click.command(help=__doc__)
@click.argument("mnist", type=click.Path(exists=True, path_type=Path))
@click.option("--rounds", default=2, show_default=True, type=click.IntRange(2))
@click.option("--mbits", default=1.0, show_default=True, help="Of each uplink, each way.")
def main(mnist: Path, rounds: int, mbits: float) -> None:
    print("| | A round | Speed | Down an uplink | Up | Largest difference | A site's peak RSS |")
    with tempfile.TemporaryDirectory() as scratch:
        farms.deal(mnist, Path(scratch))
        flat = None
        for title, sites in LAYOUTS.items():
            with ExitStack() as stack:
                run = _run(stack, Path(scratch, title), sites, rounds, mbits * 1e6)
            flat = flat or run
            largest = max(np.abs(run.model[name] - t).max() for name, t in flat.model.items())
            apart = "" if len(sites) == 1 else f"{largest:.1e}"
            print(
                f"| {title} | {run.seconds:.1f} s | {flat.seconds / run.seconds:.1f}x "
                f"| {run.down / 1e3:,.0f} kB | {run.up / 1e3:,.0f} kB | {apart} "
                f"| {run.site_mib:.0f} MiB |",
                flush=True,
            )
    print(f"The model has {sum(t.nbytes for t in run.model.values()) / 1e3:,.0f} kB")


def _run(
    stack: ExitStack, home: Path, sites: Mapping[str, Sequence[int]], rounds: int, rate: float
) -> Run:
    def serve(name: str, *options: str) -> LocalAggregator:
        stack.callback((aggregator := LocalAggregator(home / name, *options)).cut)
        aggregator.start()
        return aggregator

    def add(numbers: Sequence[int], token: str, place: str) -> None:
        for number in numbers:
            task = f"{nets.__file__}:Nets"
            stack.callback(farms.device(home / f"at-{place}", number, token, task, home.parent).cut)

    def token_for(address: str) -> str:
        token = JoinToken.decode(farms.token_of(client))
        return token.model_copy(update={"addresses": [f"https://{address}"]}).encode()

    links = [SlowLink() for _ in range(len(sites) or 1)]
    centre = serve("centre", *(f"--advertise={link.address}" for link in links))
    client, below = stack.enter_context(centre.client()), []
    for link in links:
        link.target = centre.port
        stack.callback(link.close)
    if not sites:
        add(EVERYONE, farms.token_of(client), "centre")
    for link, (name, numbers) in zip(links, sites.items(), strict=False):
        below.append(serve(name, "--upstream", token_for(link.address), "--name", name))
        add(numbers, farms.token_of(stack.enter_context(below[-1].client())), name)
    if is_alone := len(sites) == 1:
        add(EVERYONE[:1], token_for(f"127.0.0.1:{centre.port}"), "centre")
    farms.await_devices(client, len(EVERYONE) + is_alone)

    marks = _mark_rounds(centre, links, rate)
    settings = {"rounds": rounds, "reproducible": True, "final_evaluation": False}
    seats = len(sites) + is_alone or len(EVERYONE)
    client.submit(
        JobSpec(name="job", task="arrays", devices_per_round=seats, params=PARAMS, **settings)
    )
    farms.await_round(centre, "job", rounds)
    _, model = farms.finish(client, "job", home)
    seconds, down, up = np.subtract(marks[rounds], marks[1]) / (rounds - 1)
    peaks = (peak_mib(Path(f"/proc/{site.pid}/status").read_text()) for site in below)
    return Run(model, seconds, down, up, max(peaks, default=0))


def _mark_rounds(
    centre: LocalAggregator, links: Sequence[SlowLink], rate: float
) -> dict[int, tuple[float, int, int]]:
    """The time and the bytes at each round's close. The links are slow from the first."""
    marks = {}

    def mark(entry: LogEntry) -> None:
        if entry.get("event") == "round_closed":
            marks[entry["round"]] = (time.monotonic(), links[0].down.carried, links[0].up.carried)
            for link in links * (entry["round"] == 1):
                link.throttle(rate)

    centre.on_entry = mark
    return marks


if __name__ == "__main__":
    main()
