"""How jobs stand: one word, the reason, and the time left. Every view takes them from here."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from sqlalchemy import select as select_columns
from sqlmodel import Session, case, col, func, select

from emberfl_aggregator.decisions import (
    advice,
    program,
    rounds,
    run_times,
    schedule,
    time_left,
    waiting,
)
from emberfl_aggregator.decisions.kinds import KINDS
from emberfl_aggregator.decisions.orchestration import driver
from emberfl_aggregator.service import paging, queries
from emberfl_aggregator.service.context import Aggregator, Transaction
from emberfl_aggregator.service.rounds import left_out, masked_rounds, round_clock, unable
from emberfl_aggregator.service.rounds.stored_job import StoredJob
from emberfl_aggregator.service.views import privacy_views
from emberfl_aggregator.store.tables import (
    AssignmentRow,
    DeviceRow,
    JobRow,
    ParticipantRow,
    RoundRow,
)
from emberfl_shared.views import JobStatus

NAMED_PROBLEMS = 3


@dataclass(frozen=True)
class _Running:
    status: JobStatus
    reason: str
    course: time_left.Course


class Progress:
    """At one instant. Jobs share devices, so one job's time left depends on all that run."""

    def __init__(self, aggregator: Aggregator, session: Session) -> None:
        self.session, self.now = session, aggregator.clock()
        self.heard_until = aggregator.outage.heard_until(self.now)
        self._outage = aggregator.outage.cause()
        self.reading = Transaction(session, self.now, aggregator.heartbeats, aggregator.replica)

    def status(self, job: JobRow) -> JobStatus:
        if job.state != "running":
            return job.state
        return "resting" if job.resting else self._running[job.name].status

    def reason(self, job: JobRow, done: int) -> str:
        if job.state == "running":
            return _rest(job) if job.resting else self._running[job.name].reason
        reason = job.reason or f"{job.state} after {done} round{'s' * (done != 1)}"
        latest = queries.latest_round(self.session, job.name)
        after_training = program.has_finished_training(queries.spec_of(job), latest.number)
        if job.state == "finished" and after_training and not latest.updates:
            reason += "; no device was in time to score the last model"
        return reason + (left_out.LeftOut(**job.left_out).sentence() if job.left_out else "")

    def seconds_left(self, job: JobRow) -> float | None:
        if self.status(job) in ("running", "waiting"):
            moving = {n: it.course for n, it in self._running.items() if it.status != "stalled"}
            return time_left.estimate(moving.pop(job.name), list(moving.values()))
        return None

    def clock_of(self, job: JobRow, row: RoundRow) -> float:
        """The instant up to which a round's time has run."""
        unwatched = self.now - row.watched_at > round_clock.OUTAGE_SECONDS
        stands = row.state == "open" and (job.state == "paused" or (self._outage and unwatched))
        return row.closed_at or (row.watched_at if stands else self.now)

    def seconds_of(self, job: JobRow, row: RoundRow) -> float:
        return max(self.clock_of(job, row) - row.opened_at - row.stood_still, 0)

    def deadline_of(self, job: JobRow, row: RoundRow) -> float:
        """An open round's, or else when the slow devices that it waits for should be done."""
        state = rounds.Round(rounds.Rules(row.cohort, row.quorum, row.deadline), row.deadline_at)
        due = driver.due_waits(StoredJob(self.reading, job, row), state)
        every = (*due, *(rounds.Wait(*wait) for wait in row.awaited))
        ends = [wait.until for wait in every if wait.because == "off"]
        # Each step renews the wait for a device that is at work, here or on another job.
        if job.spec["deadline"] == "auto":
            moving = {wait.device for wait in every if wait.because != "off"}
            finish = col(AssignmentRow.moved_at) + col(AssignmentRow.work_left)
            slow = select(AssignmentRow.device, finish).where(
                AssignmentRow.state == "working", finish > row.deadline_at
            )
            ends += [at for device, at in self.session.exec(slow) if device in moving]
        return max([row.deadline_at, *ends])

    @cached_property
    def _running(self) -> dict[str, _Running]:
        at_work = select(JobRow).where(JobRow.state == "running", ~col(JobRow.resting))
        return {job.name: self._look_at(job) for job in self.session.exec(at_work).all()}

    def _look_at(self, job: JobRow) -> _Running:
        session, now, row = self.session, self.now, queries.latest_round(self.session, job.name)
        here = (col(DeviceRow.expected_by) >= self.heard_until) & col(DeviceRow.pause).is_(None)
        usable = queries.usable_by(job)
        is_gone = col(DeviceRow.expected_by) < self.heard_until
        in_one_pass = usable.with_only_columns(
            func.aggregate_strings(case((here, DeviceRow.name)), " "),
            func.max(case((is_gone, DeviceRow.last_seen))),
        )
        names, last_gone = session.connection().execute(in_one_pass).one()
        online = frozenset((names or "").split())
        work = _work_for(session, row)
        delivered = {a.device for a in work if a.counted_in == row.number}
        unfinished = [a for a in work if a.state in rounds.UNDECIDED]
        busy = [a for a in unfinished if a.state == "working" and not a.problem and _is_fit(a)]
        able = delivered | {a.device for a in busy}
        if job.roster is None:  # Any other device may yet be asked, once other jobs let it go.
            failing = select(ParticipantRow.device).where(
                ParticipantRow.job == job.name, ParticipantRow.failures_in_a_row > 0
            )
            able |= online.difference(session.exec(failing), (a.device for a in unfinished))
        is_open = row.state == "open"
        short = is_open and len(able) < row.quorum
        unswept = is_open and now > max(
            row.deadline_at, row.watched_at + round_clock.OUTAGE_SECONDS
        )
        awaited = {because for _, because, until, *_ in row.awaited if until > now}
        held_up = is_open and (len(busy) < len(unfinished) or "off" in awaited)
        queued = is_open and "busy" in awaited

        status: JobStatus = "waiting" if held_up and not (busy or queued) else "running"
        absent = privacy_views.absent_key_holders(session, row, self.heard_until)
        cannot_unmask = absent or masked_rounds.lacks_terms(row)
        if short or unswept or cannot_unmask or row.trouble or self._outage:
            status = "stalled"
        reason = row.trouble or self._outage or row.reason + _causes(row, work, delivered)
        reason += "".join(f"; {holder} is offline" for holder in absent)
        reason += _withheld(session, job, row) if short else ""

        age, spec = self.seconds_of(job, row), queries.spec_of(job)
        # Its work began in earnest when the last of its devices was free.
        began = max((a.assigned_at for a in work if a.round == row.number), default=row.opened_at)
        course = time_left.Course(
            pace=self._pace(job, row, len(online)),
            rounds=0 if spec.only else max(spec.rounds + 1 - max(row.number, 1), 0),
            evaluates=spec.final_evaluation,
            fleet=online,
            cohort=row.cohort,
            age=age,
            worked=None if queued else min(now - began, age),
            held_up=held_up,
            patience=max(self.deadline_of(job, row) - now, row.deadline * (now > row.deadline_at)),
            absence=max((last_gone or 0) + row.deadline - now, 0),
        )
        if job.upstream and row.state in ("closed", "dropped"):
            return _Running("waiting", "waiting for the upstream", course)
        stage = KINDS[row.kind].title or f"round {row.number}"
        return _Running(status, f"{stage}: {reason}", course)

    def _pace(self, job: JobRow, latest: RoundRow, online: int) -> time_left.Bounds | None:
        recent = [row for row in recent_rounds(self.session, job) if row.updates]
        if not recent or time_left.has_just_gained_spares([r.spares for r in (latest, *recent)]):
            return None
        is_here = col(DeviceRow.expected_by) >= self.heard_until
        measured = select(ParticipantRow.work_seconds).join(DeviceRow)
        measured = measured.where(ParticipantRow.job == job.name, is_here, queries.IS_USABLE)
        speeds = [s for s in self.session.connection().scalars(measured).all() if s]
        spec, typical, slowest = queries.spec_of(job), schedule.typical(speeds), 0.0
        if time_left.may_gain_spares(spec, latest.cohort, len(speeds), online):
            return None
        if waiting.waits_for_slow(spec, latest.number, latest.number):
            slowest = max(speeds, default=0) * min(latest.cohort / max(online, 1), 1)

        end = case(
            (col(AssignmentRow.ended_at) < RoundRow.closed_at, AssignmentRow.ended_at),
            else_=RoundRow.closed_at,
        )
        length = end - col(AssignmentRow.assigned_at)
        in_time = col(AssignmentRow.counted_in) == AssignmentRow.round
        stays = is_here & queries.IS_USABLE
        longest = (
            select_columns(
                col(AssignmentRow.round),
                func.max(case((in_time & stays, length))),
                func.max(case((in_time & ~stays, None), else_=length)),
                func.max(end),
            )
            .join(DeviceRow)
            .join(
                RoundRow,
                (col(RoundRow.job) == job.name) & (col(RoundRow.number) == AssignmentRow.round),
            )
            .where(col(AssignmentRow.job) == job.name, ~col(AssignmentRow.scores_only))
            .where(col(AssignmentRow.round).in_([row.number for row in recent]))
            .group_by(col(AssignmentRow.round))
        )
        found = {number: rest for number, *rest in self.session.connection().execute(longest)}
        past = []
        for row in recent:
            work, whole, last_end = found.get(row.number, (None, 0, 0))
            if work is not None and row.closed_at:
                work = max(work - row.stood_still, min(work, typical or 0))
                work += max(row.closed_at - row.watched_at, 0)  # Averaging began then.
                whole += row.closed_at - last_end - row.stood_still
                past.append(time_left.Took(work, max(whole, work)))
        return time_left.pace(past, typical, slowest)


