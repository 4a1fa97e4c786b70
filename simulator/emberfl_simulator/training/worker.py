"""Runs the agent's own step loop for a virtual device.

A resume is exact, so a device's steps are run once, however often it was cut.
"""

from dataclasses import dataclass
from functools import lru_cache, partial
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
from emberfl_aggregator.decisions.merging import screening
from emberfl_aggregator.decisions.merging.summary import Summariser
from emberfl_shared import codec
from emberfl_shared.errors import EmberError
from emberfl_shared.job_spec import JobSpec
from emberfl_shared.layout import Layout, changing, with_roles
from emberfl_shared.protocol import Evaluation
from emberfl_shared.tensors import Array, Tensors, from_safetensors, to_safetensors
from emberfl_simulator.scenario import Bad, Training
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


def sample_counts(setup: Setup, devices: list[str]) -> list[int]:
    return [len(_dataset(setup, _learner(setup), n, name)) for n, name in enumerate(devices)]


def train(
    setup: Setup, index: int, device: str, number: int, base: Tensors, bad: Bad | None
) -> Trained | None:
    """None if training diverged."""
    learner = _learner(setup)
    dataset = _dataset(setup, learner, index, device)
    if bad:
        own = setup.training.split == "folders"
        classes = 1 + int((_labels_of(dataset) if own else _all_labels(_source(setup))).max())
        dataset = _Mislabelled(dataset, classes, bad.pairs or classes)
        vars(learner.task)["sample_ids"] = lambda _: None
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
    summariser = Summariser(learner.layout, base)
    if screening.fault_in_tensors(summariser.watch(tensors.items()), base):
        return None
    samples, loss = loop.batches.pins.count, loop.mean_loss or 0.0
    return Trained(to_safetensors(tensors), summariser.summary(), samples, loss)


@dataclass(frozen=True)
class _Mislabelled:
    dataset: Dataset
    classes: int
    pairs: int

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, position: int) -> tuple[Any, Any]:
        features, label = self.dataset[position]
        opposite = self.classes - 1 - label
        return features, opposite if min(label, opposite) < self.pairs else label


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
    source = _source(setup)
    labels = partial(_all_labels, source)
    size = len(_all_data(source))
    return splits.split(setup.training, size, labels, setup.fleet_size, setup.job.seed)


def _source(setup: Setup) -> Setup:
    """Only what decides the data, so that the runs of a sweep read its labels once."""
    job, training = setup.job, setup.training
    return Setup.model_construct(
        job=JobSpec.model_construct(name="data", task=job.task, params=job.params, seed=job.seed),
        training=Training(data=training.data, source=training.source),
        fleet_size=1,
    )


def _all_data(source: Setup) -> Dataset:
    task = _learner(source).task
    seed_for_data(source.job.seed, source.training.data.name)
    return task.dataset(source.training.data)


@lru_cache(maxsize=16)
def _all_labels(source: Setup) -> Array:
    return _labels_of(_all_data(source))


def _labels_of(dataset: Dataset) -> Array:
    try:
        return np.array([int(dataset[n][1]) for n in range(len(dataset))])
    except (TypeError, ValueError, LookupError, RuntimeError):
        raise EmberError(
            "splitting or swapping by label needs samples that are (input, class number)"
        ) from None
