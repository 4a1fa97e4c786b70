"""Look-ups that several services share."""

import json
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from functools import lru_cache

from sqlalchemy import ColumnElement, String, bindparam, or_
from sqlmodel import Session, and_, col, func, select, true
from sqlmodel.sql.expression import SelectOfScalar

from emberfl_aggregator.decisions.kinds import KINDS
from emberfl_aggregator.decisions.needs import MASKS, needs_of
from emberfl_aggregator.decisions.rounds import UNDECIDED
from emberfl_aggregator.service.refusals import NotFoundError, OverError
from emberfl_aggregator.store.tables import (
    AssignmentRow,
    DeviceRow,
    JobRow,
    LabelRow,
    OfferRow,
    ParticipantRow,
    RoundRow,
)
from emberfl_shared.job_spec import JobSpec
from emberfl_shared.settings_file import suggest
from emberfl_shared.views import ENDED
from emberfl_shared.wire.capabilities import FIRST_RELEASE, SITE, Capabilities
from emberfl_shared.wire.protocol import TaskCode

IS_UNDECIDED = col(AssignmentRow.state).in_(UNDECIDED)
ITS_HOLDER = col(DeviceRow.name) == func.coalesce(AssignmentRow.helper, AssignmentRow.device)
IS_LISTED = col(JobRow.spec)["only"].as_string().is_(None)
IS_USABLE = ~col(DeviceRow.revoked) & ~col(DeviceRow.quarantined) & ~col(DeviceRow.drained)
# Each batch of check-ins makes these, so they are built once.
_NAMES = bindparam("names", expanding=True, type_=String)
_DEVICES = select(DeviceRow).where(col(DeviceRow.name).in_(_NAMES))
_OFFERS = select(OfferRow.device, OfferRow.task).where(col(OfferRow.device).in_(_NAMES))
_IN_HAND = select(AssignmentRow).where(
    (col(AssignmentRow.device).in_(_NAMES) & IS_UNDECIDED)
    | (col(AssignmentRow.helper).in_(_NAMES) & IS_UNDECIDED)
)


def job_named(session: Session, name: str) -> JobRow:
    if (job := session.get(JobRow, name)) and not job.deleted:
        return job
    names = session.exec(select(JobRow.name).where(~col(JobRow.deleted)))
    raise NotFoundError(f"there is no job {name!r}{suggest(name, names)}")


def device_named(session: Session, name: str) -> DeviceRow:
    if device := session.get(DeviceRow, name):
        return device
    names = session.exec(select(DeviceRow.name))
    raise NotFoundError(f"there is no device {name!r}{suggest(name, names)}")


def spec_of(job: JobRow) -> JobSpec:
    """Its `rounds` is the number of the present run's last round."""
    return _parsed_spec(json.dumps(job.spec), job.last_round)


@lru_cache(maxsize=256)
def _parsed_spec(text: str, last_round: int | None) -> JobSpec:
    spec = JobSpec.model_validate(json.loads(text))
    return spec if last_round is None else spec.model_copy(update={"rounds": last_round})


def last_round_of(job: JobRow) -> int:
    return job.last_round or int(job.spec["rounds"])


def own_assignment(session: Session, device: str, assignment_id: str) -> AssignmentRow:
    """Another device's assignment looks just like one that does not exist."""
    assignment = session.get(AssignmentRow, assignment_id)
    if assignment is None or device not in (assignment.device, assignment.helper):
        raise NotFoundError("this device has no such assignment")
    return assignment


def open_assignment(session: Session, device: str, assignment_id: str) -> AssignmentRow:
    return still_open(own_assignment(session, device, assignment_id))


def still_open(assignment: AssignmentRow) -> AssignmentRow:
    if assignment.state not in UNDECIDED:
        raise OverError(f"the assignment is over: {assignment.problem or assignment.state}")
    return assignment


def devices_named(session: Session, names: Iterable[str]) -> dict[str, DeviceRow]:
    return {device.name: device for device in session.exec(_DEVICES, params={"names": list(names)})}


def open_assignments(session: Session, devices: Iterable[str]) -> dict[str, list[AssignmentRow]]:
    """By the device that has them in hand, which may be a helper. Oldest first."""
    found: dict[str, list[AssignmentRow]] = {name: [] for name in devices}
    in_hand = session.exec(_IN_HAND, params={"names": list(found)})
    for assignment in sorted(in_hand, key=lambda assignment: assignment.assigned_at):
        if assignment.holder in found:
            found[assignment.holder].append(assignment)
    return found


def assignments_in(session: Session, round_: RoundRow) -> Sequence[AssignmentRow]:
    """By device, and then by attempt."""
    return session.exec(
        select(AssignmentRow)
        .where(AssignmentRow.job == round_.job, AssignmentRow.round == round_.number)
        .order_by(col(AssignmentRow.device), col(AssignmentRow.attempt))
    ).all()


def undecided_in(session: Session, job: str) -> Sequence[AssignmentRow]:
    """Late work too, and that which only scores."""
    return session.exec(select(AssignmentRow).where(AssignmentRow.job == job, IS_UNDECIDED)).all()


def counted_in(session: Session, job: str, number: int) -> Sequence[AssignmentRow]:
    """The assignments whose results make that round's model, by device."""
    query = select(AssignmentRow).where(
        AssignmentRow.job == job, AssignmentRow.counted_in == number
    )
    return sorted(session.exec(query), key=lambda assignment: assignment.device)


def round_of(session: Session, assignment: AssignmentRow) -> RoundRow:
    return session.get_one(RoundRow, (assignment.job, assignment.round))


def latest_round(session: Session, job: str) -> RoundRow:
    query = select(RoundRow).where(RoundRow.job == job).order_by(col(RoundRow.number).desc())
    return session.exec(query.limit(1)).one()


