"""A private step of the paper's CNN, beside a plain one and beside Opacus's two ways.

    python -m benchmarks.private_step --mnist DIR

The four take turns, so that a change in the machine's speed hits all. Figures are medians of CPU
time, on one thread. Ours include reading Poisson batches and making noise with ChaCha20. Opacus is
given batches of a fixed size as ready tensors, and makes noise with torch's own generator.
"""

import argparse
import os
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import opacus
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from emberfl_agent.tasks.mnist import Mnist
from emberfl_agent.trainer.loop import Learner, StepLoop
from emberfl_agent.trainer.private.private_loop import PrivateLoop
from emberfl_agent.trainer.weights import read_weights
from emberfl_shared.job_spec import JobSpec
from emberfl_shared.privacy_budget import Charge

BATCH_SIZE, NOISE = 64, 1.0
Step = Callable[[], object]


def ours(mnist: Path, steps: int, *, private: bool) -> Step:
    recipe = JobSpec(name="job", task="mnist", steps=steps, batch_size=BATCH_SIZE).recipe()
    learner = Learner(Mnist(learning_rate=recipe.learning_rate), recipe.seed)
    base = {name: a.copy() for name, a in read_weights(learner.model, learner.layout).items()}
    dataset = learner.task.dataset(mnist)
    given = (learner, recipe, "device", 1, base, dataset)
    if not private:
        return StepLoop(*given, secret=os.urandom(32)).step
    charge = Charge(rate=BATCH_SIZE / len(dataset), noise=NOISE, steps=steps)
    return PrivateLoop(*given, secret=os.urandom(32), charge=charge).step


def theirs(mnist: Path, mode: str) -> Step:
    task = Mnist()
    dataset = task.dataset(mnist)
    images, labels = task.collate([dataset[n] for n in range(BATCH_SIZE)])
    model = task.model().to(memory_format=torch.contiguous_format)  # type: ignore[call-overload]
    criterion = nn.CrossEntropyLoss()
    model, optimizer, *rest = opacus.PrivacyEngine().make_private(
        module=model,
        optimizer=task.optimizer(model),
        criterion=criterion,
        data_loader=DataLoader(TensorDataset(images, labels), BATCH_SIZE),
        noise_multiplier=NOISE,
        max_grad_norm=1.0,
        poisson_sampling=False,
        grad_sample_mode=mode,
    )
    criterion = rest[0] if mode == "ghost" else criterion

    def step() -> None:
        optimizer.zero_grad()
        criterion(model(images), labels).backward()
        optimizer.step()

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mnist", type=Path, required=True, help="a folder of IDX files")
    parser.add_argument("--turns", type=int, default=60)
    options = parser.parse_args()
    torch.set_num_threads(1)
    steps = {
        "plain": ours(options.mnist, options.turns + 2, private=False),
        "emberfl, private": ours(options.mnist, options.turns + 2, private=True),
        "Opacus, ghost clipping": theirs(options.mnist, "ghost"),
        "Opacus, default": theirs(options.mnist, "hooks"),
    }
    times: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(options.turns + 1):
        for name, step in steps.items():
            began = time.process_time()
            step()
            times[name].append(1000 * (time.process_time() - began))
    medians = {name: statistics.median(each[1:]) for name, each in times.items()}
    print(f"torch {torch.__version__}, Opacus {opacus.__version__}\n")
    print("| Step | ms | Times a plain step |\n|---|---|---|")
    for name, median in medians.items():
        print(f"| {name} | {median:.1f} | {median / medians['plain']:.2f} |")


if __name__ == "__main__":
    main()
