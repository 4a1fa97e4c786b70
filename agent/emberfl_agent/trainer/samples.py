"""Which samples an assignment trains on, and in which order."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain, islice
from typing import Any, Protocol, runtime_checkable

import numpy as np
import torch
from numpy.typing import NDArray

from emberfl_agent.task import Dataset, Task
from emberfl_agent.trainer import hooks
from emberfl_agent.trainer.failures import NoSamplesError, WorkError, reading_data
from emberfl_agent.trainer.reading_ahead import ReadAhead
from emberfl_agent.trainer.seeding import Key, generator
from emberfl_shared.wire.protocol import Recipe

Positions = NDArray[np.int64]
SampleId = str | int  # its position, if the task has no sample_ids


@dataclass(frozen=True)
class Pins:
    """The samples that existed when an assignment began."""

    count: int
    ids: list[str] | None  # only of those that the round uses; None if pinned by position
    # The draw by `sample_weights`, which may give other weights once the data has grown.
    repeats: list[int] | None = None  # of each of `ids`, or else of `positions`
    positions: list[int] | None = None

    def digest(self) -> str:
        """Draws follow from it, so it stays as it is when a field is added and not used."""
        used = (f"{key}={value!r}" for key, value in vars(self).items() if value or key == "ids")
        return hashlib.sha256(f"Pins({', '.join(used)})".encode()).hexdigest()


@runtime_checkable
class IndexedIds(Protocol):
    """What `sample_ids` may return when there are too many to list: distinct, in a fixed order."""

    def __len__(self) -> int: ...

    def __getitem__(self, rank: int, /) -> str: ...

    def positions(self, names: list[str], /) -> list[int]:
        """Of those that still exist, in the order given."""


class _ListedIds:
    def __init__(self, listed: list[str]) -> None:
        self.listed = listed
        self._positions = {name: position for position, name in enumerate(listed)}
        if len(self._positions) != len(listed):
            repeated = Counter(listed).most_common(1)[0][0]
            raise WorkError("task_error", f"sample_ids gave {repeated!r} for more than one sample")

    @property
    def by_rank(self) -> list[int]:
        return self.positions(self._sorted)

    @cached_property
    def _sorted(self) -> list[str]:
        return sorted(self.listed)  # A folder may be listed in any order.

    def __len__(self) -> int:
        return len(self.listed)

    def __getitem__(self, rank: int) -> str:
        return self._sorted[rank]

    def positions(self, names: list[str]) -> list[int]:
        return [self._positions[name] for name in names if name in self._positions]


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


def reader_for(task: Task, dataset: Dataset) -> ReadAhead:
    return ReadAhead(partial(read_samples, dataset), allowed=hooks.has_fixed_inputs(task))


def first_samples(dataset: Dataset, count: int) -> list[Any]:
    """The first that can be read."""
    each = (read_samples(dataset, [position])[0] for position in range(len(dataset)))
    if samples := list(islice(chain.from_iterable(each), count)):
        return samples
    raise NoSamplesError("there are no samples, from which the lazy tensors would take their shape")


class Batches:
    """The samples of any step. Each is full, and each epoch is shuffled anew.

    An epoch drops the samples that fill no step, unless the job counts in epochs: then its last
    step is filled up with its first samples.
    """

    def __init__(
        self,
        task: Task,
        dataset: Dataset,
        recipe: Recipe,
        key: Key,
        pins: Pins | None,
        min_samples: int = 0,
    ) -> None:
        self.used: set[SampleId] = set()  # noted only until there are `min_samples`
        self._min_samples = min_samples
        self.dataset, self._key = dataset, key
        self.ahead = reader_for(task, dataset)
        self._batch_size = recipe.batch_size * recipe.accumulate
        self._whole_epochs = recipe.epochs is not None
        self._order: dict[int, Positions] = {}  # of the current epoch
        ids = ids_of(task, dataset)
        count = len(dataset) if pins is None else pins.count
        self.steps = recipe.steps_for(count)
        needed = self.steps * self._batch_size
        if pins is None and count:
            pins = _weighted_pins(task, dataset, ids, needed, (*key, "weighted"))
        if pins is not None and pins.repeats is not None:
            drawn = np.array(pins.positions or range(len(pins.repeats)), dtype=np.int64)
        else:
            drawn = draw(count, needed, (*key, "draw"))
        if pins is None:
            pins = Pins(count, None if ids is None else [ids[rank] for rank in drawn.tolist()])
        self._pool = _pool_of(pins, drawn, ids, len(dataset))
        self._ids = None if pins.ids is None else ids
        self.pins = pins
        self._drawn = len(drawn)
        self._present = len(self._pool if pins.repeats is None else np.unique(self._pool))
        self._deleted: set[int] = set()
        self._require_samples(len(self._pool))

    @property
    def skipped(self) -> int:
        return self._drawn - self._present + len(self._deleted)

    @property
    def skipped_share(self) -> float:
        return self.skipped / self._drawn

    def at(self, step: int) -> list[Any]:
        """The next samples in the epoch stand in for deleted ones.

        So a batch does not depend on which deletions earlier steps, before a cut, had noticed.
        """
        size, positions = self._size, self._positions(step)
        samples: list[Any] = []
        while wanted := list(islice(positions, size - len(samples))):
            found, deleted = self.ahead.read(wanted)
            samples += found
            self._deleted.update(deleted)
            if len(self.used) < self._min_samples:
                self.used.update(self._id_at(at) for at in wanted if at not in deleted)
        self._require_samples(len(samples))
        return samples

    def first_choice(self, step: int) -> list[int]:
        """The positions of the step's samples, unless a file is deleted."""
        return list(islice(self._positions(step), self._size))

    def planned(self, steps: int) -> set[SampleId]:
        """What `used` will be after so many steps, unless a file is deleted."""
        positions: set[int] = set()
        for step in range(steps):
            if len(positions) >= min(self._min_samples, self._present):
                break
            positions.update(self.first_choice(step))
        return set(map(self._id_at, positions))

    def require_enough(self, used: set[SampleId]) -> None:
        if len(used) < self._min_samples:
            raise WorkError(
                "too_few_samples",
                f"the update would rest on {len(used)} distinct samples of this device's "
                f"{self.pins.count}, and it sends none that rests on under {self._min_samples}. "
                "Raise steps or batch_size, add samples, or lower min_samples in settings.toml",
            )

    def _id_at(self, position: int) -> SampleId:
        if isinstance(self._ids, _ListedIds):
            return self._ids.listed[position]
        return position if self._ids is None else self._ids[position]

    @property
    def _size(self) -> int:
        return min(self._batch_size, len(self._pool))

    def _positions(self, step: int) -> Iterator[int]:
        full, rest = divmod(len(self._pool), self._size)
        epoch, batch = divmod(step, full + (rest > 0 and self._whole_epochs))
        if epoch not in self._order:
            self._order = {epoch: generator(*self._key, "epoch", epoch).permutation(self._pool)}
        order, start = self._order[epoch], batch * self._size
        return map(int, chain(order[start:], order[:start]))

    def _require_samples(self, count: int) -> None:
        if not count:
            gone = f"the files of all {self._drawn} samples that this round uses are gone"
            raise NoSamplesError(gone if self._drawn else "the data set is empty")


