"""Tells a device which of its updates are in a job's models, so that its own state can follow."""

from sqlmodel import Session, col, select

from emberfl_aggregator.decisions.kinds import KINDS
from emberfl_aggregator.decisions.lineage import latest_in_each
from emberfl_aggregator.decisions.rounds import UNDECIDED
from emberfl_aggregator.service import queries
from emberfl_aggregator.service.context import Aggregator
from emberfl_aggregator.store.tables import (
    AssignmentRow,
    JobRow,
    PromotedLocalRow,
    RoundRow,
)
from emberfl_shared import class_rows
from emberfl_shared.wire.job_updates import AcceptedUpdate, JobStart, JobUpdates

_OVER = ("finished", "cancelled")  # One that has failed may be resumed.


def read(aggregator: Aggregator, device: str, name: str, number: int | None) -> JobUpdates:
    """With the state that goes with the model of round `number`, by default the latest."""
    with aggregator.database.read() as session:
        its = (PromotedLocalRow.device == device, PromotedLocalRow.job == name)
        promoted = {
            AcceptedUpdate.model_validate(row, from_attributes=True)
            for row in session.exec(select(PromotedLocalRow).where(*its))
        }
        if (job := session.get(JobRow, name)) is None:
            return JobUpdates(kept=list(promoted))
        history = _History(session, device, job)
        kept = [update for update in history.needed() | promoted if update]
        return JobUpdates(
            start=history.start(number),
            kept=sorted(kept, key=lambda update: update.assignment),
            undecided=history.undecided,
            over=history.is_over,
        )


def start_at(session: Session, device: str, job: JobRow, number: int) -> JobStart:
    return _History(session, device, job).start(number)


def classes_of(job: JobRow) -> list[str] | None:
    return class_rows.names_in(job.task, job.spec["params"], job.statistics)


def _may_carry(job: JobRow) -> bool:
    """Whether it can still have a use for the local tensors of the job that it began from."""
    if job.state in _OVER:
        return bool(job.local_start and not queries.spec_of(job).only)
    return bool(job.local_start or not job.layout_sha256)


class _History:
    """Of one device in one job."""

    def __init__(self, session: Session, device: str, job: JobRow) -> None:
        self._session, self._device, self._job = session, device, job
        self.is_over = job.state in _OVER
        self._wanted = set(queries.kept_models(session, job))
        closed = session.exec(
            select(RoundRow.number, RoundRow.kind, RoundRow.rolled_back_to).where(
                RoundRow.job == job.name, RoundRow.state == "closed"
            )
        ).all()
        last = max((number for number, _, _ in closed), default=0)
        rolled_back = {number: to for number, _, to in closed if to is not None}
        trained = {number: KINDS[kind].trains for number, kind, _ in closed}
        restarts = select(RoundRow.number, RoundRow.started_from).where(
            RoundRow.job == job.name, col(RoundRow.started_from).is_not(None)
        )
        started_from = {number: start or 0 for number, start in session.exec(restarts)}
        self.undecided: list[str] = []
        self._updates = latest_in_each(
            last, self._counted(trained, started_from), rolled_back, started_from
        )
        self._is_trained = latest_in_each(
            last, {n: True for n in trained if trained[n]}, rolled_back, started_from
        )
        self._wanted |= {last, started_from.get(last + 1, last)}
        if job.restart_round is not None:
            self._wanted.add(job.restart_round)

    def _counted(
        self, closed: dict[int, bool], started_from: dict[int, int]
    ) -> dict[int, AcceptedUpdate]:
        """By the round that counted it. It also notes the work that is undecided."""
        job, row = self._job.name, AssignmentRow
        sha256 = col(row.result)["sha256"].as_string()
        query = (
            select(row.id, row.state, row.round, row.counted_in)
            .add_columns(sha256)
            .where(col(row.device) == self._device, col(row.job) == job)
            .where(~col(row.of_namesake), ~col(row.scores_only))
            .order_by(col(row.round), col(row.attempt))
        )
        counted = {}
        for name, state, number, counted_in, digest in self._session.connection().execute(query):
            if state == "delivered" and digest and counted_in in closed:
                if closed[counted_in]:
                    counted[counted_in] = AcceptedUpdate(job=job, assignment=name, sha256=digest)
            elif not self.is_over and (state in UNDECIDED or (state == "delivered" and digest)):
                self.undecided.append(name)  # One that is delivered may yet be withdrawn.
                self._wanted.add(started_from.get(number, max(number - 1, 0)))
        return counted

    def start(self, number: int | None) -> JobStart:
        at = -1 if number is None else min(number, len(self._updates) - 1)
        personalised = bool(self._job.local_start and self._is_trained[at])
        source = self._job.carried_from if self._job.local_start else None
        earlier = source and self._session.get(JobRow, source["job"])
        if self._updates[at] or not (source and earlier and earlier.local_start):
            return JobStart(accepted=self._updates[at], personalised=personalised)
        carried = start_at(self._session, self._device, earlier, source["round"])
        return JobStart(
            accepted=carried.accepted,
            classes=carried.classes or classes_of(earlier),
            reinitialize=[*carried.reinitialize, *queries.spec_of(self._job).reinitialize],
            personalised=personalised or carried.personalised,
        )

    def needed(self) -> set[AcceptedUpdate | None]:
        """Those in a model that is in use, or can be promoted, here or in a job made from it.

        None stands for a model that has no update of this device's.
        """
        session, name, rounds = self._session, self._job.name, set(self._wanted)
        made_from_it = select(JobRow).where(col(JobRow.carried_from)["job"].as_string() == name)
        for later in session.exec(made_from_it).all() if self._job.local_start else ():
            if _may_carry(later) and None in _History(session, self._device, later).needed():
                assert later.carried_from
                rounds.add(later.carried_from["round"])
        return {self._updates[min(number, len(self._updates) - 1)] for number in rounds}
