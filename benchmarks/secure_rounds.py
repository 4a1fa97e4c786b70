"""A secure round of 4 devices beside a plain one and Flower's SecAgg+, and what it costs the model.

    python -m benchmarks.secure_rounds times --mnist DIR --flower VENV
    python -m benchmarks.secure_rounds accuracy --mnist DIR
    python -m benchmarks.secure_rounds odd-sites --mnist DIR

In the first two the model is the paper's CNN, and the set-up is that of `benchmarks.rounds`, with
one key holder.
"""

import signal
import statistics
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product
from pathlib import Path

import click
import torch

from benchmarks.defences import accuracies, play
from benchmarks.fleet import TRAINING_ONLY, running_fleet
from benchmarks.flower.launch import flower_rounds, flower_version
from benchmarks.rounds import FOLDER, print_row, spread
from benchmarks.sites import data, fleets
from benchmarks.workload import Workload
from emberfl_agent.tasks.mnist import Mnist
from emberfl_cli.demo.data import deal

DEVICES = 4
KINDS = {"plain": {}, "secure": {"privacy": {"secure_aggregation": True}}}
mnist_option = click.option("--mnist", required=True, type=FOLDER, help="A folder of IDX files.")
scratch_option = click.option("--scratch", type=FOLDER, default=".", help="On a real disk.")
steps_option = click.option("--steps", type=click.IntRange(1), default=50, show_default=True)


@click.group(help=__doc__)
def main() -> None:
    for stop in (signal.SIGTERM, signal.SIGHUP):  # Unwind, so that no process is left behind.
        signal.signal(stop, lambda number, _: sys.exit(128 + number))
    torch.set_num_threads(1)


@main.command()
@mnist_option
@scratch_option
@steps_option
@click.option("--flower", type=FOLDER, help="Flower's virtual environment.")
@click.option("--rounds", type=click.IntRange(1), default=8, show_default=True, help="Timed ones.")
def times(mnist: Path, scratch: Path, steps: int, flower: Path | None, rounds: int) -> None:
    """Medians with their ranges, without round 1. Bits up include the sealed checkpoints."""
    with dealt(mnist, scratch) as workload:
        values = sum(tensor.numel() for tensor in workload.task().model().parameters())
        with running_fleet(workload, key_holder=True) as fleet:
            timed = {
                kind: fleet.job(rounds + 1, steps, kind, **TRAINING_ONLY, **settings).rounds[1:]
                for kind, settings in KINDS.items()
            }
        seconds = {kind: [round_.seconds for round_ in each] for kind, each in timed.items()}
        if flower:
            theirs = flower_rounds(flower, workload, rounds + 1, steps, secure=True)
            seconds[f"SecAgg+, {flower_version(flower)}"] = theirs[1:]
    print_row(["Round", "Seconds", "Times the plain one", "Bits up for each value"])
    print_row(["---"] * 4)
    for kind, each in seconds.items():
        ratio = statistics.median(each) / statistics.median(seconds["plain"])
        sent = [8 * round_.bytes_up / DEVICES / values for round_ in timed.get(kind, ())]
        print_row(
            [kind, spread(each), f"{ratio:.2f}", f"{statistics.median(sent):.1f}" if sent else ""]
        )


@main.command()
@mnist_option
@scratch_option
@steps_option
@click.option("--rounds", type=click.IntRange(1), default=10, show_default=True)
@click.option("--seed", "seeds", multiple=True, default=(0,), show_default=True)
def accuracy(mnist: Path, scratch: Path, steps: int, rounds: int, seeds: tuple[int, ...]) -> None:
    """Reproducible jobs, so that both draw the same batches and only the rounding differs."""
    with dealt(mnist, scratch) as workload, running_fleet(workload, key_holder=True) as fleet:
        for seed in seeds:
            for kind, settings in KINDS.items():
                same = {"reproducible": True, "seed": seed, "evaluation_samples": 0}
                job = fleet.job(rounds, steps, f"{kind}-{seed}", **same, **settings)
                score = 100 * job.metrics["accuracy"]
                print(f"seed {seed}, {kind}: {score:.2f}% of {job.scored_samples:,}", flush=True)


@main.command()
@mnist_option
@click.option("--sites", type=click.IntRange(3), default=6, show_default=True)
@click.option("--rounds", type=click.IntRange(1), default=10, show_default=True)
@click.option("--seed", default=1, show_default=True)
def odd_sites(mnist: Path, sites: int, rounds: int, seed: int) -> None:
    """The honest sites of `benchmarks.defences`, in the simulator, which rounds as devices do."""
    samples, job = data.mnist(mnist), {"rounds": rounds, "seed": seed}
    print("odd site, start: its accuracy plain and secure; the widest gap at any site")
    for kind, tuned in product(fleets.HONEST, (False, True)):
        jobs = (job | settings for settings in KINDS.values())
        plain, secure = map(accuracies, play(fleets.deal(samples, sites, kind, seed), tuned, *jobs))
        print(
            f"{kind}, {'fine-tuning' if tuned else 'from scratch'}: "
            f"{plain[0]:.1f} and {secure[0]:.1f}; {max(abs(plain - secure)):.1f}",
            flush=True,
        )


@contextmanager
def dealt(mnist: Path, scratch: Path) -> Iterator[Workload]:
    with tempfile.TemporaryDirectory(prefix="secure-", dir=scratch) as folder:
        shards = [Path(folder, f"shard-{number}") for number in range(DEVICES)]
        deal(mnist, shards, seed=0)
        yield Workload(Mnist, shards, Path(folder))


if __name__ == "__main__":
    main()
