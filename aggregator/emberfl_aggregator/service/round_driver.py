"""Feeds events to the round state machine, and carries out its effects in the same transaction."""

import logging

from sqlmodel import col, select

from emberfl_aggregator.decisions import rounds, schedule
from emberfl_aggregator.service import queries, recruiting
from emberfl_aggregator.service.context import Change
from emberfl_aggregator.store.tables import AssignmentRow, DeviceRow, JobRow, RoundRow

log = logging.getLogger(__name__)

# An open round notes this often that it is being watched. A longer gap, or a negative one,
# means that the aggregator was stopped or its clock was set, and devices are not charged for it.
WATCH_SECONDS = 5.0
OUTAGE_SECONDS = 10.0


def open_next(change: Change, job: JobRow, number: int, base_model: str | None) -> None:
    spec = queries.spec_of(job)
    kind = schedule.kind_of_round(spec, number)
    if kind is None:
        job.state = "finished"
        log.info("job %s finished", job.name)
        return
    rules = schedule.rules_for(spec, kind, len(queries.fleet_of(change.session, job)))
    row = RoundRow(
        job=job.name,
        number=number,
        kind=kind,
        cohort=rules.cohort,
        quorum=rules.quorum,
        deadline=rules.deadline,
        deadline_at=rounds.open_round(rules, change.now).deadline_at,
        opened_at=change.now,
        watched_at=change.now,
        base_model=base_model,
    )
    change.session.add(row)
    drive(change, row, rounds.Tick())


def drive(change: Change, row: RoundRow, event: rounds.Event, *, forgive: bool = False) -> None:
    """With `forgive`, even a short time since the round was last watched is not charged.

    While a job is paused its clock stands still, and it neither recruits nor closes.
    """
    if row.state != "open":
        return
    job = change.session.get_one(JobRow, row.job)
    latest = {a.device: a for a in queries.assignments_in(change.session, row)}
    state = _load(row, latest)
    if job.state == "paused":
        _store(change, row, rounds.apply(state, event, row.watched_at), latest)
        return
    state = rounds.apply(state, _unwatched(row, change.now, forgive_any=forgive), change.now)
    state, effects = rounds.advance(state, event, change.now)
    _store(change, row, state, latest)
    for effect in effects:
        if isinstance(effect, rounds.Close):
            _close(change, row, effect, latest)
        elif recruits := recruiting.choose(change, job, row, effect):
            state, _ = rounds.advance(state, rounds.Recruited(recruits), change.now)
            latest |= recruiting.assign(change, job, row, recruits, latest)
            _store(change, row, state, latest)


def sweep(change: Change, *, forgive: bool = False) -> None:
    """Give every open round a tick, the one that has waited longest first."""
    for row in _running_rounds(change):
        working = (
            select(AssignmentRow)
            .where(AssignmentRow.job == row.job, AssignmentRow.round == row.number)
            .where(AssignmentRow.state == "working")
        )
        unheard = working.join(DeviceRow).where(DeviceRow.expected_by < change.now)
        silent = [assignment.device for assignment in change.session.exec(unheard)]
        if row.overtime:
            silent += [a.device for a in change.session.exec(working).all() if stuck(change, a)]
        drive(change, row, rounds.Tick(silent), forgive=forgive)


def stuck(change: Change, assignment: AssignmentRow) -> bool:
    """A hung trainer must not hold up for ever a round that needs someone in its place."""
    row = queries.round_of(change.session, assignment)
    known = queries.participant_in(change.session, assignment.job, assignment.device)
    still = change.now - assignment.moved_at
    return row.overtime and schedule.is_stuck(still, row.deadline, known.step_seconds)


def relax(change: Change, row: RoundRow) -> None:
    """If the operator has lowered the quorum or shrunk the fleet, an open round need not wait."""
    job = change.session.get_one(JobRow, row.job)
    fleet_size = len(queries.fleet_of(change.session, job))
    row.quorum = min(
        row.quorum, schedule.rules_for(queries.spec_of(job), row.kind, fleet_size).quorum
    )
    drive(change, row, rounds.Tick())


def fail_job(change: Change, row: RoundRow, why: str) -> None:
    job = change.session.get_one(JobRow, row.job)
    job.state, job.reason = "failed", why
    drop(change, row, why)


def drop(change: Change, row: RoundRow, why: str) -> None:
    """End a round with no new model."""
    row.state, row.reason, row.closed_at = "dropped", why, change.now
    for assignment in queries.assignments_in(change.session, row):
        if assignment.state in rounds.UNDECIDED:
            _miss(change, assignment, why)
    change.chores = True


def _running_rounds(change: Change) -> list[RoundRow]:
    query = select(RoundRow).join(JobRow).where(RoundRow.state == "open", JobRow.state == "running")
    return list(change.session.exec(query.order_by(col(RoundRow.opened_at))))


def _unwatched(row: RoundRow, now: float, *, forgive_any: bool) -> rounds.Outage:
    gap = now - row.watched_at
    if forgive_any or not 0 <= gap < WATCH_SECONDS:
        row.watched_at = now
    return rounds.Outage(gap if forgive_any or not 0 <= gap < OUTAGE_SECONDS else 0)


def _load(row: RoundRow, latest: dict[str, AssignmentRow]) -> rounds.Round:
    places: dict[str, rounds.PlaceState] = {
        device: "failed" if assignment.state == "missed" else assignment.state
        for device, assignment in latest.items()
    }
    rules = rounds.Rules(row.cohort, row.quorum, row.deadline)
    return rounds.Round(rules, row.deadline_at, places, row.overtime)


def _store(
    change: Change, row: RoundRow, state: rounds.Round, latest: dict[str, AssignmentRow]
) -> None:
    row.deadline_at, row.overtime = state.deadline_at, state.overtime
    row.reason = rounds.describe(state)
    for device, place in state.places.items():
        assignment = latest[device]
        if assignment.state in rounds.UNDECIDED and assignment.state != place:
            assignment.state = place
            if place not in rounds.UNDECIDED:
                assignment.ended_at = change.now


def _close(
    change: Change, row: RoundRow, close: rounds.Close, latest: dict[str, AssignmentRow]
) -> None:
    row.state, row.reason = "averaging", close.reason
    for device in close.missed:
        assignment = latest[device]
        how = "went silent" if assignment.state == "silent" else "missed the deadline"
        cause = f" ({assignment.problem})" if assignment.problem else ""
        _miss(change, assignment, f"{how} at step {assignment.step}{cause}")
    change.chores = True


def _miss(change: Change, assignment: AssignmentRow, why: str) -> None:
    assignment.state, assignment.problem, assignment.ended_at = "missed", why, change.now
    change.wake.add(assignment.device)
