"""What to believe of a battery gauge, which may spike, drop out or claim to charge as it falls."""

from dataclasses import dataclass, replace
from statistics import median_low

from emberfl_agent.daemon.power.reading import Reading

MEDIAN_OF = 5
MOST_OVERSHOOT = 120.0  # Uncalibrated gauges pass 100. Far more, like 255, means "no answer".
STALE_SECONDS = 300.0
SIGNIFICANT = 3.0  # percentage points; a smaller rise is jitter
TREND_SECONDS = 1800.0
PLUNGE_SECONDS = 60.0
EMPTY_SOON_SECONDS = 300.0


@dataclass(frozen=True)
class Battery:
    percent: float | None = None
    claims_mains: bool | None = None
    flagged_low: bool = False
    heard_at: float = 0.0
    raw: tuple[float, ...] = ()
    trend: tuple[tuple[float, float], ...] = ()  # time and percent, since the claim last changed

    def hear(self, reading: Reading, now: float) -> "Battery":
        level = reading.battery_percent
        if level is not None and not 0 <= level <= MOST_OVERSHOOT:
            level = None
        fresh = self if now - self.heard_at <= STALE_SECONDS else Battery()
        if reading.on_mains not in (None, fresh.claims_mains):
            fresh = replace(fresh, claims_mains=reading.on_mains, trend=())
        if reading.battery_low is not None or level is not None:
            fresh = replace(fresh, flagged_low=bool(reading.battery_low))
        if level is None:
            mains_only = not fresh.raw and reading.on_mains is not None
            return replace(fresh, heard_at=now) if mains_only else fresh
        raw = (*fresh.raw, float(round(min(level, 100))))[-MEDIAN_OF:]
        percent = median_low(raw)
        if fresh.percent is not None and fresh.percent < percent < min(
            fresh.percent + SIGNIFICANT, 100
        ):
            percent = fresh.percent
        trend = tuple(point for point in fresh.trend if now - point[0] <= TREND_SECONDS)
        return replace(
            fresh, percent=percent, heard_at=now, raw=raw, trend=(*trend, (now, percent))
        )

    @property
    def on_mains(self) -> bool | None:
        """A charger that cannot keep up is no mains."""
        levels = [percent for _, percent in self.trend]
        if self.claims_mains and levels:
            since_peak = levels[levels.index(max(levels)) :]
            return not (min(since_peak) == levels[-1] <= since_peak[0] - SIGNIFICANT)
        return self.claims_mains

    @property
    def dying(self) -> bool:
        """A level that sags once under load is not dying, so it must fall two minutes running."""
        if self.flagged_low:
            return True
        if not self.trend:
            return False
        now, level = self.trend[-1]
        before, long_before = (self._level_at(now - n * PLUNGE_SECONDS) for n in (1, 2))
        fall = min(long_before - before, before - level)
        return fall >= SIGNIFICANT and level / fall * PLUNGE_SECONDS < EMPTY_SOON_SECONDS

    def _level_at(self, time: float) -> float:
        return next((level for at, level in reversed(self.trend) if at <= time), self.trend[0][1])
