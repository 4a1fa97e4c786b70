"""Whether the device may work now, and if not, why."""

from dataclasses import dataclass, field
from datetime import datetime

from emberfl_agent.daemon.power.battery import Battery
from emberfl_agent.storage.power_settings import Policy, Window
from emberfl_shared.wire.troubles import PauseKind

# A pause ends only this far inside the limit, so that work does not start and stop by turns.
CHARGE_MARGIN, COOLING_MARGIN = 5, 5.0
UNDER_VOLTAGE_SECONDS = 60.0  # for which one alarm counts
EARLIEST_SET_YEAR = 2025  # A board with no clock of its own starts in 1970, or its image's year.

FIRST_REST, LONGEST_REST = 60.0, 4 * 3600.0


@dataclass(frozen=True)
class Conditions:
    local_time: datetime
    battery: Battery = field(default_factory=Battery)
    celsius: float | None = None
    under_voltage: bool = False
    bytes_today: int = 0
    brown_outs: int = 0
    seconds_running: float = 0.0


def reasons_to_pause(policy: Policy, now: Conditions, before: list[PauseKind]) -> list[PauseKind]:
    """The gravest first. `before` is the last answer."""
    battery = now.battery
    least = policy.min_charge + CHARGE_MARGIN * ("low_battery" in before)
    too_low = battery.percent is not None and battery.percent < least and not battery.on_mains
    limit = policy.max_temperature
    hottest = limit and limit - COOLING_MARGIN * ("too_hot" in before)
    clock_set = now.local_time.year >= EARLIEST_SET_YEAR
    minute = 60 * now.local_time.hour + now.local_time.minute
    in_hours = any(Window.parse(window).holds(minute) for window in policy.hours)
    applies: dict[PauseKind, object] = {
        "low_battery": too_low or battery.dying,
        "brown_outs": now.seconds_running < rest_after(now.brown_outs),
        "too_hot": hottest and now.celsius is not None and now.celsius > hottest,
        "under_voltage": policy.pause_on_under_voltage and now.under_voltage,
        "off_mains": policy.only_on_mains and battery.on_mains is False,
        "power_unknown": policy.only_on_mains and battery.on_mains is None,
        "data_cap": policy.daily_data and now.bytes_today >= policy.daily_data,
        "clock_unset": policy.hours and not clock_set,
        "outside_hours": policy.hours and clock_set and not in_hours,
    }
    return [kind for kind, holds in applies.items() if holds]


def rest_after(brown_outs: int) -> float:
    """Seconds without training after so many in a row. One may be chance."""
    return 0.0 if brown_outs < 2 else min(FIRST_REST * 4.0 ** min(brown_outs - 2, 10), LONGEST_REST)
