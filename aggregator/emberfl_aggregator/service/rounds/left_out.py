"""The devices whose data a job's model lacks, and why."""

from typing import NamedTuple

from sqlmodel import Session, col, func, select

from emberfl_aggregator.decisions.needs import needs_of, shortfall
from emberfl_aggregator.decisions.rounds import UNDECIDED
from emberfl_aggregator.decisions.task_versions import difference
from emberfl_aggregator.service import paging, queries
from emberfl_aggregator.service.rounds import task_versions
from emberfl_aggregator.store.tables import AssignmentRow, DeviceRow, JobRow, ParticipantRow
from emberfl_shared.wire.protocol import TaskCode
from emberfl_shared.wire.troubles import PAUSE_MEANINGS

MOST_NAMED, MOST_IN_A_SENTENCE = 100, 3
TELLING_ROUNDS = 10  # up to a device's last turn, in which a failure explains its absence
FEW_TURNS = "it has had few turns"
NO_TURN = "it has not had a turn; more rounds or devices_per_round give it one"


class LeftOut(NamedTuple):
    reasons: dict[str, str]
    total: int

    def listed(self) -> str:
        """The first few with their reasons, for a sentence."""
        named = list(self.reasons.items())[:MOST_IN_A_SENTENCE]
        more = f" and {self.total - len(named):,} more" * (self.total > len(named))
        return ", ".join(f"{name} ({why})" for name, why in named) + more

    def sentence(self) -> str:
        return f"; the model lacks the data of {self.listed()}" if self.reasons else ""


def of(session: Session, job: JobRow, now: float) -> LeftOut:
    return LeftOut(**job.left_out) if job.left_out else find(session, job, now)


def find(session: Session, job: JobRow, now: float) -> LeftOut:
    """With no update in the model, or under half as many as is usual.

    Those that were asked come first, as their reasons are the ones to act on.
    """
    taking_part = select(ParticipantRow.device).where(ParticipantRow.job == job.name)
    usual = select(func.avg(ParticipantRow.counted)).where(ParticipantRow.job == job.name)
    too_few = float(session.exec(usual).one() or 0) / 2
    in_model = taking_part.where(
        ParticipantRow.counted > 0, ParticipantRow.counted >= too_few, ~col(ParticipantRow.barred)
    )
    name = col(DeviceRow.name)
    lacking = queries.eligible_for(job).where(name.not_in(in_model))
    first = session.exec(lacking.order_by(name.not_in(taking_part), name).limit(MOST_NAMED)).all()
    devices = queries.devices_named(session, first)
    lately = [col(ParticipantRow.last_round) - back for back in range(TELLING_ROUNDS)]
    its_own = (col(AssignmentRow.job) == job.name) & (
        col(AssignmentRow.device) == ParticipantRow.device
    )
    # An inner join would let SQLite go through all of the job's assignments.
    training = (
        select(AssignmentRow)
        .select_from(ParticipantRow)
        .outerjoin(AssignmentRow, its_own & col(AssignmentRow.round).in_(lately))
        .where(ParticipantRow.job == job.name, col(ParticipantRow.device).in_(first))
    )
    telling_last = (col(AssignmentRow.state) == "failed", col(AssignmentRow.assigned_at))
    latest = {
        a.device: a for a in session.exec(training.order_by(*telling_last)) if a and a.round > 0
    }
    parts = select(ParticipantRow).where(ParticipantRow.job == job.name)
    needs = needs_of(queries.spec_of(job), job.task_needs)
    known = session.exec(parts.where(col(ParticipantRow.device).in_(first))).all()
    asked = {part.device for part in known if part.asked}
    reasons = {
        n: _why(job, needs, devices[n], latest.get(n), now)
        or (FEW_TURNS if n in asked else NO_TURN)
        for n in first
    }
    for part in known:
        if part.barred:
            reasons[part.device] = f"quarantined: {part.standing['reason']}"
        elif part.counted:
            rounds = f"{part.counted} round{'s' * (part.counted > 1)}"
            reasons[part.device] = f"it counted in only {rounds}; {reasons[part.device]}"
    return LeftOut(reasons, paging.count(session, lacking))


def why_unusable(job: JobRow, needs: frozenset[str], device: DeviceRow) -> str | None:
    wanted, held = task_versions.of_job(job), TaskCode(**device.task_codes.get(job.task, {}))
    if device.quarantined or device.drained:
        return f"the operator has {'quarantined' if device.quarantined else 'drained'} it"
    if unable := shortfall(job.task, needs, queries.capabilities_of(device)):
        return unable
    return difference(wanted, held)


def why_away(device: DeviceRow, now: float) -> str | None:
    if device.expected_by < now or not device.run:
        return "it is offline"
    if device.pause:
        return f"paused: {PAUSE_MEANINGS[device.pause]}"
    return None


def _why(
    job: JobRow, needs: frozenset[str], device: DeviceRow, latest: AssignmentRow | None, now: float
) -> str | None:
    if unusable := why_unusable(job, needs, device):
        return unusable
    if latest and (cause := latest.remark or latest.problem):
        return cause
    if away := why_away(device, now):
        return away
    return "its update is on its way" if latest and latest.state in UNDECIDED else None
