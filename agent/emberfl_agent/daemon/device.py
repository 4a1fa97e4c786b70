"""The parts of the daemon that outlive any one assignment."""

import asyncio
from dataclasses import dataclass, field

from emberfl_agent.daemon.faults import Faults
from emberfl_agent.daemon.link import Link
from emberfl_agent.daemon.power import read_power
from emberfl_agent.daemon.supervisor import Supervisor
from emberfl_agent.daemon.transfers import Transfers
from emberfl_agent.home import AgentSettings, Identity
from emberfl_agent.spool import Spool
from emberfl_shared.protocol import Telemetry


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
            power_cuts=counters.power_cuts,
            crashes=counters.crashes,
            working_seconds=round(counters.working_seconds, 2),
        )
