"""The devices that need an upgrade or an extra before they can do a job."""

from collections.abc import Sequence

from sqlmodel import Session, col, select

from emberfl_aggregator.decisions.needs import needs_of, shortfall
from emberfl_aggregator.service import paging, queries
from emberfl_aggregator.service.rounds import task_versions
from emberfl_aggregator.service.rounds.left_out import MOST_IN_A_SENTENCE, MOST_NAMED, LeftOut
from emberfl_aggregator.store.tables import DeviceRow
from emberfl_shared.errors import EmberError
from emberfl_shared.job_spec import JobSpec


def find(
    session: Session, spec: JobSpec, task_needs: Sequence[str] = (), most: int = MOST_NAMED
) -> tuple[dict[str, str], int]:
    """What the first of them need, and how many there are."""
    falls_short = ~queries.is_able(spec, task_needs)
    if not session.exec(select(DeviceRow.name).where(falls_short).limit(1)).first():
        return {}, 0  # as is usual, and much sooner known without the offers and labels
    unable = queries.targeted(spec.task, spec.target).where(queries.IS_USABLE, falls_short)
    needs = needs_of(spec, task_needs)
    first = session.exec(unable.order_by(col(DeviceRow.name)).limit(most)).all()
    reasons = {
        name: why
        for name, device in sorted(queries.devices_named(session, first).items())
        if (why := shortfall(spec.task, needs, queries.capabilities_of(device)))
    }
    return reasons, paging.count(session, unable) if len(first) == most else len(first)


def named(session: Session, spec: JobSpec, task_needs: Sequence[str] = ()) -> str:
    """For a sentence. It is empty if all are able."""
    return LeftOut(*find(session, spec, task_needs, MOST_IN_A_SENTENCE)).listed()


def leave_out(session: Session, spec: JobSpec, names: list[str]) -> list[str]:
    """Of the devices that a new job is meant for, the able ones. It is refused if none is."""
    task_needs = task_versions.usual_needs(session, spec, names)
    targeted = queries.targeted(spec.task, spec.target)
    able = set(session.exec(targeted.where(queries.is_able(spec, task_needs))))
    kept = [name for name in names if name in able]
    if not kept:
        raise EmberError(f"no device can do this job: {named(session, spec, task_needs)}")
    return kept
