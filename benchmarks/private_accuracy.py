"""What differential privacy costs in accuracy, on real processes.

    emberfl split mnist MNIST out --devices 4
    python -m benchmarks.private_accuracy out examples/private_mnist/job.toml \\
        --task examples/private_mnist/task.py:PrivateMnist --epsilons 1,3,8

Every folder in `out` becomes a device, and an epsilon of 0 stands for a job without one. The exact
accuracy is that of the exported model on all the devices' validation samples.
"""

import argparse
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import ConcatDataset, DataLoader

from emberfl_agent.trainer.loop import Learner
from emberfl_cli.client import Client
from emberfl_cli.local import LocalAgent, LocalAggregator
from emberfl_shared.errors import EmberError
from emberfl_shared.job_spec import JobSpec
from emberfl_shared.settings_file import read_toml, validate
from emberfl_shared.tensors import from_safetensors
from emberfl_shared.views import TokenRequest


def start_fleet(stack: ExitStack, scratch: Path, task: str, folders: list[Path]) -> Client:
    aggregator = LocalAggregator(scratch / "aggregator")
    stack.callback(aggregator.cut)
    aggregator.start()
    client = stack.enter_context(aggregator.client())
    token = client.create_token(TokenRequest(uses=len(folders))).token
    for folder in folders:
        agent = LocalAgent(scratch / folder.name, folder.name)
        agent.join(token, task, folder)
        stack.callback(agent.cut)
        agent.start()
    return client


def exact_accuracy(task: str, spec: JobSpec, model: Path, folders: list[Path]) -> float:
    learner = Learner.of(task, spec.recipe())
    learner.load(from_safetensors(model.read_bytes()))
    parts: Any = [learner.task.validation_dataset(folder) for folder in folders]
    validation: Any = ConcatDataset(parts)
    learner.model.eval()
    with torch.no_grad():
        batches = DataLoader(validation, 100)
        return sum(int((learner.model(x).argmax(1) == y).sum()) for x, y in batches) / len(
            validation
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="what `emberfl split` wrote")
    parser.add_argument("job", type=Path)
    parser.add_argument("--task", help="as for `emberfl-agent join`, if it is not built in")
    parser.add_argument("--epsilons", default="0,1,3,8")
    options = parser.parse_args()
    folders = sorted(path.resolve() for path in options.folder.iterdir() if path.is_dir())
    settings = read_toml(options.job)
    task = options.task or settings["task"]
    print("| Epsilon | Spent | Exact accuracy | As reported |\n|---|---|---|---|")
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        client = start_fleet(stack, scratch, task, folders)
        for epsilon in map(float, options.epsilons.split(",")):
            privacy = {"epsilon": epsilon} if epsilon else {}
            spec = validate(
                JobSpec, settings | {"name": f"epsilon-{epsilon:g}", "privacy": privacy}
            )
            client.submit(spec)
            for view in client.follow(spec.name):
                if isinstance(view, Exception):
                    raise view
                if view.current and view.current.problems:
                    raise EmberError(f"devices cannot train: {view.current.problems}")
            view, model = client.job(spec.name), scratch / f"{spec.name}.safetensors"
            client.export(spec.name, model)
            exact = exact_accuracy(task, spec, model, folders)
            spent = f"{view.privacy.epsilon_spent:.3f}" if epsilon else ""
            print(
                f"| {epsilon:g} | {spent} | {exact:.2%} | {view.metrics['accuracy']:.2%} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
