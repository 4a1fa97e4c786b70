"""What `compression = "sparse"` costs in accuracy, and saves in bytes and time.

python -m benchmarks.sparse accuracy mnist DIR
python -m benchmarks.sparse link --mnist DIR --flower VENV
"""

import statistics
import tempfile
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any

import click
import numpy as np
import torch

from benchmarks.defences import SEEDS, data_folder, data_set, write_sites
from benchmarks.fleet import TRAINING_ONLY, running_fleet
from benchmarks.flower.launch import flower_rounds
from benchmarks.rounds import FOLDER, compared, print_row
from benchmarks.sites import data, fleets, nets
from benchmarks.slow_link import SlowLink
from benchmarks.workload import Workload
from emberfl_agent.tasks.mnist import Mnist
from emberfl_cli.demo.data import deal
from emberfl_shared.tensors import layout_bytes
from emberfl_shared.wire.layout import sent
from emberfl_simulator.run import with_training
from emberfl_simulator.study import runs_of
from emberfl_simulator.training.federation import Federation

SITES, COHORT, ALPHA = 8, 4, 0.3
# The network, the task, and the job's other settings.
CASES: dict[str, tuple[str, str, dict[str, Any]]] = {
    "sgd": ("plain", "Nets", {}),
    "adam": ("plain", "AdamNets", {"learning_rate": 0.001}),
    "batchnorm": ("batchnorm", "Nets", {}),
    "lora": ("lora", "AdamNets", {"learning_rate": 0.003}),
    "fedavgm": ("plain", "Nets", {"server_optimizer": "fedavgm", "server_momentum": 0.5}),
    "fedadam": ("plain", "Nets", {"server_optimizer": "fedadam"}),
    "median": ("plain", "Nets", {"averaging": "median"}),
    "multi_krum": ("plain", "Nets", {"averaging": "multi_krum", "devices_per_round": 6}),
}


@click.group(help=__doc__)
def main() -> None:
    torch.set_num_threads(1)


@main.command()
@data_set
@data_folder
@click.option("--case", "cases", multiple=True, type=click.Choice(list(CASES)), default=["sgd"])
@click.option("--rounds", default=30, show_default=True)
def accuracy(name: str, folder: Path, cases: tuple[str, ...], rounds: int) -> None:
    """Real training in the simulator: 8 sites with skewed classes, 4 a round, 50 steps each.

    r is the codec's bytes over the model's. Both jobs of a seed draw the same sites and batches.
    """
    inputs, labels = samples = data.READERS[name](folder)
    print_row(["Case", "Lossless %", "Sparse %", "Mean difference", "r up", "r down"])
    for case in cases:
        net, task, settings = CASES[case]
        job = {"task": "arrays", "rounds": rounds, "devices_per_round": COHORT} | settings
        job["params"] = {"inputs": inputs[0].size, "outputs": int(labels.max()) + 1, "net": net}
        runs = []
        for seed in SEEDS:
            with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(1) as pool:
                write_sites(fleets.skewed(samples, SITES, ALPHA, seed), Path(scratch, "sites"))
                for compression in ("lossless", "sparse"):
                    own = job | {"seed": seed, "compression": compression, "reproducible": True}
                    runs.append(_play(own, f"{nets.__file__}:{task}", Path(scratch), pool))
        exact, sparse = np.array(runs[::2]), np.array(runs[1::2])
        scores = (", ".join(f"{score:.1f}" for score in each[:, 0]) for each in (exact, sparse))
        change, up, down = (sparse - exact).mean(axis=0)
        print_row([case, *scores, f"{change:+.2f}", f"{up:.4f}", f"{down:.4f}"])


def _play(job: dict[str, Any], source: str, folder: Path, pool: Executor) -> list[float]:
    """The last model's accuracy, and r up and down."""
    training = {"data": "sites", "split": "folders", "evaluation_samples": 0, "source": source}
    settings = {"job": job, "devices": [{"count": SITES, "step_time": 1}], "training": training}
    scenario, saved = runs_of(settings, folder)[0].scenario, folder / job["compression"]
    score = with_training(scenario, pool, saved).metrics["accuracy"]
    assert scenario.training
    ended = Federation(scenario, scenario.training, pool, saved)
    sizes = [ended.sparse_bytes(number + 1) or (0, 0) for number in range(job["rounds"])]
    return [100 * score, *np.mean(sizes, axis=0) / layout_bytes(sent(ended.layout))]


@main.command()
@click.option("--mnist", required=True, type=FOLDER, help="A folder of IDX files.")
@click.option("--flower", type=FOLDER, help="Flower's virtual environment.")
@click.option("--mbit", default=1.0, show_default=True, help="A second, each way.")
@click.option("--steps", default=50, show_default=True)
@click.option("--rounds", default=8, show_default=True, help="Timed ones. Flower has one.")
def link(mnist: Path, flower: Path | None, mbit: float, steps: int, rounds: int) -> None:
    """A round of the paper's CNN, with one real device behind a throttled relay.

    Round 1 is left out, as a device may need the whole model for it. Flower takes four minutes.
    """
    with tempfile.TemporaryDirectory(prefix="sparse-", dir=".") as folder:
        scratch = Path(folder).resolve()
        workload = Workload(Mnist, [scratch / "shard"], scratch)
        deal(mnist, workload.shards, seed=0)  # Flower's app reads only unpacked files.
        with closing(SlowLink()) as slow, running_fleet(workload, link=slow) as fleet:

            def throttle_in_round_1(entry: dict[str, Any]) -> None:
                if entry.get("event") == "started" and entry["round"]:
                    slow.throttle(mbit * 1e6)

            fleet.agents[0].on_entry = throttle_in_round_1
            job = fleet.job(rounds + 1, steps, compression="sparse", **TRAINING_ONLY)
        with closing(SlowLink(mbit * 1e6)) as slow:
            theirs = flower and flower_rounds(flower, workload, 2, steps, link=slow)[1:]
    timed = job.rounds[1:]
    cells = compared([round_.seconds for round_ in timed], theirs) | {
        "kB up": f"{statistics.median(round_.bytes_up for round_ in timed) / 1e3:.0f}",
        "kB down": f"{statistics.median(round_.bytes_down for round_ in timed) / 1e3:.0f}",
    }
    print_row(list(cells))
    print_row(list(cells.values()))


if __name__ == "__main__":
    main()
