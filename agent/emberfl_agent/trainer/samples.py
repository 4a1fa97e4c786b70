"""Which samples an assignment trains on, and in which order."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from emberfl_agent.task import Dataset, Task
from emberfl_agent.trainer.failures import NoSamplesError, WorkError, reading_data
from emberfl_agent.trainer.seeding import Key, generator
from emberfl_shared.protocol import Recipe

Positions = NDArray[np.int64]


@dataclass(frozen=True)
class Pins:
    """The samples that existed when an assignment began."""

    count: int
    ids: list[str] | None  # only of those that the round uses; None if pinned by position


def draw(count: int, at_most: int | None, key: Key) -> Positions:
    if at_most is None or at_most >= count:
        return np.arange(count, dtype=np.int64)
    return np.sort(generator(*key).choice(count, at_most, replace=False))


def read_samples(dataset: Dataset, positions: Iterable[int]) -> tuple[list[Any], list[int]]:
    """The samples, and the positions of those whose files have been deleted."""
    samples, deleted = [], []
    with reading_data():
        for position in positions:
            try:
                samples.append(dataset[position])
            except FileNotFoundError:
                deleted.append(position)
    return samples, deleted


class Batches:
    """The batch for any step. Each is full, and each epoch is shuffled anew."""

    def __init__(
        self, task: Task, dataset: Dataset, recipe: Recipe, key: Key, pins: Pins | None
    ) -> None:
        self.dataset, self._key, self._batch_size = dataset, key, recipe.batch_size
        self._order: dict[int, Positions] = {}  # of the current epoch
        needed = recipe.steps * recipe.batch_size
        by_id = _positions_by_id(task, dataset)
        count = len(dataset) if pins is None else pins.count
        drawn = draw(count, needed, (*key, "draw"))
        if pins is None:
            names = sorted(by_id or ())  # A folder may be listed in any order.
            pins = Pins(count, None if by_id is None else [names[rank] for rank in drawn.tolist()])
        if pins.ids is None:
            self._pool = drawn[drawn < len(dataset)]
        else:
            found = ((by_id or {}).get(name) for name in pins.ids)
            self._pool = np.array([at for at in found if at is not None], dtype=np.int64)
        self.pins = pins
        self._drawn = len(drawn)
        self._deleted: set[int] = set()
        self._require_samples(len(self._pool))

    @property
    def skipped(self) -> int:
        return self._drawn - len(self._pool) + len(self._deleted)

    def at(self, step: int) -> list[Any]:
        """The next samples in the epoch stand in for deleted ones.

        So a batch does not depend on which deletions earlier steps, before a cut, had noticed.
        """
        size = min(self._batch_size, len(self._pool))
        epoch, batch = divmod(step, len(self._pool) // size)
        if epoch not in self._order:
            self._order = {epoch: generator(*self._key, "epoch", epoch).permutation(self._pool)}
        order, start = self._order[epoch], batch * size
        positions = map(int, chain(order[start:], order[:start]))
        samples: list[Any] = []
        while wanted := list(islice(positions, size - len(samples))):
            found, deleted = read_samples(self.dataset, wanted)
            samples += found
            self._deleted.update(deleted)
        self._require_samples(len(samples))
        return samples

    def _require_samples(self, count: int) -> None:
        if not count:
            gone = f"the files of all {self._drawn} samples that this round uses are gone"
            raise NoSamplesError(gone if self._drawn else "the data set is empty")


def _positions_by_id(task: Task, dataset: Dataset) -> dict[str, int] | None:
    with reading_data():
        given = task.sample_ids(dataset)
        if given is None:
            return None
        ids = [str(name) for name in given]
    if len(ids) != len(dataset):
        raise WorkError("task_error", f"sample_ids gave {len(ids)} ids for {len(dataset)} samples")
    positions = {name: position for position, name in enumerate(ids)}
    if len(positions) != len(ids):
        repeated = Counter(ids).most_common(1)[0][0]
        raise WorkError("task_error", f"sample_ids gave {repeated!r} for more than one sample")
    return positions
