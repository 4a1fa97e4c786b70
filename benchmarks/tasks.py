"""A task's accuracy on real processes through power cuts, beside central training.

    emberfl split images PICTURES out --devices 4
    python benchmarks/tasks.py out --rounds 10

Every folder in `out` becomes a device. Central training is a plain PyTorch loop over all of their
training samples, and is scored on all of their validation samples, as the federation is.
"""

import argparse
import itertools
import json
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import ConcatDataset, DataLoader

from emberfl_agent.trainer.loading import load_task
from emberfl_cli import render
from emberfl_cli.demo.power import PowerCuts
from emberfl_cli.local import LocalAgent, LocalAggregator
from emberfl_shared.errors import EmberError
from emberfl_shared.job_spec import JobSpec
from emberfl_shared.settings_file import read_toml, validate
from emberfl_shared.views import TokenRequest

INTERVAL = 10


def federated(spec: JobSpec, folders: list[Path], cuts: int) -> dict[str, float]:
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        aggregator = LocalAggregator(scratch / "aggregator")
        stack.callback(aggregator.cut)
        aggregator.start()
        client = stack.enter_context(aggregator.client())
        token = client.create_token(TokenRequest(uses=len(folders))).token
        agents = [LocalAgent(scratch / folder.name, folder.name) for folder in folders]
        for agent, folder in zip(agents, folders, strict=True):
            agent.join(token, spec.task, folder)
            stack.callback(agent.cut)
            agent.start()
        power = PowerCuts(agents, spec, cuts, INTERVAL)
        stack.callback(power.close)
        client.submit(spec, folders[0].parent)
        for view in client.follow(spec.name):
            if isinstance(view, Exception):
                raise view
            if view.current and view.current.problems:
                raise EmberError(f"devices cannot train: {view.current.problems}")
            for round_ in view.rounds:
                render.say(render.round_line(round_, spec.rounds))
        accuracy = client.job(spec.name).metrics["accuracy"]
        return {"accuracy": accuracy, "power_cuts": power.cuts, "resumes": power.resumes}


def central(spec: JobSpec, folders: list[Path]) -> dict[str, Any]:
    """After as many steps as one device takes, and as many as all of them take together."""
    torch.set_num_threads(1)
    torch.manual_seed(spec.seed)
    task = load_task(spec.task)(spec.params, spec.learning_rate)
    model = task.model()
    optimizer = task.optimizer(model)
    training: Any = [task.dataset(folder) for folder in folders]
    validation: Any = [task.validation_dataset(folder) for folder in folders]
    training, validation = ConcatDataset(training), ConcatDataset(validation)
    loader = DataLoader(training, spec.batch_size, shuffle=True, drop_last=True)
    batches: Iterator[Any] = itertools.chain.from_iterable(itertools.repeat(loader))
    accuracies, done = {}, 0
    for steps in (spec.rounds * spec.steps, spec.rounds * spec.steps * len(folders)):
        model.train()
        for batch in itertools.islice(batches, steps - done):
            optimizer.zero_grad()
            task.loss(model, batch).backward()  # type: ignore[no-untyped-call]
            optimizer.step()
        model.eval()
        with torch.no_grad():
            scored = DataLoader(validation, 100)
            right = sum(int((model(x).argmax(dim=1) == y).sum()) for x, y in scored)
        accuracies[steps], done = right / len(validation), steps
    return {"training": len(training), "validation": len(validation), "by_steps": accuracies}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="what `emberfl split` wrote")
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--power-cuts", type=int, default=4)
    options = parser.parse_args()
    folders = sorted(path.resolve() for path in options.folder.iterdir() if path.is_dir())
    changes = {"rounds": options.rounds, "devices_per_round": len(folders), "checkpoint": INTERVAL}
    changes |= {"reproducible": True, "evaluation_samples": 0, "deadline": 3600}
    spec = validate(JobSpec, read_toml(options.folder / "job.toml") | changes)
    results = {"federated": federated(spec, folders, options.power_cuts)}
    print(json.dumps(results | {"central": central(spec, folders)}, indent=2))


if __name__ == "__main__":
    main()
