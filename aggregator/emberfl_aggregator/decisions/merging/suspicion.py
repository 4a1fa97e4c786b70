"""Which updates look like those of a device with wrong labels, and what follows for the device.

A device is compared with the others of its round, by its training loss and by how far its update
lies from their median, which it cannot misreport. That means something only where honest devices
look alike. With data split by class all lie far from the median, so that none stands out.
"""

import math
import statistics
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from emberfl_shared.fields import Message
from emberfl_shared.tensors import Array

LEAST_UPDATES, AMPLE_UPDATES = 5, 10
DEVIATIONS = 5.0
DISTANCE_RATIO, LOSS_RATIO = 1.8, 2.0  # how far above the median a device must be at least
LOSSES_ALIKE = 1.2  # Losses that spread by more than this ratio say nothing of labels.
# A wider spread shows that devices hold different classes, and a rare class lies far out too.
LOSSES_SKEWED, SKEWED_DISTANCE_RATIO = 1.35, 3.2
LIGHT_SHARE = 0.25  # of the median weight
ABSURD_RATIO = 30.0  # No spread of honest data explains this.
STRIKES = 2
FIRST_TERM = 10  # rounds; it doubles each time


class Standing(Message):
    state: Literal["clear", "quarantined", "probation", "trusted"] = "clear"
    strikes: int = 0
    terms: int = 0
    until_round: int = 0
    reason: str = ""

    def bars(self, round_number: int) -> bool:
        return self.state == "quarantined" and round_number < self.until_round

    def after(self, evidence: str | None, round_number: int) -> "Standing":
        """With one more update judged. After a term, one strike is enough for the next."""
        if self.state == "trusted" or self.bars(round_number):
            return self
        if evidence is None:
            state = "probation" if self.state == "quarantined" else "clear"
            return Standing(state=state, terms=self.terms)
        if self.state == "clear" and self.strikes + 1 < STRIKES:
            return Standing(strikes=self.strikes + 1, terms=self.terms, reason=evidence)
        until = round_number + 1 + FIRST_TERM * 2 ** min(self.terms, 20)
        reason = f"{evidence}; it is tried again in round {until}"
        return Standing(state="quarantined", terms=self.terms + 1, until_round=until, reason=reason)


class Sample(NamedTuple):
    """What the comparison sees of one update."""

    direction: Array
    loss: float | None
    weight: int
    staleness: int


def evidence(updates: Sequence[Sample]) -> list[str | None] | None:
    """What speaks against each update, or None if there are too few to compare."""
    if len(updates) < LEAST_UPDATES or not updates[0].direction.size:
        return None
    matrix = np.stack([update.direction for update in updates]).astype(np.float64)
    distances = np.linalg.norm(matrix - np.median(matrix, axis=0), axis=1)
    losses = np.array([max(update.loss or 0, 0) for update in updates])
    (far, distance_spread), (high, loss_spread) = _ratios(distances), _ratios(losses)
    least_distance = DISTANCE_RATIO if loss_spread < LOSSES_SKEWED else SKEWED_DISTANCE_RATIO
    distance_bar = _bar(least_distance, distance_spread, len(updates))
    loss_bar = (
        _bar(LOSS_RATIO, loss_spread, len(updates)) if loss_spread < LOSSES_ALIKE else math.inf
    )
    usual_weight = statistics.median_low(update.weight for update in updates)
    usual_staleness = statistics.median_low(update.staleness for update in updates)
    found: list[str | None] = []
    for n, update in enumerate(updates):
        # From an older model an honest device goes further, and has a higher loss.
        age = max(1, (1 + update.staleness) / (1 + usual_staleness))
        # One with little data strays by overfitting it, and weighs too little to do harm.
        light = update.weight < LIGHT_SHARE * usual_weight
        signs = []
        if far[n] > math.sqrt(age) * min(math.inf if light else distance_bar, ABSURD_RATIO):
            signs.append(f"its update lies {far[n]:.1f} times as far from the median as is usual")
        if high[n] > loss_bar and age == 1 and not light:
            signs.append(f"its loss is {high[n]:.1f} times the median")
        found.append(" and ".join(signs) or None)
    return found


def _ratios(values: Array) -> tuple[Array, float]:
    """Each value over the median, and their spread as a ratio, which outliers do not move."""
    median = np.median(values)
    ratios = values / median if median > 0 else np.ones(len(values))
    return ratios, math.exp(1.4826 * np.median(np.abs(np.log(np.maximum(ratios, 1e-6)))))


def _bar(least_ratio: float, spread: float, count: int) -> float:
    # Among a few, most may look alike by chance.
    return float(max(least_ratio ** max(1, AMPLE_UPDATES / count), spread**DEVIATIONS))
