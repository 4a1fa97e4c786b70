"""The operator's view of jobs and their rounds."""

from collections import defaultdict
from datetime import datetime, timezone

from sqlmodel import Session, col, select

from emberfl_aggregator.decisions.rounds import UNDECIDED
from emberfl_aggregator.service import queries
from emberfl_aggregator.service.context import Aggregator
from emberfl_aggregator.store.tables import AssignmentRow, JobRow, RoundRow
from emberfl_shared.views import ENDED, JobSummary, JobView, RoundView


def list_jobs(aggregator: Aggregator) -> list[JobSummary]:
    with aggregator.database.read() as session:
        jobs = session.exec(select(JobRow).order_by(col(JobRow.submitted_at))).all()
        return [_summary(session, job) for job in jobs]


def show_job(aggregator: Aggregator, name: str, after: int = 0) -> JobView:
    """Only rounds numbered above `after` are listed, so that following a long job stays cheap."""
    now = aggregator.clock()
    with aggregator.database.read() as session:
        job = queries.job_named(session, name)
        latest = queries.latest_round(session, name)
        first = min(after + 1, latest.number)
        by_round = defaultdict(list)
        for assignment in session.exec(
            select(AssignmentRow)
            .where(AssignmentRow.job == name, AssignmentRow.round >= first)
            .order_by(col(AssignmentRow.round), AssignmentRow.device, col(AssignmentRow.attempt))
        ):
            by_round[assignment.round].append(assignment)
        trained = select(RoundRow).where(
            RoundRow.job == name, RoundRow.kind == "train", RoundRow.state == "closed"
        )
        closed = session.exec(trained.where(RoundRow.number > after).order_by(col(RoundRow.number)))
        rounds = [_round_view(row, by_round[row.number], now) for row in closed]
        newest = session.exec(trained.order_by(col(RoundRow.number).desc()).limit(2)).all()
        # While a job runs, its newest model has not been scored yet.
        scored = next(
            (row for row in newest[: 1 if job.state in ENDED else 2] if row.metrics), None
        )
        is_open = latest.closed_at is None
        return JobView(
            **dict(_summary(session, job)),
            spec=queries.spec_of(job),
            metrics=scored.metrics if scored else {},
            metrics_round=scored.number if scored else None,
            rounds=rounds,
            current=_round_view(latest, by_round[latest.number], now) if is_open else None,
        )


def _summary(session: Session, job: JobRow) -> JobSummary:
    spec, latest = queries.spec_of(job), queries.latest_round(session, job.name)
    done = min(max(0, latest.number - (latest.state != "closed")), spec.rounds)
    return JobSummary(
        name=job.name,
        task=spec.task,
        state=job.state,
        reason=job.reason or _activity(session, job, latest, done),
        rounds_done=done,
        rounds_planned=spec.rounds,
        submitted_at=datetime.fromtimestamp(job.submitted_at, timezone.utc),
    )


def _activity(session: Session, job: JobRow, row: RoundRow, done: int) -> str:
    if job.state != "running":
        return f"{job.state} after {done} round{'s' * (done != 1)}"
    stage = {"initialize": "first model", "evaluate": "final evaluation"}
    problems = _problems(list(queries.assignments_in(session, row)))
    causes = "".join(f"; {device}: {problem}" for device, problem in list(problems.items())[:3])
    return f"{stage.get(row.kind, f'round {row.number}')}: {row.trouble or row.reason}{causes}"


def _problems(assignments: list[AssignmentRow]) -> dict[str, str]:
    """A problem stands until the device delivers, through any further attempts."""
    delivered = {a.device for a in assignments if a.state == "delivered"}
    return {a.device: a.problem for a in assignments if a.problem and a.device not in delivered}


def _round_view(row: RoundRow, assignments: list[AssignmentRow], now: float) -> RoundView:
    states = {assignment.device: assignment.state for assignment in assignments}
    return RoundView(
        number=row.number,
        seconds=max(0.0, (row.closed_at or now) - row.opened_at),
        delivered=[device for device, state in states.items() if state == "delivered"],
        failed=[device for device, state in states.items() if state in ("failed", "missed")],
        working=[device for device, state in states.items() if state in UNDECIDED],
        problems=_problems(assignments),
        bytes_up=sum(a.bytes_up for a in assignments),
        bytes_down=sum(a.bytes_down for a in assignments),
        skipped_samples=sum((a.result or {}).get("skipped_samples", 0) for a in assignments),
        loss=row.loss,
        metrics=row.metrics,
        model_sha256=row.model,
        reason=row.reason,
    )