def recent_rounds(session: Session, job: JobRow) -> Sequence[RoundRow]:
    newest = queries.trained_rounds(job.name).order_by(col(RoundRow.number).desc())
    return session.exec(newest.limit(advice.RECENT_ROUNDS)).all()


def _rest(job: JobRow) -> str:
    if job.upstream:
        return "waiting for the upstream's next run"
    due = run_times.local_time(job.spec["every"], job.next_run_at or 0)
    start = f", from the model of round {job.restart_round}" * bool(job.restart_round)
    return f"run {job.runs_done} is done; the next begins on {due}{start}"


def _work_for(session: Session, row: RoundRow) -> list[Any]:
    """The round's own assignments, and earlier ones that count in it or still may."""
    shown = ("device", "round", "state", "problem", "counted_in", "assigned_at", "step")
    query = (
        select_columns(*(getattr(AssignmentRow, name) for name in shown))
        .add_columns(col(ParticipantRow.failures_in_a_row))
        .join(ParticipantRow, col(ParticipantRow.device) == AssignmentRow.device)
        .where(col(AssignmentRow.job) == row.job, col(ParticipantRow.job) == row.job)
        .where(~col(AssignmentRow.scores_only))
        .order_by(col(AssignmentRow.device), col(AssignmentRow.attempt))
    )
    # Each part has an index of its own, and `+ 0` keeps SQLite from taking that of the rounds.
    own = query.where(col(AssignmentRow.round) == row.number)
    earlier = query.where(col(AssignmentRow.round) + 0 < row.number)
    parts = (
        own,
        earlier.where(queries.IS_UNDECIDED),
        earlier.where(col(AssignmentRow.counted_in) == row.number),
    )
    return [a for part in parts for a in session.connection().execute(part)]


