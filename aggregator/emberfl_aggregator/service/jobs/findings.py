"""What a job's statistics or a lone evaluation found, and the end of one that finds too few."""

from collections.abc import Iterable

from sqlmodel import Session, col, select

from emberfl_aggregator.decisions import program
from emberfl_aggregator.decisions.needs import needs_of
from emberfl_aggregator.service import queries
from emberfl_aggregator.service.context import Aggregator, Transaction
from emberfl_aggregator.service.rounds import left_out, masked_rounds, round_driver, scores
from emberfl_aggregator.store.tables import AssignmentRow, JobRow, RoundRow
from emberfl_shared.views.findings import Findings, FleetData
from emberfl_shared.views.scores import MAX_DEVICES

_NOTHING_TO_SCORE = "it has no validation data, no trained local tensors, or no budget left"
_BELOW = "its site has no answer from it; `emberfl fleet` there says why"


def show(aggregator: Aggregator, name: str) -> Findings:
    now = aggregator.outage.heard_until(aggregator.clock())
    with aggregator.database.read() as session:
        job = queries.job_named(session, name)
        latest, evaluates = queries.latest_round(session, name), job.spec.get("only") == "evaluate"
        row = latest if evaluates else session.get(RoundRow, (name, program.STATISTICS_ROUND))
        evaluation = scores.latest(session, job) if evaluates else None
        missing = _missing(session, job, row, now) if row and row.closed_at else {}
        if evaluates and job.state == "finished":
            unscored = evaluation.missing if evaluation else session.exec(queries.eligible_for(job))
            missing = {n: _BELOW if "/" in n else _NOTHING_TO_SCORE for n in unscored} | missing
        summary = None if evaluates else job.data_summary
        waiting = latest.trouble or latest.reason
        return Findings(
            job=name,
            task=job.task,
            state=job.state,
            reason=waiting if job.state == "running" else job.reason or job.state,
            data=FleetData(**summary, columns=job.statistics or {}) if summary else None,
            evaluation=evaluation,
            missing=dict(sorted(missing.items())[:MAX_DEVICES]),
            missing_count=len(missing),
        )


def end_unanswered(tx: Transaction) -> None:
    """A job that trains waits for its quorum for ever. Somebody is waiting for one of these."""
    lone = select(RoundRow, JobRow).join(JobRow).where(~queries.IS_LISTED, RoundRow.quorum > 0)
    unclosed = (JobRow.state == "running", col(RoundRow.state).in_(("open", "averaging")))
    for row, job in tx.session.exec(lone.where(*unclosed)).all():
        waited = tx.now - row.opened_at - row.stood_still
        is_overdue = waited >= queries.spec_of(job).deadline_seconds
        if row.state == "open":
            why = _too_few(tx, job, row, is_overdue=is_overdue and row.overtime)
        else:
            why = _holder_away(tx, row) if is_overdue else None
        if why:
            round_driver.fail_job(tx, row, why)


def _too_few(tx: Transaction, job: JobRow, row: RoundRow, *, is_overdue: bool) -> str | None:
    work = queries.assignments_in(tx.session, row)
    is_at_work = any(a.state == "working" and not a.problem for a in work)
    if is_at_work or any(why == "busy" and until > tx.now for _, why, until, *_ in row.awaited):
        return None
    answered, got = {a.device for a in work if a.result is not None}, len(_delivered(work))
    if got >= row.quorum or not (is_overdue or answered >= set(queries.fleet_of(tx.session, job))):
        return None
    return f"it needs {row.quorum} devices, and had {got}" if got else "no device gave a result"


def _holder_away(tx: Transaction, row: RoundRow) -> str | None:
    holders = queries.devices_named(tx.session, masked_rounds.of(row).awaited)
    away = sorted(name for name, holder in holders.items() if holder.expected_by < tx.now)
    return f"the key holder {away[0]} is offline, so the sum stays masked" if away else None


def _delivered(work: Iterable[AssignmentRow]) -> set[str]:
    """A result that was in when its round was dropped has the state `missed`."""
    return {a.device for a in work if a.result is not None and a.state != "failed"}


def _missing(session: Session, job: JobRow, row: RoundRow, now: float) -> dict[str, str]:
    work, needs = (
        queries.assignments_in(session, row),
        needs_of(queries.spec_of(job), job.task_needs),
    )
    names = set(session.exec(queries.eligible_for(job))) - _delivered(work)
    failures, asked = (
        {a.device: a.problem for a in work if a.state == "failed"},
        {a.device for a in work},
    )
    if row.number == 0 and _delivered(work):
        return {}  # The model was at fault, and no other device had been needed.
    reasons = dict.fromkeys(names, "it was not there to be asked")
    for name, device in queries.devices_named(session, sorted(names)[:MAX_DEVICES]).items():
        reasons[name] = (
            failures.get(name)
            or left_out.why_unusable(job, needs, device)
            or left_out.why_away(device, now)
            or ("it did not answer in time" if name in asked else reasons[name])
        )
    shares = ((a.device, (a.result or {}).get("site") or {}) for a in work)
    below = (f"{site}/{name}" for site, share in shares for name in share.get("missing", ()))
    return reasons | dict.fromkeys(below, _BELOW)
