"""Secure aggregation on the paper's CNN: a key holder's cost, and the grid's bits and accuracy.

    python -m benchmarks.masking holder
    python -m benchmarks.masking grid --mnist DIR

Neither uses the network. `benchmarks.secure_rounds` times whole rounds.
"""

import math
import multiprocessing
import os
import re
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import click
import numpy as np

from emberfl_agent.key_holder.ledger import Ledger
from emberfl_aggregator.decisions.masking import ROOM_FOR_NEWCOMERS
from emberfl_aggregator.decisions.merging.averaging import average
from emberfl_shared.privacy import envelopes
from emberfl_shared.privacy.grid import grid_for
from emberfl_shared.privacy.masked_sum import mean_without_masks
from emberfl_shared.privacy.rounding import Rounding
from emberfl_shared.system.durable import sha256_of
from emberfl_shared.tensors import Tensors
from emberfl_shared.wire.layout import Layout, TensorSpec
from emberfl_shared.wire.masking import FrozenSet, Holder, Member, Terms
from emberfl_shared.wire.protocol import Assignment, Plan, Recipe

VALUES = 1_663_370  # in the paper's CNN
BATCH_SIZE, LEARNING_RATE = 20, 0.03
SKEW = 0.5  # of the Dirichlet draw that shares out each class


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@click.option("--devices", type=click.IntRange(3), default=1000, show_default=True)
def holder(devices: int) -> None:
    """A new process reads a set, checks it, syncs it to its ledger, and sums the masks."""
    with tempfile.TemporaryDirectory(dir=".") as folder:
        path = Path(folder, "key-holder.sqlite")
        message = _frozen_set(Ledger(path).create(), devices).model_dump_json()
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            seconds, busy, mebibytes = process.submit(_answer, path, message).result()
    print(f"{devices:,} devices, {VALUES:,} values of 32 bits; the set has {len(message):,} bytes")
    print(f"{seconds:.2f} s, {busy:.2f} s of CPU, {mebibytes:.0f} MiB at the most")


def _frozen_set(key: str, devices: int) -> FrozenSet:
    """A key holder never sees an upload, so none is made."""
    layout = {"weight": TensorSpec(dtype="float32", shape=(VALUES,), role="parameter")}
    grid = grid_for(layout, devices, None)
    terms = Terms(holders=[Holder(name="holder", key=key)], least=3, most=devices, grid=grid)
    settings: dict[str, Any] = {"params": {}, "seed": 0, "steps": 1, "compression": "lossless"}
    recipe = Recipe(task="mnist", batch_size=BATCH_SIZE, learning_rate=LEARNING_RATE, **settings)
    sections, members = Rounding(layout, grid, devices).sections, []
    for name in map(str, range(devices)):
        assignment = Assignment(
            id=name,
            kind="train",
            job="job",
            round=1,
            attempt=1,
            recipe=recipe,
            plan=Plan(interval=None, reason=""),
            seconds_left=0,
            terms=terms,
        )
        envelope = envelopes.seal(assignment, os.urandom(32), sections, b"", {})[1]
        members.append(Member(device=name, assignment=name, envelope=envelope))
    return FrozenSet(job="job", round=1, terms=terms, members=members)


