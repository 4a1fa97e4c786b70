"""Fills a round's free places with assignments."""

import secrets
from collections.abc import Mapping

from sqlmodel import col, select

from emberfl_aggregator.decisions import candidates, rounds, schedule, selection
from emberfl_aggregator.service import learning, planning, queries
from emberfl_aggregator.service.context import Change
from emberfl_aggregator.store.tables import (
    AssignmentRow,
    DeviceRow,
    JobRow,
    ParticipantRow,
    RoundRow,
)


def choose(change: Change, job: JobRow, row: RoundRow, need: rounds.Recruit) -> dict[str, str]:
    """Devices, each with the reason for asking it."""
    spec, session = queries.spec_of(job), change.session
    resting = select(ParticipantRow.device).where(
        ParticipantRow.job == job.name,
        ParticipantRow.rests_until > change.now,
        ParticipantRow.rests_until <= change.now + schedule.LONGEST_REST,  # The clock may go back.
    )
    willing = queries.usable_by(job).where(col(DeviceRow.name).not_in(resting))
    if job.roster is not None:
        # Whether a device is online or busy is a matter of timing, so it is not asked.
        roster = queries.fleet_of(session, job)
        cohort = set(selection.draw(roster, row.cohort, spec.seed, row.number)) - need.exclude
        return dict.fromkeys(
            sorted(cohort.intersection(session.exec(willing))), "drawn by the seed"
        )
    busy = select(AssignmentRow.device).join(JobRow).where(queries.IS_UNDECIDED)
    available = willing.where(
        DeviceRow.expected_by >= change.now,
        col(DeviceRow.pause).is_(None),
        col(DeviceRow.name).not_in(busy.where(JobRow.state == "running")),
    )
    free = set(session.exec(available)) - need.exclude
    if row.kind != "train" or spec.selection_rule == "random":
        drawn = selection.draw(free, need.count, spec.seed, row.number)
        return dict.fromkeys(drawn, "drawn at random")
    if len(free) <= need.count:
        return dict.fromkeys(sorted(free), selection.ALL_NEEDED)
    return _weighed(change, job, row, free, need.count)


def assign(
    change: Change,
    job: JobRow,
    row: RoundRow,
    reasons: Mapping[str, str],
    earlier: Mapping[str, str],
) -> None:
    """`earlier` has the ids of the round's other assignments, by device."""
    session = change.session
    answer_by = change.now + change.pace.silence_allowed(working=True)
    for device, participant in _rows(change, job, list(reasons)):
        name = device.name
        assignment = AssignmentRow(
            id=secrets.token_hex(12),
            job=job.name,
            round=row.number,
            device=name,
            attempt=session.get_one(AssignmentRow, earlier[name]).attempt + 1
            if name in earlier
            else 1,
            chosen_because=reasons[name][:500],
            assigned_at=change.now,
            moved_at=change.now,
        )
        device.latest_assignment = assignment.id
        device.expected_by = min(device.expected_by, answer_by)
        session.add(participant)
        if row.kind == "train":
            participant.last_round, participant.asked = row.number, participant.asked + 1
        planning.replan(change, assignment, device)
        session.add(assignment)
    change.wake.update(reasons)


def _weighed(
    change: Change, job: JobRow, row: RoundRow, free: set[str], count: int
) -> dict[str, str]:
    spec = queries.spec_of(job).with_deadline(row.deadline)
    fleet_size = len(queries.fleet_of(change.session, job))
    size = selection.shortlist_size(spec, count, fleet_size)
    shortlist = [
        candidates.candidate(
            spec,
            device.name,
            participant,
            planning.costs_of(job, device, participant),
            learning.risk_of(change, device),
            row.number,
            max(row.deadline_at - change.now, 0) or row.deadline,
        )
        for device, participant in _rows(
            change, job, selection.draw(free, size, spec.seed, row.number)
        )
    ]
    request = selection.Request(shortlist, count, row.number, spec.seed, row.cohort, fleet_size)
    return selection.choose(spec, request)


def _rows(change: Change, job: JobRow, names: list[str]) -> list[tuple[DeviceRow, ParticipantRow]]:
    """In the order of `names`. A device that is new to the job gets a row that is not yet added."""
    devices: dict[str, DeviceRow] = {}
    known: dict[str, ParticipantRow] = {}
    for start in range(0, len(names), 5000):  # A statement takes only so many values.
        some = names[start : start + 5000]
        devices |= queries.devices_named(change.session, some)
        taking_part = select(ParticipantRow).where(
            ParticipantRow.job == job.name, col(ParticipantRow.device).in_(some)
        )
        known |= {row.device: row for row in change.session.exec(taking_part)}
    return [(devices[n], known.get(n) or ParticipantRow(job=job.name, device=n)) for n in names]
