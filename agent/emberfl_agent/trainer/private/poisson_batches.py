"""Batches that each sample joins by a secret draw of its own, as the accountant assumes."""

from typing import Any

import numpy as np

from emberfl_agent.task import Dataset, Task
from emberfl_agent.trainer.failures import NoSamplesError
from emberfl_agent.trainer.private.secret_draws import SecretDraws
from emberfl_agent.trainer.samples import Batches, Pins, Positions, SampleId, ids_of, reader_for
from emberfl_shared.privacy_budget import Charge

_GONE = -1


class PoissonBatches(Batches):
    """A sample that has been deleted is left out. A stand-in would be in more than its share."""

    def __init__(
        self,
        task: Task,
        dataset: Dataset,
        charge: Charge,
        key: bytes,
        pins: Pins | None,
        min_samples: int,
    ) -> None:
        self.dataset, self.steps = dataset, charge.steps
        self.ahead = reader_for(task, dataset)
        self._rate, self._secret, self._min_samples = charge.rate, key, min_samples
        self._count = len(dataset) if pins is None else pins.count
        ids = ids_of(task, dataset)
        is_drawn = np.zeros(self._count, bool)
        for step in range(self.steps):
            is_drawn[self._ranks(step)] = True
        drawn = np.flatnonzero(is_drawn)
        self.pins = pins or Pins(
            self._count, None if ids is None else [ids[rank] for rank in drawn.tolist()]
        )
        self._position_by_rank = np.full(self._count, _GONE)
        if self.pins.ids is None:
            self._position_by_rank[drawn] = np.where(drawn < len(dataset), drawn, _GONE)
        elif ids is not None:
            found = ids.positions(self.pins.ids)
            if len(found) < len(drawn):
                found = [(ids.positions([name]) or [_GONE])[0] for name in self.pins.ids]
            self._position_by_rank[drawn] = found
        self._drawn, self._present = len(drawn), int((self._position_by_rank != _GONE).sum())
        self._deleted: set[int] = set()
        if self._drawn and not self._present:
            raise NoSamplesError(f"all {self._drawn} samples that this round uses are gone")
        self.used = self.planned(self.steps)

    @property
    def skipped_share(self) -> float:
        return self.skipped / max(self._drawn, 1)

    def at(self, step: int) -> list[Any]:
        samples, deleted = self.ahead.read(self.first_choice(step))
        self._deleted.update(deleted)
        return samples

    def first_choice(self, step: int) -> list[int]:
        positions = self._position_by_rank[self._ranks(step)]
        return list(positions[positions != _GONE].tolist())

    def planned(self, steps: int) -> set[SampleId]:
        """An update rests on every sample that might have been drawn. Which were is secret."""
        return set(range(min(self._count, self._min_samples)))

    def _ranks(self, step: int) -> Positions:
        return SecretDraws(self._secret, f"batch {step}").poisson_batch(self._count, self._rate)
