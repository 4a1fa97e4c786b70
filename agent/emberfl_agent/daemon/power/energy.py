"""What training and sending add to the power that the board draws at rest."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

NEWEST_WEIGHT = 0.1


class Activity(NamedTuple):
    training: bool
    sending: bool


RESTING, TRAINING = Activity(False, False), Activity(True, False)
SENDING, BOTH = Activity(False, True), Activity(True, True)


@dataclass(frozen=True)
class Draw:
    means: Mapping[Activity, tuple[float, int]] = field(default_factory=dict)  # watts, of how many

    def hear(self, activity: Activity, watts: float) -> "Draw":
        mean, count = self.means.get(activity, (0.0, 0))
        weight = max(1 / (count + 1), NEWEST_WEIGHT)
        return Draw({**self.means, activity: (mean + weight * (watts - mean), count + 1)})

    def joules_per_step(self, step_seconds: float | None) -> float | None:
        watts = self._added(TRAINING, RESTING) or self._added(BOTH, SENDING)
        return watts * step_seconds if watts and step_seconds else None

    def joules_per_byte(self, bandwidth: float | None) -> float | None:
        watts = self._added(SENDING, RESTING) or self._added(BOTH, TRAINING)
        return watts / bandwidth if watts and bandwidth else None

    def _added(self, activity: Activity, base: Activity) -> float | None:
        """Nothing is free, so a difference that is lost in the noise counts as not measured."""
        if activity not in self.means or base not in self.means:
            return None
        return max(self.means[activity][0] - self.means[base][0], 0) or None
