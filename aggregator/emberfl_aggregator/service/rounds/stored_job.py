"""A job's rows, as `decisions.orchestration` works on them within one transaction."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, astuple, replace
from functools import cached_property
from typing import Any

from sqlmodel import col, func, select

from emberfl_aggregator.decisions import rounds, stand_ins, waiting
from emberfl_aggregator.decisions.kinds import KINDS
from emberfl_aggregator.decisions.kinds.base import Kind
from emberfl_aggregator.decisions.orchestration import driver
from emberfl_aggregator.decisions.sites.quorum import with_sites
from emberfl_aggregator.service import queries
from emberfl_aggregator.service.context import Transaction
from emberfl_aggregator.service.models import gate
from emberfl_aggregator.service.rounds import (
    adoption,
    assigning,
    assignments,
    liveness,
    masked_rounds,
    open_work,
    round_clock,
    runs,
)
from emberfl_aggregator.service.rounds.stored_fleet import StoredFleet
from emberfl_aggregator.store.tables import AssignmentRow, DeviceRow, JobRow, RoundRow
from emberfl_shared.job_spec import JobSpec


class StoredJob:
    def __init__(self, tx: Transaction, job: JobRow, latest: RoundRow | None) -> None:
        self._tx, self._job, self._latest, self.now = tx, job, latest, tx.now

    @classmethod
    def of(cls, tx: Transaction, latest: RoundRow) -> "StoredJob":
        return cls(tx, tx.session.get_one(JobRow, latest.job), latest)

    @cached_property
    def spec(self) -> JobSpec:
        return queries.spec_of(self._job)

    @property
    def round(self) -> RoundRow:
        assert self._latest
        return self._latest

    @property
    def paused_at(self) -> float | None:
        return self.round.watched_at if self._job.state == "paused" else None

    @property
    def fleet(self) -> StoredFleet:
        return StoredFleet(self._tx, self._job, lambda: self.round)

    def add_round(
        self,
        number: int,
        kind: Kind,
        state: rounds.Round,
        typical_work: float | None,
        due_from: int,
    ) -> None:
        before = self._latest
        self._latest = RoundRow(
            job=self._job.name,
            number=number,
            kind=kind.name,
            **asdict(state.rules),
            typical_work=typical_work,
            due_from=due_from,
            rounds_planned=self.spec.rounds,
            deadline_at=state.deadline_at,
            opened_at=self.now,
            watched_at=self.now,
            task_version=self._job.task_version,
            task_digest=self._job.task_digest,
            base_model=(before.model or before.base_model) if before else None,
        )
        runs.give_start(self._job, self._latest)
        self._tx.session.add(self._latest)
        if code := adoption.ready(self._tx, self._job, self._latest):
            adoption.adopt(self._tx, self._job, self._latest, code)
        if kind.name == "evaluate":
            gate.open_contest(self._tx, self._job, self.spec)
        if kind.is_masked(self.spec):
            self.set_terms()

    def set_terms(self) -> None:
        size = self.fleet.size(KINDS[self.round.kind])
        masked_rounds.set_terms(self._tx, self._job, self.round, size)

    def load(self) -> rounds.Round:
        """From a few columns of each device's latest assignment: whole rows would cost far more."""
        row, session = self.round, self._tx.session
        if self.paused_at is None:
            round_clock.forgive_outage(self._tx, row)
        doubts: dict[str, str | None] = {}
        places: dict[str, Any] = {}
        of_job = AssignmentRow.job == row.job
        # A round that begins again has no places for the work that was called off.
        called_off = (col(AssignmentRow.state) == "missed") & col(AssignmentRow.remark).is_not(None)
        for device, state, doubt in session.exec(
            select(AssignmentRow.device, AssignmentRow.state, AssignmentRow.doubt)
            .where(~called_off)
            .where(of_job, AssignmentRow.round == row.number, ~col(AssignmentRow.scores_only))
            .order_by(col(AssignmentRow.attempt))
        ):
            places[device], doubts[device] = "failed" if state == "missed" else state, doubt
        late = select(AssignmentRow.device).where(
            of_job, AssignmentRow.counted_in == row.number, AssignmentRow.round != row.number
        )
        came_late = frozenset(session.exec(late))
        if KINDS[row.kind].trains:
            counted = came_late.union(name for name in places if places[name] == "delivered")
            row.quorum = with_sites(self.spec, row.cohort, row.quorum, counted, self._sizes)
        return rounds.Round(
            rounds.Rules(
                row.cohort, row.quorum, row.deadline, row.spares, row.close_at, row.second_call
            ),
            row.deadline_at,
            places,
            doubted=frozenset(filter(doubts.get, doubts)),
            late=came_late,
            awaited=tuple(rounds.Wait(*wait) for wait in row.awaited),
            overtime=row.overtime,
        )

    def _sizes(self) -> dict[str, int]:
        usable = queries.usable_by(self._job).add_columns(col(DeviceRow.site))
        found = self._tx.session.connection().execute(usable)
        return {name: (site or {}).get("devices", 1) for name, site in found}

    def save(self, state: rounds.Round) -> None:
        row, tx = self.round, self._tx
        row.deadline_at, row.overtime = state.deadline_at, state.overtime
        row.awaited = [list(astuple(wait)) for wait in state.awaited]
        if state.closed:
            row.updates = state.updates
            row.missed = len(state.places) - len(state.devices("delivered"))
            row.closer, row.watched_at, tx.chores = tx.replica, self.now, True
            masked_rounds.freeze(tx, row)
        elif masked_rounds.lacks_terms(row):
            row.reason = masked_rounds.NO_HOLDER
        else:
            due = state.due or driver.due_waits(self, state)
            row.reason = rounds.describe(replace(state, due=due), self.now)

    def shortest_deadline(self) -> float:
        so_far = (RoundRow.job == self._job.name, RoundRow.number != 0)
        return self._tx.session.exec(select(func.min(RoundRow.deadline)).where(*so_far)).one()

    def finish(self) -> None:
        runs.end(self._tx, self._job)

    def assign(self, reasons: Mapping[str, str], *, scores_only: bool = False) -> None:
        if reasons:
            assigning.assign(self._tx, self._job, self.round, reasons, scores_only=scores_only)

    def unfinished(self) -> Sequence[AssignmentRow]:
        return queries.undecided_in(self._tx.session, self._job.name)

    def counted_from(self, number: int) -> Sequence[AssignmentRow]:
        own = select(AssignmentRow).where(AssignmentRow.job == self._job.name)
        return self._tx.session.exec(own.where(col(AssignmentRow.counted_in) >= number)).all()

    def due(self) -> Iterable[waiting.Work]:
        return open_work.due(self._tx.session, self.round)

    def gone_silent(self) -> Sequence[AssignmentRow]:
        return liveness.gone_silent(self._tx, self._job)

    def suspects(self, slower_than: float) -> Sequence[AssignmentRow]:
        return liveness.suspects(self._tx, self.round, slower_than)

    def prospect(self, assignment: AssignmentRow) -> stand_ins.Prospect:
        return liveness.prospect(self._tx, assignment)

    def replaced(self, assignment: AssignmentRow, why: str) -> None:
        if assignment.state in rounds.UNDECIDED:
            assignments.mark(assignment, "doubted", self.now, assignment.step)
        assignments.tell(self._tx, assignment, "replaced", why)

    def ended(self, assignment: AssignmentRow) -> None:
        assignments.record_end(self._tx, assignment)
