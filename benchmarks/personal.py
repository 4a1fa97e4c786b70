"""Personal heads against one shared model, on sites whose labels are skewed.

    python -m benchmarks.personal mnist DIR

Training is real, in the simulator, and every job setting but `rounds` has its default.
"""

from pathlib import Path

import click
import numpy as np
import torch

from benchmarks.defences import SEEDS, accuracies, data_folder, data_set, play
from benchmarks.sites import data, fleets

HEAD = "2.*"


@click.command(help=__doc__)
@data_set
@data_folder
@click.option("--sites", default=8, show_default=True)
@click.option("--rounds", default=10, show_default=True)
@click.option(
    "--alpha", multiple=True, default=(0.3,), show_default=True, help="Lower is more skewed."
)
def main(name: str, folder: Path, sites: int, rounds: int, alpha: tuple[float, ...]) -> None:
    torch.set_num_threads(1)
    inputs, labels = samples = data.READERS[name](folder)
    print("alpha, seed: accuracy on own data, shared and personal; sites that gain")
    for concentration in alpha:
        for seed in SEEDS:
            job = {"rounds": rounds, "seed": seed}
            params = {"inputs": inputs[0].size, "outputs": int(labels.max()) + 1}
            jobs = (job | {"params": params | {"local": local}} for local in ([], [HEAD]))
            dealt = fleets.skewed(samples, sites, concentration, seed)
            shared, personal = map(accuracies, play(dealt, False, *jobs))
            print(
                f"{concentration}, {seed}: {shared.mean():.1f} and {personal.mean():.1f}; "
                f"{np.sum(personal > shared)} of {sites}, and {np.sum(personal < shared)} lose",
                flush=True,
            )


if __name__ == "__main__":
    main()