def _answer(ledger: Path, message: str) -> tuple[float, float, float]:
    import emberfl_agent.commands.run  # noqa: F401 - all that a running agent has loaded

    began, busy = time.perf_counter(), time.process_time()
    sha256_of(Ledger(ledger).answer(FrozenSet.model_validate_json(message)))
    seconds, busy = time.perf_counter() - began, time.process_time() - busy
    (peak,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return seconds, busy, int(peak) / 1024


@main.command()
@click.option("--mnist", required=True, type=click.Path(exists=True, path_type=Path))
@click.option("--devices", type=click.IntRange(3), default=4, show_default=True)
@click.option("--rounds", type=click.IntRange(2), default=10, show_default=True)
@click.option("--steps", type=click.IntRange(1), default=50, show_default=True)
@click.option("--seed", "seeds", type=int, multiple=True, default=(0, 1, 2))
def grid(mnist: Path, devices: int, rounds: int, steps: int, seeds: tuple[int, ...]) -> None:
    """Trains twice on the same batches of unevenly shared data: in the clear, and on the grid.

    "Error" is the root mean square of what the grid does to a round's mean, over that of the
    mean's change, in the worst round.
    """
    most = devices + ROOM_FOR_NEWCOMERS  # as in a default job
    print("| Seed | Plain | Masked | Bits a value, round 1 | Later rounds | Error |")
    print("|---" * 6 + "|")
    for seed in seeds:
        sites = _Sites(mnist, devices, steps, seed)
        plain = masked = sites.first
        ranges, bits, errors = None, [], []
        for number in range(rounds):
            plain = _plain_mean(sites.updates(plain, number))
            updates, base = sites.updates(masked, number), masked
            rounding = Rounding(sites.layout, grid_for(sites.layout, most, ranges), most)
            bits.append(8 * sum(section.size for section in rounding.sections) / VALUES)
            masked, ranges = mean_without_masks(
                sites.layout, base, updates, most=most, weighting="samples", ranges=ranges
            )
            exact = _plain_mean(updates)
            errors.append(_distance(masked, exact) / _distance(exact, base))
        accuracies = " | ".join(f"{sites.accuracy(model):.2%}" for model in (plain, masked))
        later = f"{np.mean(bits[1:]):.1f} | {max(errors):.1%}"
        print(f"| {seed} | {accuracies} | {bits[0]:.1f} | {later} |", flush=True)


def _plain_mean(updates: list[tuple[int, Tensors]]) -> Tensors:
    return average((samples, tensors.items()) for samples, tensors in updates)


def _distance(one: Tensors, other: Tensors) -> float:
    return math.hypot(*(np.linalg.norm(one[name] - other[name]) for name in one))


class _Sites:
    """torch is imported here alone, as the key holder's process loads this module too."""

    def __init__(self, folder: Path, devices: int, steps: int, seed: int) -> None:
        import torch

        from emberfl_agent.tasks.mnist import Mnist
        from emberfl_agent.trainer import weights

        torch.set_num_threads(1)
        torch.manual_seed(seed)
        self._task, self._weights, self._steps, self._seed = Mnist(), weights, steps, seed
        self._model = self._task.model()
        self._optimizer = torch.optim.SGD(self._model.parameters(), lr=LEARNING_RATE)
        self._data, self._test = self._task.dataset(folder), self._task.validation_dataset(folder)
        self.layout: Layout = weights.layout_of(self._model)
        self.first = self._read()
        rng = np.random.default_rng(seed)
        labels = np.array([int(self._data[n][1]) for n in range(len(self._data))])
        ends = rng.dirichlet([SKEW] * devices, labels.max() + 1).cumsum(axis=1)
        owners = (rng.random((len(labels), 1)) > ends[labels]).sum(axis=1)
        self._shares = [np.flatnonzero(owners == site) for site in range(devices)]

    def updates(self, base: Tensors, number: int) -> list[tuple[int, Tensors]]:
        rng, updates = np.random.default_rng([self._seed, number]), []
        for share in self._shares:
            self._weights.load_weights(self._model, self.layout, base)
            for batch in rng.choice(share, (self._steps, BATCH_SIZE)).tolist():
                self._optimizer.zero_grad()
                samples = self._task.collate([self._data[n] for n in batch])
                self._task.loss(self._model, samples).backward()
                self._optimizer.step()
            updates.append((len(share), self._read()))
        return updates

    def accuracy(self, model: Tensors) -> float:
        self._weights.load_weights(self._model, self.layout, model)
        right, count = 0, len(self._test)
        for start in range(0, count, 100):
            samples = [self._test[n] for n in range(start, min(start + 100, count))]
            images, labels = self._task.collate(samples)
            right += int((self._model(images).argmax(1) == labels).sum())
        return right / count

    def _read(self) -> Tensors:
        views = self._weights.read_weights(self._model, self.layout)
        return {name: view.copy() for name, view in views.items()}


if __name__ == "__main__":
    main()
