"""Learns a device's risk from its own past, and from the fleet's while that is short."""

import math
from bisect import bisect_left
from functools import lru_cache
from itertools import accumulate
from typing import Any, NamedTuple

from emberfl_aggregator.decisions.planning.inputs import Risk

# A new fleet is taken to have had one fault in this much work, the rate of Kim & Lee's Table 2,
# and one return, after a minute and without its spool.
PRIOR_SECONDS = 12 * 3600.0
PRIOR_DOWNTIME = 60.0

# How many of a device's own faults or returns weigh as much as the fleet's record.
FLEET_FAULTS = 1.0
FLEET_RETURNS = 6.0

# The past fades with each fault and not with time, so that rare faults are not forgotten.
KEPT_PER_FAULT = 1 - 1 / 500
RECENT_KEPT_PER_FAULT = 1 - 1 / 16

DOWNTIME_BINS = 20  # Bin i holds downtimes of about 2^i seconds; the last, days and longer.
QUANTILES = 24


class History(NamedTuple):
    """Fading totals. A fleet is judged by the long ones, a device's rate by the recent ones."""

    seconds: float = 0.0
    faults: float = 0.0
    recent_seconds: float = 0.0
    recent_faults: float = 0.0
    downtimes: tuple[float, ...] = (0.0,) * DOWNTIME_BINS
    restarts: float = 0.0
    restart_seconds: float = 0.0
    spools_seen: float = 0.0
    spools_lost: float = 0.0

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "History":
        history = cls(**stored)
        return history._replace(downtimes=tuple(history.downtimes))

    def to_json(self) -> dict[str, Any]:
        return self._asdict()

    def worked(self, seconds: float) -> "History":
        return History(
            self.seconds + seconds, self.faults, self.recent_seconds + seconds, *self[3:]
        )

    def faulted(self) -> "History":
        return History(
            self.seconds * KEPT_PER_FAULT,
            self.faults * KEPT_PER_FAULT + 1,
            self.recent_seconds * RECENT_KEPT_PER_FAULT,
            self.recent_faults * RECENT_KEPT_PER_FAULT + 1,
            *self[4:],
        )

    def returned(
        self, down_seconds: float, restart_seconds: float, spool_lost: bool | None
    ) -> "History":
        return self.was_down(down_seconds).restarted(restart_seconds, spool_lost)

    def was_down(self, seconds: float) -> "History":
        downtimes = [weight * KEPT_PER_FAULT for weight in self.downtimes]
        downtimes[_bin(seconds)] += 1
        return History(*self[:4], tuple(downtimes), *self[5:])

    def restarted(self, seconds: float, spool_lost: bool | None) -> "History":
        """`spool_lost` is None if the spool held nothing to lose."""
        return History(
            *self[:5],
            self.restarts * KEPT_PER_FAULT + 1,
            self.restart_seconds * KEPT_PER_FAULT + seconds,
            self.spools_seen * KEPT_PER_FAULT + (spool_lost is not None),
            self.spools_lost * KEPT_PER_FAULT + bool(spool_lost),
        )


def learn(own: History, fleet: History) -> Risk:
    fleet_rate = (fleet.faults + 1) / (fleet.seconds + PRIOR_SECONDS)
    fleet_restart = fleet.restart_seconds / fleet.restarts if fleet.restarts else 0.0
    fleet_loss = (fleet.spools_lost + 1) / (fleet.spools_seen + 1)
    return Risk(
        fault_rate=(own.recent_faults + FLEET_FAULTS)
        / (own.recent_seconds + FLEET_FAULTS / fleet_rate),
        downtimes=_quantiles(own.downtimes, fleet.downtimes),
        restart_seconds=(own.restart_seconds + fleet_restart) / (own.restarts + 1),
        spool_loss=(own.spools_lost + FLEET_RETURNS * fleet_loss)
        / (own.spools_seen + FLEET_RETURNS),
    )


def _bin(seconds: float) -> int:
    return round(min(math.log2(max(seconds, 1)), DOWNTIME_BINS - 1))


@lru_cache(maxsize=64)
def _quantiles(own: tuple[float, ...], fleet: tuple[float, ...]) -> tuple[float, ...]:
    share = FLEET_RETURNS / (sum(fleet) + 1)
    weights = [mine + share * everyones for mine, everyones in zip(own, fleet, strict=True)]
    weights[_bin(PRIOR_DOWNTIME)] += share
    totals = list(accumulate(weights))
    each = totals[-1] / QUANTILES
    return tuple([2.0 ** bisect_left(totals, (i + 0.5) * each) for i in range(QUANTILES)])
