"""Keeps what devices say of their privacy budgets. Only they can enforce them."""

from sqlmodel import Session, col, select
from sqlmodel.sql.expression import SelectOfScalar

from emberfl_aggregator.decisions import budgets, program
from emberfl_aggregator.decisions.kinds import KINDS
from emberfl_aggregator.service import paging, queries
from emberfl_aggregator.service.context import Transaction
from emberfl_aggregator.service.rounds import runs
from emberfl_aggregator.store.tables import (
    AssignmentRow,
    DeviceRow,
    JobRow,
    ParticipantRow,
    RoundRow,
)
from emberfl_shared.display.privacy import OWNERS_REFUSALS
from emberfl_shared.wire.privacy import Spent

# These lie in the task's code, which is the same on every device.
UNFIT = ("private_batch_norm", "private_loss", "private_task")


def is_untrained(job: JobRow) -> bool:
    """Once a device has trained it on a budget, no other may fail the job by calling it unfit."""
    return bool(queries.spec_of(job).privacy.epsilon) and not job.epsilon_spent


def covers(job: JobRow, row: RoundRow) -> bool:
    """Whether that round trains on a budget."""
    return bool(job.spec.get("privacy", {}).get("epsilon")) and KINDS[row.kind].trains


def planned_turns(session: Session, job: JobRow, row: RoundRow) -> int | None:
    if not covers(job, row):
        return None
    willing = queries.usable_by(job).where(col(DeviceRow.name).not_in(_refusing(job)))
    size = paging.count(session, willing) if job.roster is None else len(job.roster)
    rounds = queries.last_round_of(job) - job.rounds_before
    return budgets.planned_turns(rounds, row.cohort + max(row.spares, 0), size)


def spent_devices(session: Session, job: JobRow) -> set[str]:
    if not job.epsilon_spent:
        return set()
    own = select(ParticipantRow.device).where(ParticipantRow.job == job.name)
    return set(session.exec(own.where(ParticipantRow.budget_spent)))


def hear(tx: Transaction, assignment: AssignmentRow, spent: Spent | None) -> None:
    """None stands for a refusal to spend any more, which does not say how much is gone."""
    job = tx.session.get_one(JobRow, assignment.job)
    if epsilon := queries.spec_of(job).privacy.epsilon:
        spent = spent or Spent(epsilon=epsilon, exhausted=True)
        job.epsilon_spent = max(job.epsilon_spent, spent.epsilon)
        in_run = spent.epsilon if spent.in_run is None else spent.in_run
        job.epsilon_spent_in_run = max(job.epsilon_spent_in_run, in_run)
        participant = queries.participant_in(tx.session, job.name, assignment.device)
        participant.budget_spent |= spent.exhausted


def cannot_reach_quorum(tx: Transaction, job: JobRow, row: RoundRow) -> bool:
    """Whether the open round could only wait for devices that have nothing left to spend."""
    if not covers(job, row) or queries.undecided_in(tx.session, job.name):
        return False
    counted = {a.device for a in queries.counted_in(tx.session, job.name, row.number)}
    return _remaining(tx, job, row, counted).too_few_for(row.quorum)


def end_training_if_spent(tx: Transaction, job: JobRow, row: RoundRow) -> None:
    """As `row` closes."""
    if covers(job, row) and not (job.upstream or queries.undecided_in(tx.session, job.name)):
        spec, late = queries.spec_of(job), queries.counted_in(tx.session, job.name, row.number + 1)
        remaining = _remaining(tx, job, row, {assignment.device for assignment in late})
        if remaining.too_few_for(max(spec.quorum or 1, spec.least_updates)):
            end_training(tx, job, row)


def end_training(tx: Transaction, job: JobRow, last: RoundRow) -> None:
    spec = queries.spec_of(job)
    if not program.has_finished_training(spec, last.number + 1):
        runs.set_last_round(job, last.number)
        story = f"its privacy budget is spent, after {last.number} of {spec.rounds} rounds"
        tx.tell("notice", f"job {job.name}: {story}", job=job.name, number=last.number)


def _remaining(
    tx: Transaction, job: JobRow, row: RoundRow, delivered: set[str]
) -> budgets.Remaining:
    if not (spent := spent_devices(tx.session, job)):
        return budgets.Remaining(0, 0, 0)
    refusing = set(tx.session.exec(_refusing(job)))
    able = set(queries.fleet_of(tx.session, job)) - spent - refusing | delivered
    lately = queries.usable_by(job).where(
        col(DeviceRow.expected_by) >= tx.now - row.deadline,
        col(DeviceRow.name).not_in(_failed(job, budgets.LASTING_FAILURES)),
    )
    present = able.intersection(tx.session.exec(lately)) | delivered
    return budgets.Remaining(len(present), len(able - present), len(spent))


def _failed(job: JobRow, times: int) -> SelectOfScalar[str]:
    return select(ParticipantRow.device).where(
        ParticipantRow.job == job.name, ParticipantRow.failures_in_a_row >= times
    )


def _refusing(job: JobRow) -> SelectOfScalar[str]:
    """The devices whose owners turned their latest turn down."""
    refused = select(AssignmentRow.id).where(
        AssignmentRow.job == job.name,
        AssignmentRow.round == ParticipantRow.last_round,
        AssignmentRow.device == ParticipantRow.device,
        col(AssignmentRow.problem).in_(OWNERS_REFUSALS),
    )
    return _failed(job, 1).where(refused.exists())
