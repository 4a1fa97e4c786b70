"""Answers the sites that have joined this aggregator, and keeps them from forming a loop."""

from functools import partial

from pydantic import Field
from sqlmodel import Session, col, func, select

from emberfl_aggregator.service import queries
from emberfl_aggregator.service.access import memberships
from emberfl_aggregator.service.context import Aggregator
from emberfl_aggregator.service.models import job_updates, jumps, promotions
from emberfl_aggregator.service.refusals import ConflictError
from emberfl_aggregator.store.tables import (
    AssignmentRow,
    ConstantRow,
    DeviceRow,
    JobRow,
    PromotionRow,
)
from emberfl_shared.fields import Message
from emberfl_shared.wire.sites import (
    Briefing,
    JobNews,
    Members,
    PromotedModel,
    SiteNews,
    SiteReport,
)

UPSTREAM, CONTACT = "upstream", "upstream contact"  # among the constants
ITS_DEVICES = "its devices"  # the subject of a warning
LOOP = (
    "that would close a loop of upstreams, as the aggregator that made the token is itself below "
    "this one; start the topmost of them with --upstream none"
)


class Contact(Message):
    """How this aggregator last found its own upstream."""

    chain: list[str] = Field(default_factory=list)
    reached_at: float | None = None
    trouble: str | None = None


def contact(session: Session) -> Contact:
    row = session.get(ConstantRow, CONTACT)
    return Contact.model_validate_json(row.value) if row else Contact()


def admit(session: Session, device: DeviceRow, site_id: str | None) -> None:
    """As any device joins."""
    if site_id and site_id in _chain(session):
        raise ConflictError(LOOP)
    device.site = Members().model_dump() if site_id else None


def hear(aggregator: Aggregator, name: str, report: SiteReport) -> SiteNews:
    with aggregator.transaction() as tx:
        session, device = tx.session, tx.session.get_one(DeviceRow, name)
        # A release before 0.4.0 enrolled it as a plain device, and it has not checked in since.
        if device.run or device.holder_key or queries.offers_of(session, [name])[name]:
            _require_site(device)
        troubles = "; ".join(f"{n}: {why}" for n, why in report.members.troubles.items())
        others = {about: text for about, text in device.warnings.items() if about != ITS_DEVICES}
        device.site = report.members.model_dump()
        device.warnings = others | ({ITS_DEVICES: troubles} if troubles else {})
        jobs = select(JobRow).where(col(JobRow.name).in_(report.jobs), ~col(JobRow.deleted))
        tasks, labels = queries.offers_of(session, [name])[name], queries.labels_of(session, name)
        due = promotions.due(promotions.current(session), tasks, labels)
        shelf = {"held": [held.model_dump() for held in report.promoted]}
        return SiteNews(
            chain=_chain(session),
            jobs={job.name: _news_of(job) for job in session.exec(jobs)},
            withdrawn=promotions.spent_in(shelf, due, partial(promotions.versions, session)),
            lacked=[
                _described(session, name, row)
                for row in due
                if promotions.as_stored(row) not in report.promoted
            ],
        )


def brief(aggregator: Aggregator, name: str, assignment_id: str, layout: bool) -> Briefing:
    with aggregator.database.read() as session:
        _require_site(session.get_one(DeviceRow, name))
        assignment = queries.open_assignment(session, name, assignment_id)
        job, row = session.get_one(JobRow, assignment.job), queries.round_of(session, assignment)
        turns = [jump.number + jump.is_rollback for jump in jumps.of(session, job)]
        usable = select(DeviceRow).where(col(DeviceRow.name).in_(queries.usable_by(job)))
        everyone = [members_of(device, aggregator.clock()) for device in session.exec(usable)]
        share = _share_before_a_gap(session, name, job, row.number)
    start = max(row.number - 1, 0) if row.started_from is None else row.started_from
    wanted = job.layout_sha256 if layout else None
    return Briefing(
        spec=job.spec,
        submitted_at=job.submitted_at,
        task_needs=job.task_needs,
        layout=dict(aggregator.models.layout(job.name, wanted)) if wanted else None,
        updates=job_updates.read(aggregator, name, job.name, start),
        round=row.number,
        undone_before=max(turns, default=0),
        share=share,
        most_are_online=2 * sum(m.online for m in everyone) >= sum(m.devices for m in everyone),
        rival_name=job.gate["name"] if job.gate and queries.rival_model(job) else None,
    )


def members_of(device: DeviceRow, now: float) -> Members:
    """A plain device is its own only member."""
    is_online = bool(device.run) and device.expected_by >= now and not device.pause
    members = Members(devices=1, online=1) if device.site is None else Members(**device.site)
    return members if is_online else members.model_copy(update={"online": 0})


def _share_before_a_gap(session: Session, site: str, job: JobRow, number: int) -> float:
    """The weight that its latest update had in its round."""
    own = (AssignmentRow.job == job.name, AssignmentRow.device == site)
    last = session.exec(select(func.max(AssignmentRow.counted_in)).where(*own)).one()
    if last is None or last >= number - 1:
        return 1
    key = "samples" if job.spec["weighting"] == "samples" else "devices"
    counted = queries.counted_in(session, job.name, last)
    weights: dict[str, int] = {a.device: (a.result or {}).get(key, 1) for a in counted}
    return weights[site] / (sum(weights.values()) or 1)


def _chain(session: Session) -> list[str]:
    return [memberships.own_id(session), *contact(session).chain]


def _require_site(device: DeviceRow) -> None:
    if device.site is None:
        raise ConflictError("this device has not joined as a site")


def _news_of(job: JobRow) -> JobNews:
    is_resting = job.resting and job.state == "running"
    return JobNews(submitted_at=job.submitted_at, state="resting" if is_resting else job.state)


def _described(session: Session, site: str, row: PromotionRow) -> PromotedModel:
    return PromotedModel(
        promotion=promotions.as_stored(row),
        job=row.job,
        task=row.task,
        frozen=row.frozen,
        making=row.making,
        local_from=promotions.local_from(session, site, row.name, row.version),
    )
