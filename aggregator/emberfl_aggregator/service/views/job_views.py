"""The operator's view of jobs."""

from collections.abc import Sequence

from sqlmodel import Session, col, func, select

from emberfl_aggregator.decisions import advice, schedule, selection
from emberfl_aggregator.service import paging, queries, spending
from emberfl_aggregator.service.context import Aggregator, moment
from emberfl_aggregator.service.models import jumps, promotions
from emberfl_aggregator.service.models.job_updates import rounds_done
from emberfl_aggregator.service.rounds import (
    conditions,
    left_out,
    liveness,
    planning,
    quarantine,
    scores,
    task_versions,
    unable,
)
from emberfl_aggregator.service.views import (
    model_views,
    peer_views,
    privacy_views,
    publication_views,
    round_views,
)
from emberfl_aggregator.service.views.progress import Progress, recent_rounds
from emberfl_aggregator.store.tables import (
    AssignmentRow,
    DeviceRow,
    JobRow,
    ParticipantRow,
    RoundRow,
)
from emberfl_shared.display.spreadsheets import to_csv
from emberfl_shared.views import (
    ENDED,
    MAX_PAGE,
    JobState,
    JobSummary,
    JobView,
    Page,
    RoundFigures,
)

ALL = paging.Window(0, 10**9)
_LISTED = select(JobRow).where(queries.IS_LISTED, ~col(JobRow.deleted))
_NEWEST = _LISTED.order_by(col(JobRow.submitted_at).desc(), JobRow.name)
_UNENDED = _NEWEST.where(col(JobRow.state).not_in(ENDED))
_URGENCY = {"stalled": 0, "failed": 1, "waiting": 2, "running": 3}


def list_jobs(aggregator: Aggregator, window: paging.Window) -> Page[JobSummary]:
    with aggregator.database.read() as session:
        progress, jobs = Progress(aggregator, session), session.exec(window.of(_NEWEST)).all()
        summaries = [_summary(progress, job, recent_rounds(session, job)) for job in jobs]
        return window.page(summaries, paging.count(session, _NEWEST))


def newest_tasks(aggregator: Aggregator, most: int) -> dict[str, str]:
    """Of the newest jobs, by name."""
    named = _NEWEST.with_only_columns(col(JobRow.name), col(JobRow.task)).limit(most)
    with aggregator.database.read() as session:
        return dict(session.connection().execute(named).all())


def show_job(aggregator: Aggregator, name: str, after: int = 0, limit: int = 100) -> JobView:
    """Only rounds numbered above `after` are listed, so that following a long job stays cheap."""
    with aggregator.database.read() as session:
        return _view(Progress(aggregator, session), queries.job_named(session, name), after, limit)


def unended(aggregator: Aggregator) -> list[JobView]:
    with aggregator.database.read() as session:
        progress = Progress(aggregator, session)
        return [_view(progress, job) for job in session.exec(_UNENDED).all()]


def foremost(aggregator: Aggregator, most: int) -> Page[JobView]:
    """Those that need a look, then the newest that have not ended; or else the newest of all."""
    with aggregator.database.read() as session:
        progress, newest = Progress(aggregator, session), session.exec(_NEWEST.limit(1)).all()
        failed = [job for job in newest if job.state == "failed"]
        jobs = [*session.exec(_UNENDED).all(), *failed] or list(newest)
        jobs.sort(key=lambda job: _URGENCY.get(progress.status(job), len(_URGENCY)))
        views = [_view(progress, job) for job in jobs[:most]]
        return paging.Window(0, most).page(views, paging.count(session, _NEWEST))


def position(aggregator: Aggregator, name: str) -> tuple[JobState, int]:
    """Its state, and the number of its latest round."""
    with aggregator.database.read() as session:
        return queries.job_named(session, name).state, queries.latest_round(session, name).number


def history(
    aggregator: Aggregator, name: str, window: paging.Window = ALL, *, newest_first: bool = False
) -> Page[RoundFigures]:
    with aggregator.database.read() as session:
        job, done = queries.job_named(session, name), rounds_done(session, name)
        order = -1 if newest_first else 1
        numbers = range(1, done + 1)[::order][window.offset :][: window.limit][::order]
        parts = (numbers[at : at + MAX_PAGE] for at in range(0, len(numbers), MAX_PAGE))
        listed = [row for part in parts for row in round_views.history(session, job, part)]
        return window.page(listed[::order], done)


