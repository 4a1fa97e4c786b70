"""One device's steps in one round, under differential privacy. It keeps no ledger."""

import hmac
from typing import Any

import numpy as np

from emberfl_agent.task import Dataset
from emberfl_agent.trainer.loop import Learner, StepLoop
from emberfl_agent.trainer.private import fitness
from emberfl_agent.trainer.private.poisson_batches import PoissonBatches
from emberfl_agent.trainer.private.private_step import PrivateStep
from emberfl_agent.trainer.samples import Pins, read_samples
from emberfl_shared.privacy_budget import Charge


class PrivateLoop(StepLoop):
    def __init__(
        self, learner: Learner, *given: Any, secret: bytes, charge: Charge, min_samples: int = 0
    ) -> None:
        """Its arguments are those of `StepLoop`, and the `charge`."""
        fitness.require_fit(learner.task, learner.model)
        self._secret, self._charge = secret, charge
        # The task draws from generators that give their seed away to whoever sees enough.
        for_task = hmac.digest(secret, b"task", "sha256")
        super().__init__(learner, *given, secret=for_task, min_samples=min_samples)
        dataset = self.batches.dataset
        probed = min(max(self.recipe.batch_size, 2), fitness.PROBED_SAMPLES)
        spread = np.unique(np.linspace(0, len(dataset) - 1, probed).astype(int))
        if samples := read_samples(dataset, spread.tolist())[0]:
            self._private_step.try_loss(samples)

    def _new_batches(self, dataset: Dataset, pins: Pins | None, min_samples: int) -> PoissonBatches:
        task = self.learner.task
        return PoissonBatches(task, dataset, self._charge, self._secret, pins, min_samples)

    def _new_step(self) -> PrivateStep:
        learner, samples = self.learner, self.batches.pins.count
        self._private_step = PrivateStep(
            learner.task,
            learner.model,
            learner.batch_of,
            self.recipe,
            self._charge,
            self._secret,
            samples,
        )
        return self._private_step

    @property
    def mean_loss(self) -> None:
        return None
