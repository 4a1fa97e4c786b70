"""Writes the assignments of the devices that a round has chosen."""

import secrets
from collections.abc import Mapping, Sequence

from sqlmodel import col, func, select, update

from emberfl_aggregator.decisions.kinds import KINDS
from emberfl_aggregator.service import queries
from emberfl_aggregator.service.context import Transaction
from emberfl_aggregator.service.rounds import budgets, planning
from emberfl_aggregator.store.tables import (
    AssignmentRow,
    DeviceRow,
    JobRow,
    OfferRow,
    ParticipantRow,
    RoundRow,
)


def assign(
    tx: Transaction, job: JobRow, row: RoundRow, reasons: Mapping[str, str], *, scores_only: bool
) -> None:
    session, trains = tx.session, KINDS[row.kind].trains
    answer_by = tx.now + tx.heartbeats.silence_allowed(working=True)
    earlier = select(AssignmentRow.device, func.max(AssignmentRow.attempt)).where(
        AssignmentRow.job == job.name, AssignmentRow.round == row.number
    )
    attempts = dict(session.exec(earlier.group_by(col(AssignmentRow.device))).all())
    turns = budgets.planned_turns(session, job, row)
    devices, known = rows_of(tx, job, list(reasons))
    newcomers = [ParticipantRow(job=job.name, device=name) for name in devices if name not in known]
    session.add_all(newcomers)
    session.flush()  # Or planning would look each one up, and write the others out first.
    known |= {row.device: row for row in newcomers}
    for name in reasons:
        device, participant = devices[name], known[name]
        assignment = AssignmentRow(
            id=secrets.token_hex(12),
            job=job.name,
            round=row.number,
            device=name,
            # One that only scores may yet be released, and asked again.
            attempt=0 if scores_only else attempts.get(name, 0) + 1,
            scores_only=scores_only,
            chosen_because=reasons[name][:500],
            turns=turns,
            assigned_at=tx.now,
            moved_at=tx.now,
        )
        device.latest_assignment = assignment.id
        device.expected_by = min(device.expected_by, answer_by)
        if trains:
            participant.last_round = row.number
            participant.asked += not scores_only
        planning.replan(tx, assignment, device)
        session.add(assignment)
    if trains:
        theirs = (col(OfferRow.task) == job.task, col(OfferRow.device).in_(reasons))
        session.exec(update(OfferRow).where(*theirs).values(last_turn_at=tx.now))
    tx.wake.update(reasons)


def rows_of(
    tx: Transaction, job: JobRow, names: Sequence[str]
) -> tuple[dict[str, DeviceRow], dict[str, ParticipantRow]]:
    """By name. A device that is new to the job has none of the second kind."""
    devices: dict[str, DeviceRow] = {}
    known: dict[str, ParticipantRow] = {}
    for start in range(0, len(names), 5000):  # A statement takes only so many values.
        some = names[start : start + 5000]
        devices |= queries.devices_named(tx.session, some)
        taking_part = select(ParticipantRow).where(
            ParticipantRow.job == job.name, col(ParticipantRow.device).in_(some)
        )
        known |= {row.device: row for row in tx.session.exec(taking_part)}
    return devices, known
