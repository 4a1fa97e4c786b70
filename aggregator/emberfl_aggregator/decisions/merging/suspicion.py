"""Which updates look like those of a device with wrong labels, and what follows for the device.

A device is compared with the others of its round, by its training loss and by how far its update
lies from their median, which it cannot misreport. That means something only where honest devices
look alike. Where they differ widely, as with data split by class, there is no verdict.
"""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from emberfl_shared.fields import Message
from emberfl_shared.tensors import Array

LEAST_UPDATES = 5
DEVIATIONS = 5.0
# How far above the median a device must be, and how alike the others, as ratios.
DISTANCE_RATIO, DISTANCES_ALIKE = 1.8, 1.3
LOSS_RATIO, LOSSES_ALIKE = 1.6, 1.2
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


def evidence(
    directions: Sequence[Array], losses: Sequence[float | None]
) -> list[str | None] | None:
    """What speaks against each update, or None if there are too few to compare."""
    if len(directions) < LEAST_UPDATES or not directions[0].size:
        return None
    matrix = np.stack(directions).astype(np.float64)
    distances = np.linalg.norm(matrix - np.median(matrix, axis=0), axis=1)
    far, distances_stand_out = _standing_out(distances, DISTANCE_RATIO, DISTANCES_ALIKE)
    high, losses_stand_out = _standing_out(
        np.array([max(loss or 0, 0) for loss in losses]), LOSS_RATIO, LOSSES_ALIKE
    )
    found: list[str | None] = []
    for n in range(len(directions)):
        signs = []
        if distances_stand_out[n] or far[n] > ABSURD_RATIO:
            signs.append(f"its update lies {far[n]:.1f} times as far from the median as is usual")
        if losses_stand_out[n]:
            signs.append(f"its loss is {high[n]:.1f} times the median")
        found.append(" and ".join(signs) or None)
    return found


def _standing_out(values: Array, least_ratio: float, alike: float) -> tuple[Array, Array]:
    """Each value over the median, and whether it is an outlier among values that are alike."""
    median = np.median(values)
    if median <= 0:
        return np.ones(len(values)), np.zeros(len(values), bool)
    logs = np.log(np.maximum(values / median, 1e-6))
    spread = 1.4826 * np.median(np.abs(logs))  # a standard deviation that outliers do not move
    bar = max(np.log(least_ratio), DEVIATIONS * spread)
    return values / median, (logs > bar) & (spread < np.log(alike))
