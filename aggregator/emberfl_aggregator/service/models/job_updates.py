"""Tells a device which of its updates are in a job's models, so that its own state can follow."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import chain

from sqlalchemy import select as select_columns
from sqlmodel import Session, col, func, select

from emberfl_aggregator.decisions.lineage import Lineage, jumps_behind, lineage_of
from emberfl_aggregator.decisions.merging import guard
from emberfl_aggregator.decisions.sites import mirror
from emberfl_aggregator.service import queries
from emberfl_aggregator.service.context import Aggregator
from emberfl_aggregator.service.models import jumps, promotions
from emberfl_aggregator.store.tables import (
    AssignmentRow,
    DeviceRow,
    InheritanceRow,
    JobRow,
    ParticipantRow,
    PromotedLocalRow,
    RoundRow,
)
from emberfl_shared import class_rows
from emberfl_shared.wire.job_updates import AcceptedUpdate, JobStart, JobUpdates

_OVER = ("finished", "cancelled")  # One that has failed may be resumed.
_COUNTED_IN = col(AssignmentRow.counted_in)
_SHA256 = col(AssignmentRow.result)["sha256"].as_string()
_UPDATES = select_columns(_COUNTED_IN, col(AssignmentRow.id), _SHA256).where(
    ~col(AssignmentRow.of_namesake),
    _SHA256.is_not(None),
    # The state beside an absurd update is absurd too, and would spoil each update after it.
    ~func.coalesce(col(AssignmentRow.remark), "").startswith(guard.LEFT_OUT),
)


def read(aggregator: Aggregator, device: str, name: str, number: int | None) -> JobUpdates:
    """With the state that goes with the model of round `number`, by default the latest."""
    with aggregator.database.read() as session:
        its = (PromotedLocalRow.device == device, PromotedLocalRow.job == name)
        kept = _bequeathed(session, device, name) | {
            AcceptedUpdate.model_validate(row, from_attributes=True)
            for row in session.exec(select(PromotedLocalRow).where(*its))
        }
        if (job := session.get(JobRow, name)) is None or job.deleted:
            return JobUpdates(kept=_in_order(kept), over=True)
        history = _History(session, device, job)
        return JobUpdates(
            start=history.start(number),
            kept=_in_order(kept | history.needed()),
            undecided=[assignment for assignment, _ in history.undecided()],
            over=job.state in _OVER,
        )


def start_at(session: Session, device: str, job: JobRow, number: int) -> JobStart:
    return _History(session, device, job).start(number)


def classes_of(job: JobRow) -> list[str] | None:
    return class_rows.names_in(job.task, job.spec["params"], job.statistics)


def rounds_done(session: Session, job: str) -> int:
    numbers = queries.trained_rounds(job).with_only_columns(col(RoundRow.number))
    return session.scalar(numbers.order_by(col(RoundRow.number).desc()).limit(1)) or 0


def keep_needed(session: Session, job: JobRow, last: int) -> None:
    """Before the rounds up to `last` are thinned: what each model in use rests on."""
    every = jumps.of(session, job)
    in_use = _rounds_in_use(session, job) | {last}
    # After a rejected run, the next starts from a promoted model.
    in_use.update(row.round for row in promotions.kept(session) if row.job == job.name)
    in_use.update(heir.carried_from["round"] for heir in _heirs(session, job) if heir.carried_from)
    passed = {jump for number in in_use for jump in jumps_behind(number, every)}
    job.thinned_jumps = [list(jump) for jump in every if jump.number <= last and jump in passed]
    ends = {lineage_of(number, every).latest_up_to(last) for number in in_use}
    lineages = [lineage_of(end, every) for end in ends]
    thinned = _UPDATES.add_columns(col(AssignmentRow.device)).where(
        col(AssignmentRow.job) == job.name, _COUNTED_IN.between(job.thinned_to + 1, last)
    )
    theirs = defaultdict(list)
    for *update, device in session.connection().execute(thinned):
        theirs[device].append(update)
    for row in session.exec(select(ParticipantRow).where(ParticipantRow.job == job.name)).all():
        updates = sorted([*row.thinned_updates, *theirs[row.device]], reverse=True)
        needed = [next((u for u in updates if u[0] in lineage), None) for lineage in lineages]
        row.thinned_updates = [update for update in updates if update in needed]


def bequeath(session: Session, job: JobRow) -> None:
    """Before it is deleted: the jobs that began from it note what they carry over."""
    for heir in _heirs(session, job):
        assert heir.carried_from
        number, personalised = heir.carried_from["round"], False
        if job.local_start and _may_carry(heir):
            for device in session.exec(select(DeviceRow.name)).all():
                start = _carried(session, device, job, number)
                personalised = personalised or start.personalised
                if start.accepted:
                    session.add(
                        InheritanceRow(job=heir.name, device=device, start=start.model_dump())
                    )
        heir.carried_from = {"job": None, "personalised": personalised}


def _heirs(session: Session, job: JobRow) -> Sequence[JobRow]:
    source = col(JobRow.carried_from)["job"].as_string()
    return session.exec(select(JobRow).where(source == job.name, ~col(JobRow.deleted))).all()


def _may_carry(job: JobRow) -> bool:
    """Whether it can still have a use for the local tensors of the job that it began from."""
    if job.state in _OVER:
        return bool(job.local_start and not queries.spec_of(job).only)
    return bool(job.local_start or not job.layout_sha256)


def _still_carries(session: Session, device: str, job: JobRow) -> bool:
    return _may_carry(job) and None in _History(session, device, job).needed()


def _carried(session: Session, device: str, earlier: JobRow, number: int) -> JobStart:
    start = start_at(session, device, earlier, number)
    return start.model_copy(update={"classes": start.classes or classes_of(earlier)})


def _bequeathed(session: Session, device: str, name: str) -> set[AcceptedUpdate | None]:
    """The updates of a deleted job of that name, from which other jobs go on."""
    rows = select(InheritanceRow.start, JobRow).join(JobRow).where(InheritanceRow.device == device)
    its_own = col(InheritanceRow.start)[("accepted", "job")].as_string() == name
    return {
        JobStart(**start).accepted
        for start, heir in session.exec(rows.where(its_own, ~col(JobRow.deleted))).all()
        if _still_carries(session, device, heir)
    }


def _in_order(updates: set[AcceptedUpdate | None]) -> list[AcceptedUpdate]:
    return sorted(filter(None, updates), key=lambda update: update.assignment)


def _rounds_in_use(session: Session, job: JobRow) -> set[int]:
    """Whose models are trained on, or can be promoted."""
    latest, above = queries.latest_round(session, job.name), mirror.of(job.upstream)
    numbers = (
        *queries.kept_models(session, job),
        job.restart_round,
        latest.started_from,
        *(sent.local_round for sent in (above.sent if above else ())),
    )
    return {rounds_done(session, job.name), *(n for n in numbers if n is not None)}


class _History:
    """Of one device in one job."""

    def __init__(self, session: Session, device: str, job: JobRow) -> None:
        self._session, self._device, self._job = session, device, job
        self._last, self._jumps = rounds_done(session, job.name), jumps.of(session, job)
        self._own = (col(AssignmentRow.job) == job.name, col(AssignmentRow.device) == device)

    def undecided(self) -> list[tuple[str, int]]:
        """With their rounds. One that is delivered may yet be withdrawn."""
        if self._job.state in _OVER:
            return []
        session = self._session
        its_own = select(AssignmentRow).where(AssignmentRow.device == self._device)
        held = session.exec(its_own.where(queries.IS_UNDECIDED))  # also those with its helper
        work = [assignment for assignment in held if assignment.job == self._job.name]
        if self._job.upstream or queries.latest_round(session, self._job.name).state != "closed":
            delivered = select(AssignmentRow).where(*self._own, _SHA256.is_not(None))
            work += session.exec(delivered.where(self._last < _COUNTED_IN))
        return [(a.id, a.round) for a in work if not (a.of_namesake or a.scores_only)]

    def start(self, number: int | None) -> JobStart:
        job, lineage = self._job, self._lineage(self._last if number is None else number)
        accepted, personalised = self._latest_in(lineage), bool(job.local_start and lineage)
        if accepted or not (carried := self._inherited()):
            return JobStart(accepted=accepted, personalised=personalised)
        return JobStart(
            accepted=carried.accepted,
            classes=carried.classes,
            reinitialize=[*carried.reinitialize, *queries.spec_of(job).reinitialize],
            personalised=personalised or carried.personalised,
        )

    def needed(self) -> set[AcceptedUpdate | None]:
        """Those in a model that is in use, or can be promoted, here or in a job made from it.

        None stands for a model that has no update of this device's.
        """
        session, job = self._session, self._job
        rounds, began = _rounds_in_use(session, job), {j.number: j.to for j in self._jumps}
        rounds.update(began.get(number, number - 1) for _, number in self.undecided())
        for later in _heirs(session, job) if job.local_start else ():
            if later.carried_from and _still_carries(session, self._device, later):
                rounds.add(later.carried_from["round"])
        return {self._latest_in(self._lineage(number)) for number in rounds}

    def _lineage(self, number: int) -> Lineage:
        return lineage_of(min(number, self._last), self._jumps)

    def _latest_in(self, lineage: Lineage) -> AcceptedUpdate | None:
        session, name = self._session, self._job.name
        known = session.get(ParticipantRow, (name, self._device))
        query = _UPDATES.where(*self._own, lineage.latest_up_to(self._last) >= _COUNTED_IN)
        # Rows are fetched as they are needed, and the first is usually the one.
        with session.connection().execute(query.order_by(_COUNTED_IN.desc())) as whole:
            for number, assignment, sha256 in chain(whole, known.thinned_updates if known else ()):
                if number in lineage:
                    return AcceptedUpdate(job=name, assignment=assignment, sha256=sha256)
        return None

    def _inherited(self) -> JobStart | None:
        """From the job that this one began from, if both have local tensors."""
        session, source = self._session, self._job.local_start and self._job.carried_from
        if not source:
            return None
        if source["job"] is None:
            row = session.get(InheritanceRow, (self._job.name, self._device))
            return JobStart(**row.start) if row else JobStart(personalised=source["personalised"])
        earlier = session.get(JobRow, source["job"])
        if earlier and earlier.local_start:
            return _carried(session, self._device, earlier, source["round"])
        return None
