"""Runs the agent's own step loop for a virtual device.

A resume is exact, so a device's steps are run once, however often it was cut.
"""

from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset

from emberfl_agent.task import Dataset
from emberfl_agent.trainer import weights
from emberfl_agent.trainer.evaluation import evaluate
from emberfl_agent.trainer.failures import WorkError
from emberfl_agent.trainer.loop import Learner, StepLoop
from emberfl_agent.trainer.seeding import seed_for_data
from emberfl_aggregator.decisions import first_model
from emberfl_shared import codec
from emberfl_shared.errors import EmberError
from emberfl_shared.layout import Layout, changing, with_roles
from emberfl_shared.protocol import Evaluation
from emberfl_shared.tensors import Array, Tensors, from_safetensors
from emberfl_simulator.training import splits
from emberfl_simulator.training.calls import Setup, Trained

torch.set_num_threads(1)  # The pool spreads the work, and results must not depend on its size.


@lru_cache(maxsize=4)
def first(setup: Setup) -> tuple[Layout, Tensors]:
    learner, job = _learner(setup), setup.job
    names = with_roles(learner.layout, "parameter", "buffer", "frozen")
    initial = (
        from_safetensors(Path(job.initial_weights).read_bytes()) if job.initial_weights else {}
    )
    initial = first_model.without(initial, job.reinitialize)
    seeded = weights.read_weights(learner.model, names)
    return learner.layout, first_model.combine(learner.layout, seeded, initial)


def train(setup: Setup, index: int, device: str, number: int, base: Tensors) -> Trained | None:
    """None if training diverged."""
    learner = _learner(setup)
    dataset = _dataset(setup, learner, index, device)
    whole = first(setup)[1] | base
    loop = StepLoop(learner, setup.job.recipe(), device, number, whole, dataset)
    try:
        while not loop.finished:
            loop.step()
        if setup.job.compression == "int8":
            tensors = codec.decode(loop.update(), base)
        else:
            tensors = weights.read_weights(learner.model, changing(learner.layout))
    except WorkError as error:
        if error.kind != "diverged":
            raise
        return None
    return Trained(tensors, loop.batches.pins.count, loop.mean_loss or 0.0)


def score(setup: Setup, folder: Path, model: Tensors, at_most: int | None) -> Evaluation | None:
    learner = _learner(setup)
    seed_for_data(setup.job.seed, folder.name)
    learner.task.dataset(folder)  # It may set the task up, as it does on a device.
    seed_for_data(setup.job.seed, folder.name)
    dataset = learner.task.validation_dataset(folder)
    if dataset is None:
        return None
    learner.load(first(setup)[1] | model)
    return evaluate(learner, dataset, setup.job.recipe(), at_most)


def _learner(setup: Setup) -> Learner:
    return Learner.of(setup.training.source or setup.job.task, setup.job.recipe())


def _dataset(setup: Setup, learner: Learner, index: int, device: str) -> Dataset:
    task, data = learner.task, setup.training.data
    if setup.training.split == "folders":
        seed_for_data(setup.job.seed, device)
        return task.dataset(data / device)
    positions = _shares(setup)[index].tolist()
    seed_for_data(setup.job.seed, data.name)
    whole: Any = task.dataset(data)
    # The task's names are for the whole set, and nothing grows here, so positions will do.
    vars(task)["sample_ids"] = lambda _: None
    return Subset(whole, positions)


@lru_cache(maxsize=16)
def _shares(setup: Setup) -> list[Array]:
    task = _learner(setup).task
    seed_for_data(setup.job.seed, setup.training.data.name)
    dataset = task.dataset(setup.training.data)

    def labels() -> Array:
        try:
            return np.array([int(dataset[n][1]) for n in range(len(dataset))])
        except (TypeError, ValueError, LookupError, RuntimeError):
            raise EmberError(
                f"the {setup.training.split} split needs samples that are (input, class number)"
            ) from None

    return splits.split(setup.training, len(dataset), labels, setup.fleet_size, setup.job.seed)
