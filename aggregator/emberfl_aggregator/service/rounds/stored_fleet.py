"""The devices that a job may use, read from the rows for `decisions.orchestration`."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from itertools import islice

from sqlalchemy import ColumnElement
from sqlmodel import case, col, false, select
from sqlmodel.sql.expression import SelectOfScalar

from emberfl_aggregator.decisions import schedule
from emberfl_aggregator.decisions.kinds import KINDS
from emberfl_aggregator.decisions.kinds.base import Kind
from emberfl_aggregator.decisions.orchestration.records import Measured
from emberfl_aggregator.decisions.selection import Turns
from emberfl_aggregator.service import paging, queries
from emberfl_aggregator.service.context import Transaction
from emberfl_aggregator.service.rounds import (
    assigning,
    budgets,
    fault_history,
    liveness,
    masked_rounds,
    open_work,
    planning,
    task_versions,
)
from emberfl_aggregator.store.tables import (
    AssignmentRow,
    DeviceRow,
    JobRow,
    OfferRow,
    ParticipantRow,
    RoundRow,
)


class StoredFleet:
    def __init__(self, tx: Transaction, job: JobRow, latest: Callable[[], RoundRow]) -> None:
        self._tx, self._session, self._job, self._latest = tx, tx.session, job, latest

    def size(self, kind: Kind) -> int:
        """A device whose code is edited in mid-job still counts, or the rest would go on alone."""
        if (roster := self._roster_for(kind)) is not None:
            return len(roster)
        job = self._job
        name, its = col(DeviceRow.name), select(ParticipantRow.device).filter_by(job=job.name)
        in_model = its.where(ParticipantRow.counted > 0, ~col(ParticipantRow.barred))
        is_fit = queries.is_able(queries.spec_of(job), job.task_needs) & queries.has_its_code(job)
        if not kind.asks_everyone:
            is_fit &= name.not_in(its.where(ParticipantRow.barred))
        belong = queries.eligible_for(job).where(queries.IS_USABLE, is_fit | name.in_(in_model))
        return paging.count(self._session, belong.where(name.not_in(self._spent(kind))))

    def work_seconds(self) -> list[float | None]:
        return liveness.work_seconds(self._session, self._job)

    def roster(self) -> list[str] | None:
        return self._roster_for(KINDS[self._latest().kind])

    def _roster_for(self, kind: Kind) -> list[str] | None:
        """One that lacks an extra for now, or is edited after taking part, is waited for."""
        job = self._job
        if job.roster is None:
            return None
        took_part = select(ParticipantRow.device).where(
            ParticipantRow.job == job.name, ParticipantRow.asked > 0
        )
        belongs = queries.has_its_code(job) | col(DeviceRow.name).in_(took_part)
        found = self._session.exec(queries.eligible_for(job).where(queries.IS_USABLE, belongs))
        return sorted(set(found) - self._spent(kind))

    def assignable(self, names: Collection[str]) -> set[str]:
        return set(self._session.exec(self._willing())).intersection(names)

    def online(self, order: Callable[[Turns], list[str]], exclude: Collection[str]) -> list[str]:
        job, free = self._job, self._free().where(self._is_online())
        last_round = (
            select(ParticipantRow.last_round)
            .where(ParticipantRow.job == job.name, ParticipantRow.device == DeviceRow.name)
            .scalar_subquery()
        )
        self._session.flush()
        found = self._session.connection().execute(
            free.add_columns(last_round, col(OfferRow.last_turn_at))
        )
        queue = order({name: (last or 0, at) for name, last, at in found if name not in exclude})
        row = self._latest()
        if (terms := masked_rounds.of(row).terms) and terms.most < row.cohort:
            # The fleet was smaller as the round opened, and further newcomers would work in vain.
            return queue[: masked_rounds.room_left(self._session, row, "working", "delivered")]
        return queue

    def busy(self) -> Mapping[str, float]:
        return open_work.busy_elsewhere(self._session, self._job)

    def absent(self, count: int, exclude: Collection[str]) -> list[tuple[str, float]]:
        """A paused device checks in all the time, which says nothing of when it will work."""
        heard = case((col(DeviceRow.pause).is_(None), DeviceRow.last_seen), else_=0)
        away = self._free().where(~self._is_online()).add_columns(heard)
        latest = away.order_by(heard.desc(), col(DeviceRow.name)).limit(count + len(exclude))
        found = self._session.connection().execute(latest).all()
        return list(islice(((name, at) for name, at in found if name not in exclude), count))

    def with_usual_code(self, names: Collection[str]) -> set[str]:
        return task_versions.with_usual_code(self._tx, self._job, self._latest(), names)

    def measured(self, names: Sequence[str]) -> Iterator[Measured]:
        devices, participants = assigning.rows_of(self._tx, self._job, names)
        newcomer = ParticipantRow(job=self._job.name, device="")  # Making a row is slow.
        for name in names:
            device, known = devices[name], participants.get(name, newcomer)
            costs = planning.costs_of(self._job, device, known)
            yield Measured(name, known, costs, fault_history.risk_of(self._tx, device))

    def quarantined(self, last_asked_by: int) -> set[str]:
        due = select(ParticipantRow.device).where(
            ParticipantRow.job == self._job.name,
            ParticipantRow.barred,
            ParticipantRow.last_round <= last_asked_by,
        )
        if names := set(self._session.exec(due)):
            usable = queries.usable_by(self._job, barred_too=True)
            names &= set(self._session.exec(usable.where(DeviceRow.expected_by >= self._tx.now)))
        return names

    def _spent(self, kind: Kind) -> set[str]:
        """With their privacy budgets spent they train no more, but still score."""
        return budgets.spent_devices(self._session, self._job) if kind.trains else set()

    def _is_online(self) -> ColumnElement[bool]:
        return (col(DeviceRow.expected_by) >= self._tx.now) & col(DeviceRow.pause).is_(None)

    def _free(self) -> SelectOfScalar[str]:
        at_work = select(AssignmentRow.device).where(
            AssignmentRow.job == self._job.name, queries.IS_UNDECIDED
        )
        return self._willing().where(col(DeviceRow.name).not_in(at_work))

    def _willing(self) -> SelectOfScalar[str]:
        job, now, row = self._job, self._tx.now, self._latest()
        if masked_rounds.lacks_terms(row):
            return queries.usable_by(job).where(false())
        until = col(ParticipantRow.rests_until)
        rests = (until > now) & (until <= now + schedule.LONGEST_REST)  # The clock may go back.
        if everyone := KINDS[row.kind].asks_everyone:  # Only a failure at this very work counts.
            failed = select(AssignmentRow.device).where(
                AssignmentRow.job == job.name,
                AssignmentRow.round == row.number,
                AssignmentRow.state == "failed",
            )
            is_out = rests & col(ParticipantRow.device).in_(failed)
        else:
            is_out = rests | col(ParticipantRow.budget_spent)
        unwilling = select(ParticipantRow.device).where(ParticipantRow.job == job.name, is_out)
        usable = queries.usable_by(job, barred_too=everyone)
        return usable.where(col(DeviceRow.name).not_in(unwilling))
