"""Keeps reading the sensors, and says when the reasons to pause have changed."""

import asyncio
import logging
import math
import time
from collections.abc import Callable
from datetime import datetime
from pathlib import Path

from emberfl_agent.daemon.power.battery import STALE_SECONDS, Battery
from emberfl_agent.daemon.power.data_use import DataUse
from emberfl_agent.daemon.power.energy import Activity, Draw
from emberfl_agent.daemon.power.policy import UNDER_VOLTAGE_SECONDS, Conditions, reasons_to_pause
from emberfl_agent.daemon.power.reading import Reading
from emberfl_agent.daemon.power.sensors import Sensor, SensorReport, read_all, sensors_for
from emberfl_agent.storage.home import AgentSettings
from emberfl_shared.system.logs import event
from emberfl_shared.wire.troubles import PAUSE_MEANINGS, PauseKind

log = logging.getLogger(__name__)

# Fleeting sensors are read at each tick of work, and all of them every few ticks.
LONGEST_TICK, SHORTEST_TICK = 2.0, 0.1
WORKING_TICKS, IDLE_TICKS = 5, 15


class PowerWatch:
    def __init__(self, settings: AgentSettings, state: Path, brown_outs: int) -> None:
        self._policy, self._sensors = settings.policy, sensors_for(settings.sensors)
        self._brown_outs, self._began = brown_outs, time.monotonic()
        cap = self._policy.daily_data
        self.data_use = DataUse(state / "data.json", cap) if cap else None
        self.battery, self.draw = Battery(), Draw()
        self.celsius: float | None = None
        self.reports: dict[str, SensorReport] = {}
        self.pauses: list[PauseKind] = []
        self.on_change: Callable[[], None] = lambda: None
        self._tick = LONGEST_TICK
        self._celsius_at = self._under_voltage_at = -math.inf
        self._fleeting: list[Sensor] = []

    @property
    def pause(self) -> PauseKind | None:
        return next(iter(self.pauses), None)

    @property
    def under_voltage(self) -> bool:
        return time.monotonic() - self._under_voltage_at < UNDER_VOLTAGE_SECONDS

    def keep_pace(self, heartbeat_seconds: float) -> None:
        self._tick = min(max(heartbeat_seconds / WORKING_TICKS, SHORTEST_TICK), LONGEST_TICK)

    def count_bytes(self, size: int) -> None:
        if self.data_use:
            self.data_use.count(size)
            self._decide()

    async def run(
        self, working: Callable[[], bool], activity: Callable[[], Activity | None]
    ) -> None:
        """Until it is cancelled. `activity` is None while the device does something else."""
        ticks = 0
        while True:
            await asyncio.sleep(self._tick)
            ticks += 1
            if ticks >= (WORKING_TICKS if working() else IDLE_TICKS):
                ticks = 0
                await self.look(activity)
            elif working() and self._fleeting:
                await self._read(self._fleeting, activity)
                self._decide()

    async def look(self, activity: Callable[[], Activity | None]) -> None:
        reading, now = await self._read(self._sensors, activity), time.monotonic()
        self.battery = self.battery.hear(reading, now)
        if reading.celsius is not None:
            self.celsius, self._celsius_at = reading.celsius, now
        elif now - self._celsius_at > STALE_SECONDS:
            self.celsius = None
        present = reading.watts is not None or reading.under_voltage is not None
        self._fleeting = [sensor for sensor in self._sensors if sensor.fleeting and present]
        self._decide()

    async def _read(
        self, sensors: list[Sensor], activity: Callable[[], Activity | None]
    ) -> Reading:
        doing = activity()
        reading, reports = await asyncio.to_thread(read_all, sensors)
        if reading.watts is not None and doing is not None and doing == activity():
            self.draw = self.draw.hear(doing, reading.watts)
        if reading.under_voltage:
            self._under_voltage_at = time.monotonic()
        for report in reports:
            if not report.ok and (report.name not in self.reports or self.reports[report.name].ok):
                extra = event("sensor_failed", sensor=report.name)
                log.warning(
                    "sensor %s: %s; %s", report.name, report.detail, report.remedy, extra=extra
                )
            self.reports[report.name] = report
        return reading

    def _decide(self) -> None:
        conditions = Conditions(
            local_time=datetime.now(),
            battery=self.battery,
            celsius=self.celsius,
            under_voltage=self.under_voltage,
            bytes_today=self.data_use.today() if self.data_use else 0,
            brown_outs=self._brown_outs,
            seconds_running=time.monotonic() - self._began,
        )
        before, self.pauses = self.pauses, reasons_to_pause(self._policy, conditions, self.pauses)
        if self.pauses != before:
            if self.pause:
                why = "; ".join(PAUSE_MEANINGS[kind] for kind in self.pauses)
                log.info("paused: %s", why, extra=event("paused", why=self.pause))
            else:
                log.info("ready to work again", extra=event("ready"))
            self.on_change()
