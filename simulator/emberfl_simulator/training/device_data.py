"""Each virtual device's task and data. Only a training process imports this."""

from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.data import Subset

from emberfl_agent.task import Context, Dataset, PooledStatistics, Task
from emberfl_agent.trainer import hooks
from emberfl_agent.trainer.loop import Learner
from emberfl_agent.trainer.seeding import seed_for_data
from emberfl_agent.trainer.unsupported import checked_dataset
from emberfl_shared.errors import EmberError
from emberfl_shared.job_spec import JobSpec
from emberfl_shared.tensors import Array
from emberfl_simulator.scenario import Training
from emberfl_simulator.training import splits
from emberfl_simulator.training.calls import Setup, Work


def folders(training: Training) -> list[Path]:
    if training.split != "folders":
        return [training.data]
    return sorted(path for path in training.data.glob("[!.]*") if path.is_dir())


def context_of(setup: Setup, device: str, number: int) -> Context:
    rounds = setup.job.rounds
    return Context(min(max(number, 1), rounds), rounds, device, PooledStatistics(setup.statistics))


def new_learner(setup: Setup, device: str | None = None, number: int = 1) -> Learner:
    def any_data(task: Task) -> Dataset:
        """A lazy model takes its shapes from it."""
        return task.dataset(folders(setup.training)[0])

    context = context_of(setup, device or folders(setup.training)[0].name, number)
    return Learner.of(setup.source, setup.job.recipe(), data=any_data, context=context)


def training_data(setup: Setup, task: Task, index: int, device: str) -> Dataset:
    data = setup.training.data
    if setup.training.split == "folders":
        seed_for_data(setup.job.seed, device)
        return checked_dataset(task.dataset(data / device))
    shares = _shares(setup)
    seed_for_data(setup.job.seed, data.name)
    whole = checked_dataset(task.dataset(data))
    if len(whole) != sum(map(len, shares)):
        raise EmberError(
            "the task's dataset() differs between devices or rounds, so it cannot be dealt out; "
            'give each device a folder, with split = "folders"'
        )
    return _part(task, whole, shares[index])


def data_for(setup: Setup, task: Task, work: Work) -> Dataset:
    dataset = training_data(setup, task, work.index, work.device)
    if not work.bad:
        return dataset
    own = setup.training.split == "folders"
    classes = 1 + int((_labels_of(dataset) if own else _all_labels(_source(setup))).max())
    dataset = _part(task, dataset, np.arange(len(dataset))) if own else dataset
    return _Mislabelled(dataset, classes, work.bad.pairs or classes)


def own_test_data(setup: Setup, whole: Any, index: int) -> Dataset:
    """For local tensors, which are fitted to one device's mix of classes."""
    return Subset(whole, _test_shares(setup)[index].tolist())


def _part(task: Task, whole: Any, positions: Array) -> Dataset:
    """The task's hooks know only the whole set, so they are answered for it."""
    vars(task)["sample_ids"] = lambda _: None  # Nothing grows here, so positions will do.
    if hooks.uses(type(task), "sample_weights"):
        weights = task.sample_weights(whole)
        own = None if weights is None else np.asarray(weights)[positions]
        vars(task)["sample_weights"] = lambda _: own
    return Subset(whole, positions.tolist())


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


@lru_cache(maxsize=16)
def _shares(setup: Setup) -> list[Array]:
    source = _source(setup)
    size = len(_all_data(source)[1])
    return splits.split(
        setup.training, size, partial(_all_labels, source), setup.fleet_size, setup.job.seed
    )


@lru_cache(maxsize=16)
def _test_shares(setup: Setup) -> list[Array]:
    source = _source(setup)
    task, data = _all_data(source)
    seed_for_data(setup.job.seed, setup.training.data.name)
    test = task.validation_dataset(setup.training.data) or ()
    labels, test_labels = np.zeros(len(data)), np.zeros(len(test))
    if setup.training.split in ("shards", "dirichlet"):
        labels, test_labels = _all_labels(source), _labels_of(test)
    return splits.alike(_shares(setup), labels, test_labels, setup.job.seed)


def _source(setup: Setup) -> Setup:
    """Only what decides the data, so that the runs of a sweep read its labels once."""
    job, training = setup.job, setup.training
    return Setup.model_construct(
        job=JobSpec.model_construct(name="data", task=job.task, params=job.params, seed=job.seed),
        training=Training(data=training.data, source=training.source),
        fleet_size=1,
        statistics=setup.statistics,
    )


def _all_data(source: Setup) -> tuple[Task, Dataset]:
    task = new_learner(source).task
    seed_for_data(source.job.seed, source.training.data.name)
    return task, checked_dataset(task.dataset(source.training.data))


@lru_cache(maxsize=16)
def _all_labels(source: Setup) -> Array:
    return _labels_of(_all_data(source)[1])


def _labels_of(dataset: Dataset) -> Array:
    try:
        return np.array([int(dataset[n][1]) for n in range(len(dataset))])
    except (TypeError, ValueError, LookupError, RuntimeError):
        raise EmberError(
            "splitting or swapping by label needs samples that are (input, class number)"
        ) from None