def sampled_history(aggregator: Aggregator, name: str, about: int) -> list[RoundFigures]:
    """Evenly spaced rounds from the first model on, and the latest few."""
    with aggregator.database.read() as session:
        job, latest = queries.job_named(session, name), queries.latest_round(session, name).number
        spaced = range(0, latest, max(latest, 0) // about + 1)
        return round_views.history(session, job, [*{*spaced, *range(latest - 2, latest + 1)}])


def history_csv(aggregator: Aggregator, name: str) -> bytes:
    first = ["number", *(key for key in RoundFigures.model_fields if key != "metrics")]
    records = (
        row.model_dump(exclude={"metrics"}) | {f"validation_{k}": v for k, v in row.metrics.items()}
        for row in history(aggregator, name).items
    )
    return to_csv(records, first)


def _fleet_size(session: Session, job: JobRow) -> int:
    if job.roster is None:
        return paging.count(session, queries.usable_by(job))
    return len(queries.fleet_of(session, job))


def _view(progress: Progress, job: JobRow, after: int = 0, limit: int = 0) -> JobView:
    session, name = progress.session, job.name
    recent, latest = recent_rounds(session, job), queries.latest_round(session, name)
    listed = queries.trained_rounds(name).where(RoundRow.number > after)
    rows = session.exec(listed.order_by(col(RoundRow.number)).limit(limit)).all()
    asked = session.connection().scalars(
        select(ParticipantRow.asked).where(ParticipantRow.job == name)
    )
    fleet_size, is_undone = _fleet_size(session, job), jumps.undone(session, job)
    lacking = left_out.of(session, job, progress.heard_until) if recent else left_out.LeftOut({}, 0)
    kept, evaluation = sorted(queries.kept_models(session, job)), scores.latest(session, job)
    trained, promoted = (
        [row for row in recent if row.updates],
        model_views.promoted_of(session, job),
    )
    spec = queries.spec_of(job)
    evaluation = None if evaluation and is_undone(evaluation.round) else evaluation
    wanting, wanting_count = (
        ({}, 0) if job.state in ENDED else unable.find(session, spec, job.task_needs)
    )
    return JobView(
        **dict(_summary(progress, job, recent)),
        spec=spec.model_copy(update={"rounds": job.spec["rounds"]}),
        spent=spending.of_job(session, job),
        participation=selection.participation(asked.all(), fleet_size),
        task_code=task_versions.of_job(job),
        evaluation=evaluation,
        privacy=privacy_views.of_job(session, job, spec, latest, evaluation),
        left_out=lacking.reasons,
        left_out_count=lacking.total,
        unable=wanting,
        unable_count=wanting_count,
        peers=peer_views.of_job(session, job),
        doubts=quarantine.doubts(session, job),
        labels_unchecked=quarantine.why_unchecked(session, job) if recent else None,
        advice=model_views.troubles_of(session, job)
        + conditions.advice(job)
        + publication_views.advice(progress.reading, job)
        + _advice(session, job, trained, fleet_size),
        kept_rounds=kept,
        thinned_rounds=job.thinned_to,
        undone_rounds=sorted(filter(is_undone, {*kept, promoted.round if promoted else 0})),
        promoted=promoted,
        judged=model_views.judged_of(session, job),
        rounds=round_views.round_views(progress, job, rows),
        current=None if latest.closed_at else round_views.round_views(progress, job, [latest])[0],
    )


def _summary(progress: Progress, job: JobRow, recent: Sequence[RoundRow]) -> JobSummary:
    session, done = progress.session, recent[0].number if recent else 0
    # While a job runs, its newest model has not been scored yet.
    newest = list(recent[: 1 if job.state in ENDED else 2])
    if newest[1:] and newest[0].rolled_back_to is not None:
        before = max(newest[0].rolled_back_to - 1, 0)
        newest[1] = session.get_one(RoundRow, (job.name, before))
    scored = next((row for row in newest if row.metrics), None)
    status, promotion = progress.status(job), promotions.of_job(session, job.name)
    return JobSummary(
        name=job.name,
        task=job.task,
        state=job.state,
        status=status,
        reason=progress.reason(job, done),
        stalled=status == "stalled",
        rounds_done=done,
        rounds_planned=queries.last_round_of(job),
        runs_done=job.runs_done if job.next_run_at else None,
        next_run_at=moment(job.next_run_at) if job.next_run_at and job.state not in ENDED else None,
        seconds_left=progress.seconds_left(job),
        submitted_at=moment(job.submitted_at),
        metrics=scored.metrics if scored else {},
        metrics_round=scored.number if scored else None,
        scored_samples=scored.scored_samples if scored else None,
        scored_devices=scored.scored_devices if scored else None,
        promoted_round=promotion.round if promotion else None,
    )


def _wanted_in_vain(row: RoundRow) -> int:
    """A spare device that was not waited for has missed nothing."""
    return min(row.missed, max((row.close_at or row.cohort) - row.updates, 0))


def _advice(
    session: Session, job: JobRow, recent: Sequence[RoundRow], fleet_size: int
) -> list[str]:
    if job.state in ENDED or not recent:
        return []
    lately = (AssignmentRow.job == job.name, AssignmentRow.round >= recent[-1].number)
    lost = select(AssignmentRow.id).where(
        *lately,
        col(AssignmentRow.state).in_(("failed", "missed")),
        col(AssignmentRow.remark).is_(None),
    )
    links = select(DeviceRow.bandwidth).join(ParticipantRow).where(ParticipantRow.job == job.name)
    bandwidth = schedule.typical(session.connection().scalars(links).all())
    spec, typical_work = queries.spec_of(job), liveness.typical_work(session, job)
    return advice.advice(
        spec,
        advice.Recent(
            rounds=len(recent),
            overtimes=sum(row.overtime for row in recent),
            updates=sum(row.updates for row in recent),
            missed=min(sum(map(_wanted_in_vain, recent)), paging.count(session, lost)),
            redone_steps=session.exec(
                select(func.sum(AssignmentRow.redone_steps)).where(*lately)
            ).one()
            or 0,
            deadline=schedule.deadline_for(spec, typical_work),
            typical_work=typical_work,
            typical_sending=planning.update_bytes(job) / bandwidth if bandwidth else None,
            fleet_size=fleet_size,
        ),
    )
