"""What the default defences do to honest odd sites, and to sites with shifted labels.

    python -m benchmarks.defences honest mnist DIR
    python -m benchmarks.defences shifted cifar DIR

Training is real, in the simulator, and every job setting but `rounds` has its default.
"""

import statistics
import tempfile
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path
from typing import Any

import click
import numpy as np
import torch

from benchmarks.sites import data, fleets, task
from emberfl_shared.system.commands import FOLDER
from emberfl_shared.tensors import to_safetensors
from emberfl_simulator.results import RunResult
from emberfl_simulator.run import with_training
from emberfl_simulator.study import PLAIN_FEDAVG, runs_of

SEEDS = (1, 2, 3)
PRETRAINING_STEPS = 1000
data_set = click.argument("name", type=click.Choice(list(data.READERS)))
data_folder = click.argument("folder", type=FOLDER)


@click.group(help=__doc__)
def main() -> None:
    torch.set_num_threads(1)


@main.command()
@data_set
@data_folder
@click.option("--sites", multiple=True, default=(3, 6, 20), show_default=True)
@click.option("--rounds", default=10, show_default=True)
@click.option("--cohort", default=10, show_default=True)
def honest(name: str, folder: Path, sites: tuple[int, ...], rounds: int, cohort: int) -> None:
    """Each site's accuracy on its own validation data, as a mean over seeds."""
    samples = data.READERS[name](folder)
    print("sites, odd site, start: its accuracy under defaults and FedAvg; worst shortfall")
    for count, kind, tuned in product(sites, fleets.HONEST, (False, True)):
        scores, quarantined = np.zeros((2, count)), 0
        for seed in SEEDS:
            job = {"rounds": rounds, "devices_per_round": cohort, "seed": seed}
            dealt = fleets.deal(samples, count, kind, seed)
            results = play(dealt, tuned, job, job | PLAIN_FEDAVG)
            scores += [accuracies(result) / len(SEEDS) for result in results]
            quarantined += sum(len(round_.quarantined) for round_ in results[0].rounds)
        print(
            f"{count}, {kind}, {'fine-tuning' if tuned else 'from scratch'}: "
            f"{scores[0, 0]:.1f} and {scores[1, 0]:.1f}; "
            f"{max(scores[1] - scores[0]):.1f}; {quarantined} quarantined",
            flush=True,
        )


@main.command()
@data_set
@data_folder
@click.option("--sites", multiple=True, default=(6, 20), show_default=True)
@click.option("--rounds", default=30, show_default=True)
def shifted(name: str, folder: Path, sites: tuple[int, ...], rounds: int) -> None:
    """Every sixth site has all its training labels shifted by three. From scratch."""
    samples = data.READERS[name](folder)
    for count in sites:
        wrong = [site_name(n) for n in fleets.wrong_sites(count, "shifted")]
        turns, honest_out, scores = [], 0, []
        for seed in SEEDS:
            (bad,), (clean,) = (
                play(
                    fleets.deal(samples, count, kind, seed), False, {"rounds": rounds, "seed": seed}
                )
                for kind in ("shifted", "clean")
            )
            turns += [turns_until_quarantine(bad, site) for site in wrong]
            out = {site for round_ in (*bad.rounds, *clean.rounds) for site in round_.quarantined}
            honest_out += len(out.difference(wrong))
            scores.append((100 * bad.metrics["accuracy"], 100 * clean.metrics["accuracy"]))
        with_them, without = map(statistics.fmean, zip(*scores, strict=True))
        print(
            f"{count} sites: quarantined after their rounds {turns}; {honest_out} honest ones; "
            f"accuracy {with_them:.2f}, clean {without:.2f}",
            flush=True,
        )


def play(sites: list[fleets.Site], tuned: bool, *jobs: dict[str, Any]) -> list[RunResult]:
    outputs = 1 + max(int(labels.max()) for site in sites for _, labels in site)
    common: dict[str, Any] = {"task": "arrays"}
    common["params"] = {"inputs": sites[0][0][0][0].size, "outputs": outputs}
    results = []
    with tempfile.TemporaryDirectory() as temporary, ThreadPoolExecutor(1) as pool:
        folder = Path(temporary)
        write_sites(sites, folder / "sites")
        if tuned:
            (folder / "first").write_bytes(pretrained(sites[1:], common["params"]))
            common["initial_weights"] = "first"
        training = {"data": "sites", "split": "folders", "evaluation_samples": 0}
        for number, job in enumerate(jobs):
            scenario = {
                "job": common | job,
                "devices": [{"count": len(sites), "step_time": 1}],
                "training": training | {"source": f"{task.__file__}:Arrays"},
            }
            (run,) = runs_of(scenario, folder)
            results.append(with_training(run.scenario, pool, folder / f"model-{number}"))
    return results


def write_sites(sites: list[fleets.Site], folder: Path) -> None:
    for number, site in enumerate(sites):
        (own := folder / site_name(number)).mkdir(parents=True)
        for split, (inputs, labels) in zip(("training", "validation"), site, strict=True):
            np.savez(own / split, inputs=inputs, labels=labels)


def pretrained(sites: list[fleets.Site], params: dict[str, int]) -> bytes:
    """On the ordinary sites' pooled data, until they have little left to learn."""
    inputs, labels = (
        torch.from_numpy(np.concatenate([site[0][part] for site in sites])) for part in (0, 1)
    )
    torch.manual_seed(0)
    model = task.Arrays(params).model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for batch in torch.randint(len(labels), (PRETRAINING_STEPS, 64)):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(inputs[batch].flatten(1)), labels[batch]).backward()
        optimizer.step()
    return to_safetensors({name: tensor.numpy() for name, tensor in model.state_dict().items()})


def site_name(number: int) -> str:
    return f"site-{number:02}"


def accuracies(result: RunResult) -> np.ndarray:
    assert result.evaluation
    return np.array(
        [100 * s.metrics["accuracy"] for _, s in sorted(result.evaluation.devices.items())]
    )


def turns_until_quarantine(result: RunResult, site: str) -> int | None:
    turns = 0
    for round_ in result.rounds:
        turns += site in (*round_.delivered, *round_.late)
        if site in round_.quarantined:
            return turns
    return None


if __name__ == "__main__":
    main()
