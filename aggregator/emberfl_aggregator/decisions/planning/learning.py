"""Learns a device's risk from its own past, and from the fleet's while that is short."""

import math
from bisect import bisect_left
from functools import lru_cache
from itertools import accumulate
from operator import sub
from typing import Any, NamedTuple

from emberfl_aggregator.decisions.planning.inputs import Risk

# A new fleet is taken to have had one fault in this much work, the rate of Kim & Lee's Table 2,
# and to have lost a spool to it. Until one returns, devices are taken to be off for a minute.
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
KEPT_PER_RETURN = 1 - 1 / 2000
# The downtimes that plans use follow the counts only once these have drifted so far, and a device
# needs so many returns for a law of its own. Until then similar devices share the planner's tables.
DRIFT = 0.03
OWN_RETURNS = 50


class History(NamedTuple):
    """Fading totals. A fleet is judged by the long ones, a device's rate by the recent ones."""

    seconds: float = 0.0
    faults: float = 0.0
    recent_seconds: float = 0.0
    recent_faults: float = 0.0
    downtimes: tuple[float, ...] = (0.0,) * DOWNTIME_BINS
    settled_downtimes: tuple[float, ...] = ()  # the share up to and including each bin
    restarts: float = 0.0
    restart_seconds: float = 0.0
    spools_seen: float = 0.0
    spools_lost: float = 0.0

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "History":
        fields: dict[str, Any] = {k: tuple(v) if type(v) is list else v for k, v in stored.items()}
        return cls(**fields)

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
        downtimes = [weight * KEPT_PER_RETURN for weight in self.downtimes]
        downtimes[_bin(seconds)] += 1
        total, settled = sum(downtimes), self.settled_downtimes
        shares = [below / total for below in accumulate(downtimes)]
        if not settled or max(map(abs, map(sub, shares, settled))) > DRIFT:
            settled = tuple(shares)
        return History(*self[:4], tuple(downtimes), settled, *self[6:])

    def restarted(self, seconds: float, spool_lost: bool | None) -> "History":
        """`spool_lost` is None if the spool held nothing to lose."""
        return History(
            *self[:6],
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
        downtimes=_downtimes(own, fleet),
        restart_seconds=(own.restart_seconds + fleet_restart) / (own.restarts + 1),
        spool_loss=(own.spools_lost + FLEET_RETURNS * fleet_loss)
        / (own.spools_seen + FLEET_RETURNS),
    )


def _bin(seconds: float) -> int:
    return round(min(math.log2(max(seconds, 1)), DOWNTIME_BINS - 1))


def _downtimes(own: History, fleet: History) -> tuple[float, ...]:
    """The fleet's law, stretched by as many doublings as the device's own returns bear out."""
    if not fleet.settled_downtimes:
        return (PRIOR_DOWNTIME,)
    returns = sum(own.downtimes)
    if returns >= OWN_RETURNS:
        return _quantiles(own.settled_downtimes, 0)
    longer = sum(fleet.settled_downtimes) - sum(own.settled_downtimes)  # in mean doublings
    return _quantiles(fleet.settled_downtimes, int(longer * returns / (returns + FLEET_RETURNS)))


@lru_cache(maxsize=1024)
def _quantiles(shares: tuple[float, ...], doublings: int) -> tuple[float, ...]:
    bins = (bisect_left(shares, (i + 0.5) / QUANTILES) for i in range(QUANTILES))
    return tuple(2.0 ** (index + doublings) for index in bins)
