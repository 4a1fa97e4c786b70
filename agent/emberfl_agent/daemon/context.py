"""The parts of the daemon that outlive any one assignment."""

import asyncio
from dataclasses import dataclass, field
from pathlib import Path

from emberfl_agent.daemon.fault_counts import Faults
from emberfl_agent.daemon.job_states import JobStates
from emberfl_agent.daemon.power.watch import PowerWatch
from emberfl_agent.daemon.supervision.supervisor import Supervisor
from emberfl_agent.storage.home import AgentSettings, Identity
from emberfl_agent.storage.mounts import is_in_memory
from emberfl_agent.storage.published_tasks import PublishedTasks
from emberfl_agent.storage.spool import Spool
from emberfl_agent.trainer_messages import TaskSource
from emberfl_shared.client.link import Link
from emberfl_shared.client.transfers import Transfers
from emberfl_shared.wire.conditions import Concerns
from emberfl_shared.wire.protocol import Assignment, FaultCounters, Telemetry


@dataclass(frozen=True)
class DaemonContext:
    name: str
    identity: Identity
    settings: AgentSettings
    spool: Spool
    link: Link
    transfers: Transfers
    faults: Faults
    power: PowerWatch
    job_states: JobStates
    published: PublishedTasks
    ledger: Path | None = None  # the folder of its privacy ledger, if a power cut spares that
    supervisor: Supervisor = field(default_factory=lambda: Supervisor(ends_hangs=True))
    has_news: asyncio.Event = field(default_factory=asyncio.Event)  # cuts a held check-in short
    concerns: dict[str, Concerns] = field(default_factory=dict)  # of each task's latest training

    def source_for(self, work: Assignment) -> TaskSource | None:
        """None if the device does not offer the task, or has no code for it."""
        name = work.recipe.task
        if (task := self.settings.tasks.get(name)) is None:
            return None
        source = self.published.source_for(name, task.source, work.task_version, work.task_digest)
        return TaskSource(task=source, data=task.data) if source else None

    def telemetry(self) -> Telemetry:
        power, counters, bandwidth = self.power, self.faults.counters(), self.transfers.bandwidth
        joules_per_byte = power.draw.joules_per_byte(bandwidth)
        return Telemetry(
            battery_percent=power.battery.percent,
            on_mains=power.battery.on_mains,
            celsius=None if power.celsius is None else round(power.celsius),
            under_voltage=power.under_voltage,
            bandwidth=bandwidth and round(bandwidth),
            joules_per_byte=joules_per_byte and float(f"{joules_per_byte:.3g}"),
            spool_in_memory=is_in_memory(self.spool.path),
            processor=self.supervisor.gpu.processor,
            **counters.model_dump(include=set(FaultCounters.model_fields)),
        )