def round_numbered(session: Session, job: str, number: int) -> RoundRow:
    if row := session.get(RoundRow, (job_named(session, job).name, number)):
        return row
    raise NotFoundError(
        f"job {job!r} has come only as far as round {latest_round(session, job).number}"
    )


def trained_rounds(job: str) -> SelectOfScalar[RoundRow]:
    training = [name for name, kind in KINDS.items() if kind.trains]
    closed = (col(RoundRow.kind).in_(training), RoundRow.state == "closed")
    return select(RoundRow).where(RoundRow.job == job, *closed)


def unclosed_rounds(session: Session) -> Sequence[RoundRow]:
    return session.exec(
        select(RoundRow).where(col(RoundRow.state).in_(("open", "averaging")))
    ).all()


def kept_models(session: Session, job: JobRow) -> dict[int, str]:
    """Model hashes by round, newest first."""
    if job.spec.get("only") and job.state in ENDED:
        return {}
    rows = session.exec(
        select(RoundRow.number, RoundRow.model)
        .where(RoundRow.job == job.name, col(RoundRow.model).is_not(None))
        .order_by(col(RoundRow.number).desc())
        .limit(spec_of(job).keep_models)
    )
    return {number: model for number, model in rows if model}


def rival_model(job: JobRow) -> str | None:
    """The promoted model, while the job's gate has it scored. It is among the job's blobs."""
    return ((job.gate or {}).get("rival") or {}).get("model")


def targeted(task: str, labels: Iterable[str]) -> SelectOfScalar[str]:
    """The names of the devices that offer a task and have all these labels."""
    query = select(DeviceRow.name).join(OfferRow).where(OfferRow.task == task)
    for label in labels:
        labelled = select(LabelRow.device).where(LabelRow.label == label)
        query = query.where(col(DeviceRow.name).in_(labelled))
    return query


def packed(names: Iterable[str], between: str = "") -> str:
    """As `DeviceRow.can` holds them."""
    return between.join(f"({name})" for name in sorted(set(names)))


def capabilities_of(device: DeviceRow) -> Capabilities | None:
    if device.can is None or device.version is None:
        return None
    can = device.can[1:-1].split(")(") if device.can else []
    return Capabilities(version=device.version, can=can, missing_extras=device.missing_extras)


def is_able(spec: JobSpec, task_needs: Iterable[str] = ()) -> ColumnElement[bool]:
    """Whether `needs.shortfall` finds none."""
    needs = needs_of(spec, task_needs)
    pattern = f"%{packed(needs - {MASKS}, '%')}%".replace("_", "/_")
    lacks_no_extra = col(DeviceRow.missing_extras)[spec.task].as_string().is_(None)
    can = col(DeviceRow.can)
    # Most jobs ask for nothing new, and a flag then spares matching the text of each device.
    surely = ~col(DeviceRow.limited) if needs.issubset(FIRST_RELEASE.can) else can.is_(None)
    keeps_masks = ~can.contains(packed([SITE])) if MASKS in needs else true()
    return or_(surely, can.like(pattern, escape="/") & lacks_no_extra & keeps_masks)


def has_its_code(job: JobRow) -> ColumnElement[bool]:
    """A device that has not said which code it has is asked, and refuses if it has another."""
    pinned = (("version", job.task_version), ("digest", job.task_digest))
    codes = col(DeviceRow.task_codes)
    held = (func.coalesce(codes[(job.task, k)].as_string(), v) == v for k, v in pinned if v)
    is_present = and_(true(), *held)
    if job.layout_sha256 is None:
        return is_present
    kept = func.coalesce(codes[(job.task, "kept")].as_string(), "")
    return is_present | kept.contains(f'"{TaskCode(digest=job.task_digest).mark}"', autoescape=True)


def usable_by(job: JobRow, *, barred_too: bool = False) -> SelectOfScalar[str]:
    query = targeted(job.task, job.spec["target"])
    query = query.where(IS_USABLE, is_able(spec_of(job), job.task_needs), has_its_code(job))
    barred = select(ParticipantRow.device).where(
        ParticipantRow.job == job.name, ParticipantRow.barred
    )
    return query if barred_too else query.where(col(DeviceRow.name).not_in(barred))


def fleet_of(session: Session, job: JobRow, *, barred_too: bool = False) -> list[str]:
    """The devices that a job may use."""
    usable = set(session.exec(usable_by(job, barred_too=barred_too)))
    return sorted(usable if job.roster is None else usable.intersection(job.roster))


def eligible_for(job: JobRow) -> SelectOfScalar[str]:
    """The devices whose data a job is meant for, whether or not it can use them."""
    query = targeted(job.task, job.spec["target"]).where(~col(DeviceRow.revoked))
    return query if job.roster is None else query.where(col(DeviceRow.name).in_(job.roster))


def labels_of(session: Session, device: str) -> list[str]:
    return sorted(session.exec(select(LabelRow.label).where(LabelRow.device == device)))


def offers_of(session: Session, devices: Collection[str]) -> defaultdict[str, set[str]]:
    tasks = defaultdict(set)
    if devices:
        for name, task in session.exec(_OFFERS, params={"names": list(devices)}):
            tasks[name].add(task)
    return tasks


def tasks_offered(session: Session) -> Sequence[str]:
    query = select(func.distinct(OfferRow.task)).join(DeviceRow).where(IS_USABLE)
    return sorted(session.exec(query))


def participant_in(session: Session, job: str, device: str) -> ParticipantRow:
    participant = session.get(ParticipantRow, (job, device))
    if participant is None:
        session.add(participant := ParticipantRow(job=job, device=device))
    return participant
