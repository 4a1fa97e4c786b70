"""The battery, if the device has one that it can read. Many do not."""

from dataclasses import dataclass

import psutil


@dataclass(frozen=True)
class Power:
    battery_percent: float | None = None
    on_mains: bool | None = None


def read_power() -> Power:
    try:
        battery = psutil.sensors_battery()
    except (OSError, ValueError):  # psutil raises where the kernel has no power_supply folder.
        return Power()
    if battery is None:
        return Power()
    return Power(min(max(float(battery.percent), 0), 100), battery.power_plugged)