def _pool_of(pins: Pins, drawn: Positions, ids: IndexedIds | None, count: int) -> Positions:
    """The positions that the pinned samples have now, each as often as it was drawn."""
    if pins.ids is None:
        pool = drawn if pins.repeats is None else np.repeat(drawn, pins.repeats)
        return pool[pool < count]
    names = pins.ids
    if pins.repeats is not None:
        names = [name for name, n in zip(names, pins.repeats, strict=True) for _ in range(n)]
    return np.array([] if ids is None else ids.positions(names), dtype=np.int64)


def _weighted_pins(
    task: Task, dataset: Dataset, ids: IndexedIds | None, needed: int, key: Key
) -> Pins | None:
    """Drawn with replacement, as by torch's WeightedRandomSampler."""
    with reading_data():
        given = task.sample_weights(dataset) if hooks.uses(type(task), "sample_weights") else None
    if given is None:
        return None
    weights = _checked_weights(given, len(dataset))
    if isinstance(ids, _ListedIds):
        weights = weights[ids.by_rank]
    ranks = np.flatnonzero(weights)  # NumPy gives what rounding leaves over to the last.
    repeats = generator(*key).multinomial(needed, weights[ranks] / weights[ranks].sum())
    drawn, times = ranks[repeats > 0].tolist(), repeats[repeats > 0].tolist()
    if ids is None:
        return Pins(len(dataset), None, times, drawn)
    return Pins(len(dataset), [ids[rank] for rank in drawn], times)


def _checked_weights(given: Any, count: int) -> NDArray[np.float64]:
    if isinstance(given, torch.Tensor):
        given = given.detach().cpu().double().numpy()
    try:
        weights = np.asarray(list(given) if isinstance(given, Iterator) else given, np.float64)
    except (TypeError, ValueError):
        fault = f"a {type(given).__name__}, not a number for each sample"
    else:
        if weights.shape != (count,):
            fault = f"weights of shape {weights.shape} for {count} samples; give one for each"
        elif not (np.isfinite(weights) & (weights >= 0)).all():
            fault = "a weight that is negative, infinite or NaN"
        elif not weights.any():
            fault = "no weight above 0"
        else:
            return np.asarray(weights / weights.max())  # Their sum could overflow.
    raise WorkError("task_error", f"sample_weights gave {fault}")


def share_present(task: Task, dataset: Dataset, pins: Pins) -> float:
    """Of the samples that were pinned."""
    if not pins.ids:
        return min(len(dataset) / pins.count, 1)
    ids = ids_of(task, dataset)
    return 0 if ids is None else len(ids.positions(pins.ids)) / len(pins.ids)


def ids_of(task: Task, dataset: Dataset) -> IndexedIds | None:
    with reading_data():
        given = task.sample_ids(dataset)
        if given is None:
            return None
        ids = given if isinstance(given, IndexedIds) else [str(name) for name in given]
    if len(ids) != len(dataset):
        raise WorkError("task_error", f"sample_ids gave {len(ids)} ids for {len(dataset)} samples")
    return ids if isinstance(ids, IndexedIds) else _ListedIds(ids)
