"""Learns a device's risk from its own past, and from the fleet's while that is short."""

import math
from bisect import bisect_left
from functools import lru_cache
from itertools import accumulate
from operator import sub
from typing import Any, NamedTuple

from emberfl_aggregator.decisions.planning.inputs import Risk

# A new fleet is taken to have had one fault in this much work, the rate of Kim & Lee's Table 2.
# Each real fault halves it, or it would drown the record of a fleet whose rounds take minutes.
PRIOR_SECONDS = 12 * 3600.0
# A spool on a disk seldom goes. The guess weighs less than one restart, as fleets tend to be alike.
PRIOR_SPOOL_LOSS, PRIOR_RESTARTS = 0.05, 1 / 3
SURE_LOSSES = 2  # A device that loses its spool so often in a row is taken to keep nothing.

# How many of a device's own faults, long outages or restarts weigh as much as the fleet's record.
FLEET_FAULTS = 1.5
FLEET_OUTAGES = 4.0
FLEET_RESTARTS = 6.0

# The past fades with each fault and not with time, so that rare faults are not forgotten.
KEPT_PER_FAULT = 1 - 1 / 500
RECENT_KEPT_PER_FAULT = 1 - 1 / 16
AMPLE_FAULTS = 250

DOWNTIME_BINS = 20  # Bin i holds downtimes of about 2^i seconds; the last, days and longer.
FIRST_LONG_BIN = 10  # An outage is long from 12 minutes on.
LONG_SECONDS = 2 ** (FIRST_LONG_BIN - 0.5)
QUANTILES = 48
_PRIOR_LAW = (0.0,) * 6 + (1.0,) * (DOWNTIME_BINS - 6)  # Until one returns: a minute.
KEPT_PER_RETURN = 1 - 1 / 2000
# The law that plans use follows the counts only once they have drifted this far. Otherwise each
# return would make the planner's tables stale.
DRIFT = 0.025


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
    lost_in_a_row: int = 0
    presumed_down: float = 0.0  # the downtime that the fleet counts for it, until it is back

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

    def was_down(self, seconds: float, presumed: float = 0.0) -> "History":
        """In place of the `presumed` downtime, if one has been counted."""
        downtimes = [weight * (1 if presumed else KEPT_PER_RETURN) for weight in self.downtimes]
        if presumed:
            downtimes[_bin(presumed)] = max(downtimes[_bin(presumed)] - 1, 0)
        downtimes[_bin(seconds)] += 1
        totals, settled = list(accumulate(downtimes)), self.settled_downtimes
        shares = [below / totals[-1] for below in totals]
        if not settled or max(map(abs, map(sub, shares, settled))) > DRIFT:
            settled = tuple(shares)
        return self._replace(downtimes=tuple(downtimes), settled_downtimes=settled)

    def restarted(self, seconds: float, spool_lost: bool | None) -> "History":
        """`spool_lost` is None if the spool held nothing to lose."""
        return History(
            *self[:6],
            self.restarts * KEPT_PER_FAULT + 1,
            self.restart_seconds * KEPT_PER_FAULT + seconds,
            self.spools_seen * KEPT_PER_FAULT + (spool_lost is not None),
            self.spools_lost * KEPT_PER_FAULT + bool(spool_lost),
            self.lost_in_a_row if spool_lost is None else (self.lost_in_a_row + 1) * spool_lost,
            self.presumed_down,
        )


def went_missing(own: History, fleet: History, silence: float) -> tuple[History, History]:
    """Work has ended with its device still away, and it is taken to stay away as long again.

    Were an outage counted only at its end, a young fleet would know none of its longest.
    """
    if own.presumed_down or silence < LONG_SECONDS:
        return own, fleet
    return own._replace(presumed_down=2 * silence), fleet.faulted().was_down(2 * silence)


def came_back(own: History, fleet: History, faults: int, down: float) -> tuple[History, History]:
    """It tells of so many faults, after `down` seconds away."""
    presumed = own.presumed_down
    for fault in range(faults):
        own, fleet = own.faulted(), fleet if presumed and not fault else fleet.faulted()
    if faults or presumed:
        fleet = fleet.was_down(down, presumed)
    return (own.was_down(down) if faults else own)._replace(presumed_down=0.0), fleet


def learn(own: History, fleet: History) -> Risk:
    """Long outages have their own rate, as a device's flickers say little about them."""
    fleet_rate = (fleet.faults + 1) / (fleet.seconds + PRIOR_SECONDS / 2**fleet.faults + 1)
    law = fleet.settled_downtimes or _PRIOR_LAW
    fleet_long = _long_share(fleet, 0.0)
    own_long = _long_share(own, fleet_long)
    brief_rate = _rate(
        own.recent_faults * (1 - own_long),
        own.recent_seconds,
        fleet_rate * (1 - fleet_long),
        FLEET_FAULTS,
    )
    long_rate = _rate(own.faults * own_long, own.seconds, fleet_rate * fleet_long, FLEET_OUTAGES)
    fleet_restart = fleet.restart_seconds / fleet.restarts if fleet.restarts else 0.0
    return Risk(
        fault_rate=brief_rate + long_rate,
        downtimes=_quantiles(law, _coarse(QUANTILES * long_rate / (brief_rate + long_rate))),
        restart_seconds=(own.restart_seconds + fleet_restart) / (own.restarts + 1),
        spool_loss=_spool_loss(own, fleet),
        learned=True,
        own_seconds=own.seconds,
        # Its seconds fade with its faults, so a record of many would never look long.
        fleet_seconds=math.inf if fleet.faults >= AMPLE_FAULTS else fleet.seconds,
    )


def _spool_loss(own: History, fleet: History) -> float:
    guessed = PRIOR_SPOOL_LOSS * PRIOR_RESTARTS
    fleet_loss = (fleet.spools_lost + guessed) / (fleet.spools_seen + PRIOR_RESTARTS)
    usual = (own.spools_lost + FLEET_RESTARTS * fleet_loss) / (own.spools_seen + FLEET_RESTARTS)
    return max(usual, min(own.lost_in_a_row / SURE_LOSSES, 1))


def _long_share(history: History, default: float) -> float:
    returns = sum(history.downtimes)
    return sum(history.downtimes[FIRST_LONG_BIN:]) / returns if returns else default


def _rate(faults: float, seconds: float, fleet_rate: float, weight: float) -> float:
    """The mean of a gamma prior around the fleet's rate, after seeing the device's faults."""
    return fleet_rate * (faults + weight) / (fleet_rate * seconds + weight)


def _bin(seconds: float) -> int:
    return round(min(math.log2(max(seconds, 1)), DOWNTIME_BINS - 1))


def _coarse(count: float) -> int:
    """To within a seventh, so that similar devices share the planner's tables."""
    return round(QUANTILES * 0.75 ** round(math.log(count / QUANTILES, 0.75))) if count > 0 else 0


@lru_cache(maxsize=1024)
def _quantiles(law: tuple[float, ...], long: int) -> tuple[float, ...]:
    """The fleet's law, reweighted so that `long` of the quantiles are long outages."""
    split, brief = law[FIRST_LONG_BIN - 1], QUANTILES - long
    shares = [split * (i + 0.5) / brief for i in range(brief)]
    shares += [split + (1 - split) * (i + 0.5) / long for i in range(long)]
    bins = [bisect_left(law, share) for share in shares]
    # The law may be from before the first long outage.
    return tuple(2.0 ** max(b, FIRST_LONG_BIN * (i >= brief)) for i, b in enumerate(bins))
