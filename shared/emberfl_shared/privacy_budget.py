"""Budgets of differential privacy, and what has been charged to them.

Accounts are kept in Rényi divergences, which add up. A budget is enforced at one order, chosen
before its first charge. That keeps it valid although each charge may depend on the earlier ones
(V. Feldman and T. Zrnic, Individual Privacy Accounting via a Rényi Filter, arXiv:2008.11193).
"""

import math
from collections.abc import Iterable, Sequence
from typing import Annotated

from pydantic import Field

from emberfl_shared.fields import Message
from emberfl_shared.wire.privacy import Privacy

# Ledgers hold a divergence for each of these, so a change needs a new format of the ledger.
ORDERS: tuple[float, ...] = (
    *(tenths / 10 for tenths in range(11, 110)),
    *range(11, 64),
    *(64, 80, 96, 128, 160, 192, 256, 384, 512, 768, 1024),
)
SCORING_SHARE = 0.04  # of a job's budget, in divergence, which is about 2% of its epsilon

Divergences = Annotated[list[float], Field(min_length=len(ORDERS), max_length=len(ORDERS))]


class Budget(Message):
    epsilon: float
    delta: float

    @classmethod
    def of(cls, privacy: Privacy) -> "Budget":
        assert privacy.epsilon is not None
        return cls(epsilon=privacy.epsilon, delta=privacy.delta)

    def capacity(self, order: float) -> float:
        """The divergence that may be spent at that order. It is negative where none may."""
        return self.epsilon - _conversion(order, self.delta)

    def best_order(self, divergences: Sequence[float]) -> float:
        """At which they could be spent most often."""
        costs = dict(zip(ORDERS, divergences, strict=True))
        return max(ORDERS, key=lambda order: self.capacity(order) / max(costs[order], 1e-300))

    def covers(self, divergences: Sequence[float], order: float) -> bool:
        return divergences[ORDERS.index(order)] <= self.capacity(order)


class Charge(Message):
    """So many sums over a Poisson batch, each with Gaussian noise."""

    rate: float  # the chance that a sample is in a batch
    noise: float  # its standard deviation, over the most that one sample can add
    steps: int


class PlannedCharge(Charge):
    order: float  # at which it was fitted into the job's budget
    turns_left: int  # like it, itself included; 0 for a score


class Account(Message):
    """What one device has spent on one job, or on the latest run of one that repeats."""

    charges: list[Charge] = Field(default_factory=list)  # for an audit by another accountant
    divergences: Divergences = Field(default_factory=lambda: [0.0] * len(ORDERS))
    order: float | None = None  # at which the job's budget is enforced
    turns: int = 0  # updates that it has been charged for
    exhausted: bool = False  # One of them was planned as the last.
    run_began_at: float = 0
    earlier_runs: Divergences | None = None

    def epsilon(self, delta: float) -> float:
        return epsilon_of(self.divergences, delta)

    def in_all_runs(self) -> list[float]:
        return added(filter(None, (self.divergences, self.earlier_runs)))

    def for_run(self, began_at: float) -> "Account":
        """An earlier run, as of an aggregator that is back from a backup, gets no new budget."""
        if began_at <= self.run_began_at:
            return self
        return Account(run_began_at=began_at, earlier_runs=self.in_all_runs())


def added(parts: Iterable[Sequence[float]]) -> list[float]:
    return [math.fsum(at_order) for at_order in zip([0.0] * len(ORDERS), *parts, strict=True)]


def epsilon_of(divergences: Sequence[float], delta: float) -> float:
    if not any(divergences):
        return 0.0
    each = zip(ORDERS, divergences, strict=True)
    return max(min(divergence + _conversion(order, delta) for order, divergence in each), 0.0)


def scoring_charge(budget: Budget) -> Charge:
    """For the count of samples that a model gets right.

    It follows from the budget alone, so that the aggregator knows how noisy a score is.
    """
    # Without sampling, the divergence is the order over twice the variance.
    precision = max(2 * budget.capacity(order) / order for order in ORDERS)
    return Charge(rate=1, noise=(SCORING_SHARE * max(precision, 1e-12)) ** -0.5, steps=1)


def accuracy_noise(privacy: Privacy, devices: int, samples: int) -> float:
    """The standard deviation of the noise on an accuracy that is pooled from so many."""
    return scoring_charge(Budget.of(privacy)).noise * math.sqrt(devices) / samples


def _conversion(order: float, delta: float) -> float:
    """What epsilon adds to a divergence, by theorem 21 of arXiv:1905.09982."""
    return math.log1p(-1 / order) - math.log(delta * order) / (order - 1)
