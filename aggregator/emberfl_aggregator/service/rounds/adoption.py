"""A running job takes up a published version of its task."""

from collections.abc import Iterable
from typing import NamedTuple

from sqlalchemy import ColumnElement
from sqlmodel import Session, col, func, select, update

from emberfl_aggregator.decisions import publishing
from emberfl_aggregator.decisions.kinds import KINDS
from emberfl_aggregator.decisions.kinds.base import FleetFacts
from emberfl_aggregator.decisions.task_versions import most_common
from emberfl_aggregator.service import paging, queries
from emberfl_aggregator.service.context import Transaction
from emberfl_aggregator.service.rounds.stored_fleet import StoredFleet
from emberfl_aggregator.store.tables import (
    AssignmentRow,
    DeviceRow,
    JobRow,
    ParticipantRow,
    PublicationRow,
    RoundRow,
)
from emberfl_shared.wire.protocol import TaskCode
from emberfl_shared.wire.publications import rank
from emberfl_shared.wire.troubles import ERROR_MEANINGS


class Readiness(NamedTuple):
    code: TaskCode | None  # that most of the version's devices have
    obstacle: str | None


def code_of(job: JobRow) -> publishing.JobCode:
    named = job.spec.get("task_version") is not None
    return publishing.JobCode(job.name, job.task_version, job.layout_sha256, named)


def ready(tx: Transaction, job: JobRow, row: RoundRow) -> TaskCode | None:
    """The highest version that the job can adopt now."""
    return _first_ready(tx, job, row, _newer(tx.session, job))


def ready_if_stuck(tx: Transaction, job: JobRow, row: RoundRow) -> TaskCode | None:
    """A round that its present code keeps from closing cannot wait for the next one's start."""
    newer = _newer(tx.session, job)
    return _first_ready(tx, job, row, newer) if newer and _is_stuck(tx.session, job, row) else None


def adopt(tx: Transaction, job: JobRow, row: RoundRow, code: TaskCode) -> None:
    """From this round on. Late work for an earlier one keeps that round's code."""
    unrecorded = (col(RoundRow.job) == job.name, col(RoundRow.task_version).is_(None))
    earlier = update(RoundRow).where(*unrecorded)
    tx.session.exec(earlier.values(task_version=job.task_version, task_digest=job.task_digest))
    job.task_version = row.task_version = code.version
    job.task_digest = row.task_digest = code.digest
    job.task_needs = sorted(code.needs)
    own = update(ParticipantRow).where(col(ParticipantRow.job) == job.name)
    tx.session.exec(own.values(rests_until=0, failures_in_a_row=0))
    story = f"job {job.name} runs version {code.version} of {job.task} from round {row.number}"
    tx.tell("task_adopted", story, job=job.name, number=row.number)


def readiness(tx: Transaction, job: JobRow, row: RoundRow, version: str) -> Readiness:
    session, spec, wanted = tx.session, queries.spec_of(job), code_of(job)
    fleet, train = StoredFleet(tx, job, lambda: row), KINDS["train"]
    size = fleet.size(train)
    # A reproducible job draws its devices by the seed, so it needs them all.
    needed = size if job.roster is not None else train.rules(spec, FleetFacts(size)).quorum
    set_aside = select(ParticipantRow.device).where(
        ParticipantRow.job == job.name, col(ParticipantRow.barred) | ParticipantRow.budget_spent
    )
    holders = queries.eligible_for(job).where(
        queries.IS_USABLE,
        DeviceRow.expected_by >= tx.now,
        col(DeviceRow.name).not_in(set_aside),
        col(DeviceRow.task_codes)[(job.task, "version")].as_string() == version,
    )
    told = select(DeviceRow.name, DeviceRow.task_codes, DeviceRow.trials)
    found = {
        name: (
            TaskCode(**codes[job.task] | {"kept": ()}),
            trials.get(job.task, {}).get(version, {}).get(wanted.key),
        )
        for name, codes, trials in session.exec(told.where(col(DeviceRow.name).in_(holders)))
    }
    code = most_common(code for code, verdict in found.values() if verdict)
    if code and spec.is_gated and not code.validates:
        return Readiness(
            code, f"version {version} has no validation_dataset, which if_better needs"
        )
    able = session.exec(holders.where(queries.is_able(spec, code.needs))) if code else ()
    verdicts = [found[name][1] for name in able if code and found[name][0].digest == code.digest]
    return Readiness(code, publishing.obstacle(wanted, version, verdicts, max(needed, 1)))


def _newer(session: Session, job: JobRow) -> list[str]:
    if job.upstream:  # The upstream says which version runs.
        return []
    published = session.exec(select(PublicationRow.version).where(PublicationRow.task == job.task))
    return sorted(filter(code_of(job).may_adopt, set(published)), key=rank, reverse=True)


def _first_ready(
    tx: Transaction, job: JobRow, row: RoundRow, versions: Iterable[str]
) -> TaskCode | None:
    found = (readiness(tx, job, row, version) for version in versions)
    return next((code for code, obstacle in found if obstacle is None), None)


def _is_stuck(session: Session, job: JobRow, row: RoundRow) -> bool:
    def devices(*conditions: ColumnElement[bool]) -> int:
        count = select(func.count(func.distinct(AssignmentRow.device)))
        own = count.where(AssignmentRow.job == job.name, ~col(AssignmentRow.scores_only))
        return session.exec(own.where(*conditions)).one()

    state = col(AssignmentRow.state)
    has_error = func.coalesce(AssignmentRow.problem, "").in_(list(ERROR_MEANINGS.values()))
    # A device that is off has until the deadline to come back to its checkpoint.
    under_way = state == "working" if row.overtime else queries.IS_UNDECIDED
    failed = select(AssignmentRow.device).where(
        AssignmentRow.job == job.name, AssignmentRow.round == row.number, state == "failed"
    )
    # One that has failed before gives hope only once it has got somewhere.
    gets_on = col(AssignmentRow.device).not_in(failed) | (col(AssignmentRow.saved_step) > 0)
    hopeful = devices(under_way, ~has_error, gets_on) + devices(
        col(AssignmentRow.counted_in) == row.number
    )
    if hopeful >= row.quorum:
        return False
    failing = devices(col(AssignmentRow.round) == row.number, has_error)
    usable = paging.count(session, queries.usable_by(job))
    return publishing.is_stuck(row.quorum, hopeful, failing, usable)
