"""What a job's statistics or a lone evaluation found, and the end of one that finds nobody."""

from sqlmodel import Session, col, select

from emberfl_aggregator.decisions import program
from emberfl_aggregator.decisions.needs import needs_of
from emberfl_aggregator.service import queries
from emberfl_aggregator.service.context import Aggregator, Transaction
from emberfl_aggregator.service.rounds import left_out, round_driver, scores
from emberfl_aggregator.service.views.progress import Progress
from emberfl_aggregator.store.tables import AssignmentRow, JobRow, RoundRow
from emberfl_shared.views.findings import Findings, FleetData
from emberfl_shared.views.scores import MAX_DEVICES

_NOTHING_TO_SCORE = "it has no validation data, or has yet to train its local tensors"


def show(aggregator: Aggregator, name: str) -> Findings:
    with aggregator.database.read() as session:
        job, progress = queries.job_named(session, name), Progress(aggregator, session)
        evaluates = job.spec.get("only") == "evaluate"
        evaluation = scores.latest(session, job) if evaluates else None
        row = session.get(RoundRow, (name, program.STATISTICS_ROUND))
        row = queries.latest_round(session, name) if evaluates else row
        missing: dict[str, str] = {}
        if row and row.closed_at:
            missing = _missing(session, job, row, progress.heard_until)
            if row.kind == "evaluate":
                unscored = evaluation.missing if evaluation else _delivered(session, row)
                missing = dict.fromkeys(unscored, _NOTHING_TO_SCORE) | missing
        summary = None if evaluates else job.data_summary
        return Findings(
            job=name,
            task=job.task,
            state=job.state,
            reason=progress.reason(job, 0) if job.state == "running" else job.reason or job.state,
            data=FleetData(**summary, columns=job.statistics or {}) if summary else None,
            evaluation=evaluation,
            missing=dict(sorted(missing.items())[:MAX_DEVICES]),
            missing_count=len(missing),
        )


def end_unanswered(tx: Transaction) -> None:
    """A job that trains waits for its quorum for ever. Somebody is waiting for one of these."""
    lone = (
        select(RoundRow, JobRow).join(JobRow).where(~queries.IS_LISTED, JobRow.state == "running")
    )
    for row, job in tx.session.exec(
        lone.where(RoundRow.state == "open", RoundRow.quorum > 0)
    ).all():
        work = queries.assignments_in(tx.session, row)
        is_at_work = any(a.state == "working" and not a.problem for a in work)
        if is_at_work or any(why == "busy" and until > tx.now for _, why, until, *_ in row.awaited):
            continue
        answered = {a.device for a in work if a.state in ("delivered", "failed")}
        waited = tx.now - row.opened_at - row.stood_still
        is_overdue = row.overtime and waited >= queries.spec_of(job).deadline_seconds
        if is_overdue or answered.issuperset(queries.fleet_of(tx.session, job)):
            got = len(_delivered(tx.session, row))
            why = f"only {got} of the {row.quorum} devices that it needs answered"
            round_driver.fail_job(tx, row, why if got else "no device answered")


def _delivered(session: Session, row: RoundRow) -> list[str]:
    own = (AssignmentRow.job == row.job, col(AssignmentRow.counted_in) == row.number)
    return list(session.exec(select(AssignmentRow.device).where(*own)))


def _missing(session: Session, job: JobRow, row: RoundRow, now: float) -> dict[str, str]:
    names = set(session.exec(queries.eligible_for(job))).difference(_delivered(session, row))
    work = queries.assignments_in(session, row)
    failures = {a.device: a.problem for a in work if a.state == "failed"}
    asked, needs = {a.device for a in work}, needs_of(queries.spec_of(job), job.task_needs)
    reasons = dict.fromkeys(names, "it was not asked")
    for name, device in queries.devices_named(session, sorted(names)[:MAX_DEVICES]).items():
        usual = "it did not answer in time" if name in asked else "it was not there to be asked"
        reasons[name] = (
            failures.get(name)
            or left_out.why_unusable(job, needs, device)
            or left_out.why_away(device, now)
            or usual
        )
    return reasons
