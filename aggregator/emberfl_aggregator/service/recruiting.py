"""Fills a round's free places with assignments."""

import secrets
from collections.abc import Mapping

from sqlmodel import col, select

from emberfl_aggregator.decisions import rounds, selection
from emberfl_aggregator.service import planning, queries
from emberfl_aggregator.service.context import Change
from emberfl_aggregator.store.tables import (
    AssignmentRow,
    DeviceRow,
    JobRow,
    OfferRow,
    ParticipantRow,
    RoundRow,
)


def choose(change: Change, job: JobRow, row: RoundRow, need: rounds.Recruit) -> list[str]:
    spec = queries.spec_of(job)
    resting = select(ParticipantRow.device).where(
        ParticipantRow.job == job.name, ParticipantRow.rests_until > change.now
    )
    candidates = (
        select(DeviceRow.name)
        .join(OfferRow)
        .where(OfferRow.task == spec.task, queries.IS_USABLE, col(DeviceRow.name).not_in(resting))
    )
    if job.roster is not None:
        # Whether a device is online or busy is a matter of timing, so it is not asked.
        roster = queries.fleet_of(change.session, job)
        cohort = set(selection.draw(roster, row.cohort, spec.seed, row.number)) - need.exclude
        return sorted(cohort.intersection(change.session.exec(candidates)))
    busy = select(AssignmentRow.device).join(JobRow).where(queries.IS_UNDECIDED)
    available = candidates.where(
        DeviceRow.expected_by >= change.now,
        col(DeviceRow.pause).is_(None),
        col(DeviceRow.name).not_in(busy.where(JobRow.state == "running")),
    )
    free = set(change.session.exec(available)) - need.exclude
    return selection.draw(free, need.count, spec.seed, row.number)


def assign(
    change: Change,
    job: JobRow,
    row: RoundRow,
    devices: list[str],
    earlier: Mapping[str, AssignmentRow],
) -> dict[str, AssignmentRow]:
    assignments = {}
    answer_by = change.now + change.pace.silence_allowed(working=True)
    for name in devices:
        assignment = assignments[name] = AssignmentRow(
            id=secrets.token_hex(12),
            job=job.name,
            round=row.number,
            device=name,
            attempt=earlier[name].attempt + 1 if name in earlier else 1,
            assigned_at=change.now,
            moved_at=change.now,
        )
        device = change.session.get_one(DeviceRow, name)
        device.latest_assignment = assignment.id
        device.expected_by = min(device.expected_by, answer_by)
        planning.replan(change, assignment, device)
        change.session.add(assignment)
    change.wake.update(devices)
    return assignments
