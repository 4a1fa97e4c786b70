"""Keeps a masked round's terms and frozen set in its row. `unmasking` takes it from there."""

import secrets
from collections import defaultdict
from collections.abc import Iterable

from sqlmodel import Session, col, select

from emberfl_aggregator.decisions import masking
from emberfl_aggregator.decisions.kinds import KINDS
from emberfl_aggregator.decisions.masking import Masking
from emberfl_aggregator.decisions.orchestration.records import AssignmentState
from emberfl_aggregator.decisions.rounds import Rules
from emberfl_aggregator.service import paging, queries
from emberfl_aggregator.service.context import Transaction
from emberfl_aggregator.store.tables import AssignmentRow, DeviceRow, JobRow, RoundRow
from emberfl_shared.errors import EmberError
from emberfl_shared.job_spec import JobSpec
from emberfl_shared.privacy import grid
from emberfl_shared.privacy.masked_sum import MaskedSum
from emberfl_shared.wire.masking import FrozenSet, Holder, Member, Terms

NO_HOLDER = "waiting for a key holder; add one with `emberfl-agent join TOKEN --key-holder`"


def of(row: RoundRow) -> Masking:
    return Masking.model_validate(row.masking or {})


def amend(row: RoundRow, **changes: object) -> None:
    """A closed round's reason ends with the key holders that it waits for."""
    before = of(row)
    after = before.model_copy(update=changes)
    row.masking = after.model_dump(mode="json")
    row.reason = row.reason.removesuffix(f"; {masking.waiting_for(before.awaited)}")
    if after.awaited:
        row.reason += f"; {masking.waiting_for(after.awaited)}"


def lacks_terms(row: RoundRow) -> bool:
    return row.masking is not None and not row.masking["terms"]


def is_frozen(row: RoundRow) -> bool:
    return row.state == "averaging" and bool(row.masking and row.masking["frozen_set"])


def key_holders(session: Session, *, drained_too: bool = False) -> list[Holder]:
    """One that is drained answers for the rounds that have begun."""
    query = select(DeviceRow.name, DeviceRow.holder_key).where(
        ~col(DeviceRow.revoked), ~col(DeviceRow.quarantined), col(DeviceRow.holder_key).is_not(None)
    )
    found = session.exec(query if drained_too else query.where(~col(DeviceRow.drained)))
    return [Holder(name=name, key=key) for name, key in sorted(found) if key]


def require_key_holder(session: Session, spec: JobSpec) -> None:
    if spec.masked and not key_holders(session):
        raise EmberError(
            "secure_aggregation needs a key holder, and the fleet has none; on a machine other "
            "than the aggregator's, run `emberfl-agent join TOKEN --key-holder`"
        )


def set_terms(tx: Transaction, job: JobRow, row: RoundRow, fleet_size: int) -> None:
    """Before any device is asked. A key holder that is off is named too, and is waited for."""
    spec, terms = queries.spec_of(job), None
    if holders := key_holders(tx.session):
        rules = Rules(row.cohort, row.quorum, row.deadline, row.spares)
        most, scales = masking.room(spec, rules, fleet_size), []
        if KINDS[row.kind].trains:
            assert tx.models and job.layout_sha256
            scales = grid.grid_for(tx.models.layout(job.name, job.layout_sha256), most, job.grid)
        least, weighting = spec.least_updates, spec.weighting
        terms = Terms(holders=holders, least=least, most=most, grid=scales, weighting=weighting)
    amend(row, terms=terms, frozen_set=None, answers={})


def room_left(session: Session, row: RoundRow, *taken_by: AssignmentState) -> int:
    """In the round's sum, beside its assignments in these states."""
    terms, state = of(row).terms, col(AssignmentRow.state)
    own = (AssignmentRow.job == row.job, AssignmentRow.round == row.number, state.in_(taken_by))
    taken = paging.count(session, select(AssignmentRow.id).where(*own))
    return max(terms.most - taken, 0) if terms else 0


def freeze(tx: Transaction, row: RoundRow) -> None:
    """In the commit that closes the round. The results of too few devices stay masked."""
    if (terms := of(row).terms) and row.updates >= terms.least:
        counted = queries.counted_in(tx.session, row.job, row.number)
        size = MaskedSum(frozen_set(row, counted)).answer_bytes
        amend(row, frozen_set=secrets.token_hex(12), answer_bytes=size)
        tx.wake.update(holder.name for holder in terms.holders)


def frozen_set(row: RoundRow, counted: Iterable[AssignmentRow]) -> FrozenSet:
    members = [
        Member(device=a.device, assignment=a.id, envelope=(a.result or {})["envelope"])
        for a in counted
    ]
    return FrozenSet(job=row.job, round=row.number, terms=of(row).terms, members=members)


def frozen_rounds(session: Session) -> dict[str, RoundRow]:
    """By the name of each one's set."""
    closing = session.exec(select(RoundRow).where(RoundRow.state == "averaging"))
    return {row.masking["frozen_set"]: row for row in closing if row.masking and is_frozen(row)}


def awaiting(session: Session) -> defaultdict[str, list[str]]:
    """The sets that each key holder has yet to answer."""
    sets = defaultdict(list)
    for name, row in frozen_rounds(session).items():
        for holder in of(row).awaited:
            sets[holder].append(name)
    return sets


def forget_grid(row: RoundRow) -> None:
    """A closed round's row stays for ever."""
    if terms := of(row).terms:
        amend(row, terms=terms.model_copy(update={"grid": []}))
