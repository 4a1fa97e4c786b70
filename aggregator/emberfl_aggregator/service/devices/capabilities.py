"""Keeps what each agent can do, and takes away the work that it no longer can."""

from collections.abc import Iterable, Mapping

from sqlmodel import col, select

from emberfl_aggregator.decisions.needs import needs_of, shortfall
from emberfl_aggregator.service import queries
from emberfl_aggregator.service.context import Transaction
from emberfl_aggregator.service.rounds import deliveries
from emberfl_aggregator.store.tables import AssignmentRow, DeviceRow, JobRow
from emberfl_shared.views import ENDED
from emberfl_shared.wire.capabilities import FIRST_RELEASE, Capabilities
from emberfl_shared.wire.protocol import CheckIn


def hear(tx: Transaction, heard: Iterable[tuple[DeviceRow, CheckIn]]) -> bool:
    """Whether any job may now use other devices. With no news, this is no query."""
    before: dict[str, Capabilities | None] = {}
    after: dict[str, Capabilities | None] = {}
    for device, message in heard:
        digest = message.capabilities_digest
        if message.capabilities or device.can is None or device.capabilities_digest != digest:
            known = before.setdefault(device.name, queries.capabilities_of(device))
            # Of a digest alone, as after a restore, nothing is known until the orders have asked.
            told = after[device.name] = message.capabilities or (None if digest else FIRST_RELEASE)
            if told and known and told.version != known.version:
                story = f"{device.name} went from emberfl {known.version} to {told.version}"
                tx.tell("version_changed", story, device=device.name)
            _keep(device, told, digest)
    changed = {name: told for name, told in after.items() if told != before[name]}
    return bool(changed) and _reconsider_jobs(tx, before, changed)


def _keep(device: DeviceRow, told: Capabilities | None, digest: str | None) -> None:
    device.capabilities_digest = digest
    device.version = told.version if told else None
    device.can = queries.packed(told.can) if told else None
    device.missing_extras = told.missing_extras if told else {}
    device.limited = bool(told and (told.missing_extras or set(FIRST_RELEASE.can) - set(told.can)))


def _reconsider_jobs(
    tx: Transaction,
    before: Mapping[str, Capabilities | None],
    after: Mapping[str, Capabilities | None],
) -> bool:
    matters = False
    for job in tx.session.exec(select(JobRow).where(col(JobRow.state).not_in(ENDED))).all():
        needs = needs_of(queries.spec_of(job), job.task_needs)
        for name, agent in after.items():
            why = shortfall(job.task, needs, agent)
            matters |= bool(why) != bool(shortfall(job.task, needs, before[name]))
            if why:
                _take_work_away(tx, job, name, why)
    return matters


def _take_work_away(tx: Transaction, job: JobRow, name: str, why: str) -> None:
    """What it has delivered was made by an agent that could, and stays."""
    device = tx.session.get_one(DeviceRow, name)
    own = select(AssignmentRow).where(AssignmentRow.device == name, AssignmentRow.job == job.name)
    for assignment in tx.session.exec(own.where(queries.IS_UNDECIDED)).all():
        error = device.error
        deliveries.fail(tx, assignment, why)
        device.error = error  # It would outlast the upgrade.
