"""The bytes of one transfer, and of a whole job, as shares of sending the raw model.

    python -m benchmarks.job_bytes --mnist DIR

Two real agents train the paper's CNN, with the default evaluation and checkpoints. "Up" and "Down"
are the median for one device in one round, over the model's size. "Whole job" is all that devices
sent and fetched, with the first model, checkpoints and the final evaluation, over one raw upload
and one raw download for each device in each round. Messages, headers and TLS are not counted.
"""

import statistics
import tempfile
from pathlib import Path

import click

from benchmarks.fleet import running_fleet
from benchmarks.rounds import DEVICES, FOLDER, print_row
from benchmarks.workload import Workload
from emberfl_agent.tasks.mnist import Mnist
from emberfl_cli.demo.data import deal
from emberfl_shared.updates.catalog import COMPRESSIONS

COLUMNS = ("Compression", "Up", "Down", "Whole job", "MB up", "MB down", "Raw MB")


@click.command(help=__doc__)
@click.option("--mnist", required=True, type=FOLDER, help="A folder of IDX files.")
@click.option("--rounds", type=click.IntRange(1), default=10, show_default=True)
@click.option("--steps", type=click.IntRange(1), default=50, show_default=True)
@click.option("--compression", "compressions", multiple=True, default=tuple(COMPRESSIONS))
def main(mnist: Path, rounds: int, steps: int, compressions: tuple[str, ...]) -> None:
    a_round = DEVICES * sum(tensor.nbytes for tensor in Mnist().model().parameters())
    raw = 2 * rounds * a_round
    print_row(COLUMNS)
    print_row(["---"] * len(COLUMNS))
    for compression in compressions:
        with tempfile.TemporaryDirectory() as folder:
            shards = [Path(folder, f"shard-{number}") for number in range(DEVICES)]
            deal(mnist, shards, seed=0)
            with running_fleet(Workload(Mnist, shards, Path(folder))) as fleet:
                job = fleet.job(rounds, steps, compression=compression)
        up, down = job.spent.bytes_up, job.spent.bytes_down
        shares = (
            statistics.median(round_.bytes_up for round_ in job.rounds) / a_round,
            statistics.median(round_.bytes_down for round_ in job.rounds) / a_round,
            (up + down) / raw,
        )
        megabytes = (f"{count / 1e6:.1f}" for count in (up, down, raw))
        print_row([compression, *(f"{share:.3f}" for share in shares), *megabytes])


if __name__ == "__main__":
    main()
