"""A step of DP-SGD: the optimizer sees only a noised sum of clipped gradients."""

import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from typing import Any

import torch
from torch import nn

from emberfl_agent.task import Task
from emberfl_agent.trainer.private import clipping, fitness
from emberfl_agent.trainer.private.secret_draws import SecretDraws
from emberfl_agent.trainer.steps import Collate, LossStep, checked_loss
from emberfl_shared.privacy_budget import Charge
from emberfl_shared.wire.protocol import Recipe

MOST_AT_ONCE = 128  # samples, whose gradients of some layers are all in memory
log = logging.getLogger(__name__)


class PrivateStep(LossStep):
    def __init__(
        self,
        task: Task,
        model: nn.Module,
        batch_of: Collate,
        recipe: Recipe,
        charge: Charge,
        key: bytes,
        samples: int,
    ) -> None:
        super().__init__(task, model, batch_of, recipe, charge.steps)
        self._key, self._most = key, recipe.privacy.clipping_norm
        self._deviation = charge.noise * self._most
        self._expected = charge.rate * samples  # The size of the drawn batch is a secret.
        self._at_once = min(math.ceil(1.5 * recipe.batch_size), MOST_AT_ONCE)
        self._has_warned = False

    def find_gradients(self, samples: list[Any], number: int) -> float:
        """The loss is not noised, so 0 stands in for it."""
        trained = [parameter for parameter in self.parameters if parameter.requires_grad]
        draws = SecretDraws(self._key, f"noise {number}")
        # Also for those that these samples do not reach, or that would show.
        totals = [clipping.total_for(p, draws.normal(p.numel(), self._deviation)) for p in trained]
        parts = math.ceil(len(samples) / self._at_once)
        for part in range(parts):
            self._add_clipped(totals, samples[part::parts], trained)
        for parameter, total in zip(trained, totals, strict=True):
            parameter.grad = total.div_(self._expected).to(parameter.dtype)
        return 0.0

    def try_loss(self, samples: list[Any]) -> None:
        def loss_of(some: list[Any]) -> torch.Tensor:
            return self._loss(self.batch_of([copy(sample) for sample in some]))

        with self._changing_nothing():
            fitness.require_own_losses(self.model, loss_of, samples)

    def _add_clipped(
        self, totals: Sequence[torch.Tensor], samples: list[Any], trained: Sequence[torch.Tensor]
    ) -> None:
        batches = [self.batch_of([sample]) for sample in samples]
        with self._changing_nothing(parameters=False):
            if clipping.add_in_one_pass(totals, self._loss, batches, trained, self._most):
                return
        with self._changing_nothing():
            left_out = clipping.add_one_by_one(totals, self._loss, batches, trained, self._most)
        if left_out and not self._has_warned:  # To fail would tell the aggregator of those samples.
            log.warning("Leaving out samples whose gradients are NaN or infinite")
            self._has_warned = True

    def _loss(self, batch: Any) -> torch.Tensor:
        return checked_loss(self.task.loss(self.model, batch))

    @contextmanager
    def _changing_nothing(self, *, parameters: bool = True) -> Iterator[None]:
        """Only noised gradients may change the model. Under `vmap`, parameters are out of reach."""

        def tensors() -> dict[str, torch.Tensor]:
            own = self.model.named_parameters() if parameters else ()
            return {**dict(self.model.named_buffers()), **{n: p for n, p in own if p.requires_grad}}

        before = {name: (tensor, tensor.detach().clone()) for name, tensor in tensors().items()}
        yield
        for name, now in tensors().items():
            tensor, values = before.get(name, (None, now))
            if now is not tensor or not (torch.equal(now, values) or values.isnan().any()):
                raise fitness.unfit(f"loss() changes {name}, and no noise would hide that")
