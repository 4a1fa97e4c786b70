"""How a series of local rounds is getting on, and when the site gives it up."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from sqlmodel import Session, func, select

from emberfl_aggregator.decisions.sites.mirror import Mirror
from emberfl_aggregator.service import queries
from emberfl_aggregator.service.context import Aggregator
from emberfl_aggregator.service.devices import sites
from emberfl_aggregator.service.rounds import budgets
from emberfl_aggregator.service.upstream import series, standing
from emberfl_aggregator.store.tables import AssignmentRow, JobRow, ParticipantRow, RoundRow
from emberfl_shared.views import ENDED
from emberfl_shared.wire.protocol import Failure, Progress


class Course(NamedTuple):
    progress: Progress
    is_done: bool = False
    failure: Failure | None = None  # that ends it


def look(aggregator: Aggregator, name: str) -> Course:
    with aggregator.database.read() as session:
        job = queries.job_named(session, name)
        mirror, row = series.mirror_of(job), queries.latest_round(session, name)
        wanted = queries.spec_of(job).local_rounds if mirror.work.kind == "train" else 1
        done = row.number - mirror.first + (row.state == "closed")
        work = queries.assignments_in(session, row) if row.state != "closed" else ()
        progress = _progress(session, job, mirror, work, done, wanted)
        if done >= wanted:
            return Course(progress, is_done=True)
        # One step of one device among many hardly shows, and a wait for one that is off not at all.
        may_close = not row.overtime or any(a.state == "working" for a in work)
        progress = progress.model_copy(update={"on_course": row.state == "open" and may_close})
        failure = _obstacle(session, job, aggregator.clock()) or _failure(session, job, row, work)
        return Course(progress, failure=failure)


def obstacle(aggregator: Aggregator, name: str) -> Failure | None:
    with aggregator.database.read() as session:
        job = session.get(JobRow, name)
        return _obstacle(session, job, aggregator.clock()) if job else None


def _progress(
    session: Session,
    job: JobRow,
    mirror: Mirror,
    work: Sequence[AssignmentRow],
    done: int,
    wanted: int,
) -> Progress:
    """As one device that takes the steps of the slowest."""
    if mirror.work.kind != "train":
        return Progress(assignment=mirror.work.id)
    slowest = select(func.max(ParticipantRow.step_seconds), func.max(ParticipantRow.steps))
    seconds, most = session.exec(slowest.where(ParticipantRow.job == job.name)).one()
    steps = job.spec.get("steps") or most or 0
    shares = [a.step / (a.steps or steps or 1) for a in work if a.state != "failed"]
    share = min((done + sum(shares) / max(len(shares), 1)) / wanted, 1)
    return Progress(
        assignment=mirror.work.id,
        step=int(share * steps),
        step_seconds=seconds and seconds * wanted,
        steps=most,
    )


def _obstacle(session: Session, job: JobRow, now: float) -> Failure | None:
    """A site has one assignment at a time, so it gives up one that would hold the others up.

    The local round keeps what it has, and is carried into a later assignment.
    """
    if job.state in ("paused", "cancelled") and job.state != series.mirror_of(job).state:
        return Failure(error="site_refuses")
    row = queries.latest_round(session, job.name)
    if row.state == "open" and row.overtime:
        online = {d.name for d in standing.members(session) if sites.members_of(d, now).online}
        if online and online.isdisjoint(queries.fleet_of(session, job)):
            return Failure(error="site_unable")
    return None


def _failure(
    session: Session, job: JobRow, row: RoundRow, work: Sequence[AssignmentRow]
) -> Failure | None:
    """While any device may yet deliver, there is none."""
    if job.state in ENDED or row.state == "dropped":
        return common_failure(work)
    if row.state != "open" or queries.undecided_in(session, job.name):
        return None
    if row.kind == "train" and is_spent(session, job):
        return Failure(error="budget_spent")
    is_queued = any(because == "busy" for _, because, *_ in row.awaited)
    if is_queued or queries.counted_in(session, job.name, row.number):
        return None
    return common_failure(work) if work or not queries.fleet_of(session, job) else None


def is_spent(session: Session, job: JobRow) -> bool:
    spent = budgets.spent_devices(session, job)
    trained = select(ParticipantRow.device).where(
        ParticipantRow.job == job.name, ParticipantRow.counted > 0
    )
    return bool(spent) and spent >= set(queries.fleet_of(session, job)) & set(session.exec(trained))


def common_failure(work: Sequence[AssignmentRow]) -> Failure:
    errors = Counter(error for a in work if (error := (a.result or {}).get("error")))
    return Failure(error=errors.most_common(1)[0][0] if errors else "site_unable")
