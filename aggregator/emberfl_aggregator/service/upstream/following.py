"""A job from above is paused, ended and deleted when the upstream's is."""

from contextlib import suppress

from sqlmodel import select

from emberfl_aggregator.service import queries
from emberfl_aggregator.service.actions import Actor
from emberfl_aggregator.service.context import Aggregator
from emberfl_aggregator.service.jobs import deletion, job_actions
from emberfl_aggregator.service.models.promotions import FROM_ABOVE
from emberfl_aggregator.service.refusals import ConflictError
from emberfl_aggregator.service.rounds import round_driver
from emberfl_aggregator.service.rounds.site_rounds import IS_FROM_ABOVE
from emberfl_aggregator.service.upstream import series
from emberfl_aggregator.store.tables import JobRow
from emberfl_shared.views import ENDED
from emberfl_shared.wire.sites import JobNews

ACTOR = Actor(FROM_ABOVE)


def follow(aggregator: Aggregator, news: dict[str, JobNews | None]) -> None:
    """None stands for a job that is gone. Only a change is acted on, so a pause here holds."""
    with aggregator.database.read() as session:
        jobs = session.exec(select(JobRow).where(IS_FROM_ABOVE)).all()
    for job in (job for job in jobs if job.name in news):
        mirror, told = series.mirror_of(job), news[job.name]
        if told is None or told.submitted_at != mirror.submitted_at:
            with suppress(ConflictError):  # Something of the site's own still rests on it.
                delete(aggregator, job.name)
        elif mirror.state == "cancelled":
            continue  # An upstream that is back from a backup revives it with an assignment.
        elif told.state not in (mirror.state, "paused" if job.state == "paused" else None):
            _change(aggregator, job.name, mirror.state, told.state)


def delete(aggregator: Aggregator, name: str) -> None:
    with aggregator.transaction() as tx:
        series.end(tx, queries.job_named(tx.session, name), "cancelled", "the upstream deleted it")
    deletion.delete_job(aggregator, ACTOR, name)


def _change(aggregator: Aggregator, name: str, before: str, state: str) -> None:
    """In this order, no cut leaves a pause that looks like the local operator's."""
    if before == "paused":
        with suppress(ConflictError):  # It is so already, or has ended here.
            job_actions.resume(aggregator, ACTOR, name)
    with aggregator.transaction() as tx:
        job = queries.job_named(tx.session, name)
        if state in ENDED:
            series.end(tx, job, state, f"it is {state} at the upstream")
        elif state == "resting" and job.state not in ENDED:
            round_driver.stop(tx, job, "the upstream's run has ended")
            job.resting = tx.chores = True
        series.keep(job, series.mirror_of(job).model_copy(update={"state": state}))
    if state == "paused":
        with suppress(ConflictError):
            job_actions.pause(aggregator, ACTOR, name)