def _is_fit(work: Any) -> bool:
    """A device that has failed twice has to take a step before it is relied on again."""
    return bool(work.step or work.failures_in_a_row < 2)


def _causes(row: RoundRow, work: list[Any], delivered: set[str]) -> str:
    late = sum(a.round < row.number and a.state == "working" for a in work)
    problems = {a.device: a.problem for a in work if a.problem and a.device not in delivered}
    named = list(problems.items())[:NAMED_PROBLEMS]
    return f"; {late} still at work on earlier rounds" * bool(late) + "".join(
        f"; {device}: {problem}" for device, problem in named
    )


def _withheld(session: Session, job: JobRow, row: RoundRow) -> str:
    """What keeps devices from a job that is short of them, apart from their being off."""
    eligible = queries.eligible_for(job)
    everyone = paging.count(session, eligible)
    allowed = paging.count(session, eligible.where(queries.IS_USABLE))
    spec = queries.spec_of(job)
    able = paging.count(
        session, eligible.where(queries.IS_USABLE, queries.is_able(spec, job.task_needs))
    )
    recoded = able - len(queries.fleet_of(session, job, barred_too=True))
    out = everyone - len(queries.fleet_of(session, job)) - recoded - (allowed - able)
    causes = (
        everyone < row.quorum and f"the job has only {everyone}: lower its quorum, or add devices",
        out and f"{out} quarantined or drained",
        allowed > able and f"it cannot use {unable.named(session, spec, job.task_needs)}",
        recoded
        and (
            f"{recoded} with another version or other code of the task: put the job's back, or "
            f'go on in a new job with initial_weights = "job:{job.name}"'
        ),
    )
    return "".join(f"; {cause}" for cause in causes if cause)
