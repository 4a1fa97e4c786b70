"""The parts of the daemon that outlive any one assignment."""

import asyncio
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import psutil

from emberfl_agent.daemon.faults import Faults
from emberfl_agent.daemon.link import Link
from emberfl_agent.daemon.power import read_power
from emberfl_agent.daemon.supervisor import Supervisor
from emberfl_agent.daemon.transfers import Transfers
from emberfl_agent.home import AgentSettings, Identity
from emberfl_agent.spool import Spool
from emberfl_shared.protocol import FaultCounters, Telemetry

IN_MEMORY = ("tmpfs", "ramfs")


@dataclass(frozen=True)
class Device:
    name: str
    identity: Identity
    settings: AgentSettings
    spool: Spool
    link: Link
    transfers: Transfers
    faults: Faults
    supervisor: Supervisor = field(default_factory=Supervisor)
    has_news: asyncio.Event = field(default_factory=asyncio.Event)  # cuts a held check-in short

    def telemetry(self) -> Telemetry:
        power, counters = read_power(), self.faults.counters()
        return Telemetry(
            battery_percent=power.battery_percent,
            on_mains=power.on_mains,
            bandwidth=self.transfers.bandwidth and round(self.transfers.bandwidth),
            spool_in_memory=is_in_memory(self.spool.path),
            **counters.model_dump(include=set(FaultCounters.model_fields)),
        )


@cache
def is_in_memory(folder: Path) -> bool:
    # Of two file systems mounted in one place, the later one counts.
    kinds = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    folder = folder.resolve()
    return next((kinds[p] for p in (folder, *folder.parents) if p in kinds), "") in IN_MEMORY
