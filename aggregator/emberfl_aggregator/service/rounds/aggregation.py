"""Turns a round's results into the next model.

The arithmetic runs outside any transaction. It depends on nothing but committed rows and
immutable blobs, so after a crash at any point it runs again, on any replica, with the same bytes.
"""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple

from sqlalchemy.exc import DBAPIError
from sqlmodel import Session, col, select, update

from emberfl_aggregator.decisions import scoring
from emberfl_aggregator.decisions.gate import Pair
from emberfl_aggregator.decisions.kinds import KINDS
from emberfl_aggregator.decisions.kinds.base import Decode, Delivery, Outcome
from emberfl_aggregator.decisions.masking import SpoiledSumError
from emberfl_aggregator.decisions.merging import averaging
from emberfl_aggregator.decisions.merging.merge import Merged
from emberfl_aggregator.decisions.merging.summary import Summary
from emberfl_aggregator.decisions.orchestration import driver
from emberfl_aggregator.decisions.sites.kinds import SITE_KINDS
from emberfl_aggregator.service import queries
from emberfl_aggregator.service.context import Aggregator, Transaction
from emberfl_aggregator.service.models import gate
from emberfl_aggregator.service.rounds import (
    budgets,
    deliveries,
    masked_rounds,
    mixing,
    quarantine,
    round_driver,
    scores,
    site_rounds,
    task_versions,
    unmasking,
)
from emberfl_aggregator.service.rounds.stored_job import StoredJob
from emberfl_aggregator.service.store_faults import showing_store_faults
from emberfl_aggregator.service.transfers import uploads
from emberfl_aggregator.service.transfers.uploads import Upload
from emberfl_aggregator.store.repositories import StoredBytes
from emberfl_aggregator.store.tables import AssignmentRow, JobRow, RoundRow
from emberfl_shared.errors import BadBlobError, EmberError
from emberfl_shared.views.scores import Scores
from emberfl_shared.wire.protocol import Result

log = logging.getLogger(__name__)

# The replica that averages a round says so every second; after this, another takes over.
TAKEOVER_SECONDS = 4.0


class _LostUpdateError(Exception):
    """The store damaged an update after it had been accepted."""


class _OvertakenError(Exception):
    """The operator cancelled the job, or withdrew an update, while it was being averaged."""


class _Closing(NamedTuple):
    counted: list[str]  # the assignments that the rest was made from
    outcome: Outcome
    scores: Scores | None
    loss: float | None = None  # of a masked sum
    pair: Pair | None = None  # likewise, for a gate


def close_ready_rounds(aggregator: Aggregator) -> None:
    with aggregator.database.read() as session:
        ready = session.exec(select(RoundRow).where(RoundRow.state == "averaging")).all()
    for row in (row for row in ready if not masked_rounds.of(row).awaited):
        with suppress(_OvertakenError):
            if row.closer == aggregator.replica or _take_over(aggregator, row):
                _try_to_close(aggregator, row)


def keep_claims(tx: Transaction) -> None:
    """Not on a round that the store holds up, as another replica may reach it."""
    own = (col(RoundRow.state) == "averaging", col(RoundRow.closer) == tx.replica)
    stale = col(RoundRow.watched_at) < tx.now - 1
    going_well = update(RoundRow).where(*own, stale, col(RoundRow.trouble).is_(None))
    tx.session.exec(going_well.values(watched_at=tx.now))


def _take_over(aggregator: Aggregator, row: RoundRow) -> bool:
    """From a replica that has gone quiet. If it is only slow, the first to commit wins."""
    if abs(aggregator.clock() - row.watched_at) < TAKEOVER_SECONDS:
        return False
    with _amending(aggregator, row) as (tx, current):
        if current.watched_at != row.watched_at:
            return False
        current.closer, current.watched_at = tx.replica, tx.now
    return True


def _try_to_close(aggregator: Aggregator, row: RoundRow) -> None:
    aggregator.averaging = True
    try:
        with showing_store_faults(aggregator, row):
            _close(aggregator, row)
    except (OSError, BadBlobError, mixing.WaitingError):
        pass  # Nothing is lost, and the next chores try again.
    except _LostUpdateError as lost:
        with _amending(aggregator, row) as (tx, _):
            assignment = tx.session.get_one(AssignmentRow, lost.args[0])
            if assignment.state == "delivered":
                deliveries.fail(tx, assignment, "its update was damaged in the aggregator's store")
    except unmasking.LostAnswerError as lost:
        with _amending(aggregator, row) as (tx, current):
            unmasking.ask_again(aggregator, tx, current, lost.args[0])
    except SpoiledSumError as error:
        with _amending(aggregator, row) as (tx, current):
            round_driver.spoil(tx, current, str(error))
    except EmberError as error:
        with _amending(aggregator, row) as (tx, current):
            round_driver.fail_job(tx, current, str(error))
    except (_OvertakenError, DBAPIError):
        raise
    except Exception as error:  # Such as MemoryError. It may pass, and must stop no other job.
        if not row.trouble:
            log.exception("round %d of %s could not be averaged", row.number, row.job)
        with _amending(aggregator, row) as (_, current):
            current.trouble = f"averaging failed with {type(error).__name__}, and is tried again"
    finally:
        aggregator.averaging = False
        aggregator.models.held_updates.drop(row.job)


def _in_the_clear(aggregator: Aggregator, row: RoundRow) -> _Closing:
    with aggregator.database.read() as session:
        _unchanged(session, row)
        job = session.get_one(JobRow, row.job)
        counted = queries.counted_in(session, row.job, row.number)
        delivered = {a.id: _delivery(aggregator, session, a, row) for a in counted}
        pooled = scores.pool(session, job, row, counted)

    kind = (SITE_KINDS if job.upstream else KINDS)[row.kind]
    inputs = deliveries.inputs_of(aggregator, job, row)
    if kind.least_results(inputs.spec) and not delivered:
        raise _OvertakenError
    return _Closing(list(delivered), kind.close(inputs, list(delivered.values())), pooled)


def _under_masks(aggregator: Aggregator, row: RoundRow) -> _Closing:
    with aggregator.database.read() as session:
        _unchanged(session, row)
        job = session.get_one(JobRow, row.job)
        counted = queries.counted_in(session, row.job, row.number)
        fleet = session.exec(queries.eligible_for(job)).all()
        sent = {a.id: _upload(aggregator, session, a) for a in counted}

    kind, inputs = KINDS[row.kind], deliveries.inputs_of(aggregator, job, row)
    if not masked_rounds.is_frozen(row):
        too_few = f"{inputs.spec.why_least_updates}, and its {kind.title} had {len(counted)}"
        if kind.least_results(inputs.spec):
            raise EmberError(too_few)
        return _Closing(list(sent), Outcome(notice=too_few), None)
    totals = unmasking.totals(aggregator, row, counted, sent)
    pooled = None
    if totals.evaluation:
        pooled = scoring.score_sum(row.number - 1, totals.evaluation, totals.scored, fleet)
    pair = Pair(totals.evaluation, totals.rival) if totals.evaluation and totals.rival else None
    return _Closing(list(sent), kind.close_sum(inputs, totals), pooled, totals.loss, pair)


def _close(aggregator: Aggregator, row: RoundRow) -> None:
    mixing.make_passes(aggregator, row)
    made_from, outcome, pooled, loss, pair = (_under_masks if row.masking else _in_the_clear)(
        aggregator, row
    )
    with _amending(aggregator, row) as (tx, current):
        counted = queries.counted_in(tx.session, row.job, row.number)
        if [assignment.id for assignment in counted] != made_from:
            raise _OvertakenError
        job = tx.session.get_one(JobRow, row.job).sqlmodel_update(dict(outcome.job_fields))
        if KINDS[row.kind].pins_code:
            task_versions.pin_needs(tx.session, job)
        current.closed_at, current.model, current.loss = tx.now, outcome.model, loss
        masked_rounds.forget_grid(current)
        driver.close(StoredJob(tx, job, current))
        if outcome.merged:
            _record_updates(tx, current, counted, outcome.merged)
            quarantine.judge(tx, job, counted)
            story = f"round {row.number} of {job.name} closed: {current.reason}"
            tx.tell("round_closed", story, job=job.name, number=row.number)
        if outcome.notice:
            tx.tell("notice", f"job {job.name}: {outcome.notice}", job=job.name, number=row.number)
        gate.hear(tx, job, current, counted, pooled, pair)
        scores.record(tx, current, counted, pooled)
        round_driver.sweep(tx)  # Other jobs have waited longer for these devices.
        budgets.end_training_if_spent(tx, job, current)
        site_rounds.open_next(tx, job, current)


def _delivery(
    aggregator: Aggregator, session: Session, assignment: AssignmentRow, closing: RoundRow
) -> Delivery:
    row, result = queries.round_of(session, assignment), Result.model_validate(assignment.result)
    stored = None
    if result.sha256 and KINDS[row.kind].sends_tensors:
        stored = _upload(aggregator, session, assignment)

    def read(decode: Decode) -> averaging.Update:
        held = aggregator.models.held_updates.take(row.job, row.base_model, result.sha256 or "")
        try:
            yield from held or decode(stored.stream() if stored else [])
        except BadBlobError as error:
            raise _LostUpdateError(assignment.id) from error

    summary = Summary.model_validate(assignment.summary) if assignment.summary else None
    staleness = closing.number - row.number
    return Delivery(result, staleness, row.base_model, summary, read, assignment.device)


def _upload(aggregator: Aggregator, session: Session, assignment: AssignmentRow) -> StoredBytes:
    upload = Upload(assignment.device, assignment.id, (assignment.result or {})["sha256"])
    return uploads.finished(aggregator, session, upload)


def _record_updates(
    tx: Transaction, row: RoundRow, counted: Sequence[AssignmentRow], merged: Merged
) -> None:
    losses = []
    for n, assignment in enumerate(counted):
        participant = queries.participant_in(tx.session, row.job, assignment.device)
        result = assignment.result or {}
        participant.samples, participant.loss = result.get("samples"), result.get("loss")
        assignment.remark, assignment.summary = merged.left_out.get(n), None
        if not assignment.remark:
            participant.counted += 1
            losses.append((participant.loss, participant.samples))
    if known := [(loss, samples) for loss, samples in losses if loss is not None and samples]:
        row.loss = averaging.weighted_mean(known)


@contextmanager
def _amending(aggregator: Aggregator, row: RoundRow) -> Iterator[tuple[Transaction, RoundRow]]:
    with aggregator.transaction() as tx:
        yield tx, _unchanged(tx.session, row)


def _unchanged(session: Session, row: RoundRow) -> RoundRow:
    current = session.get_one(RoundRow, (row.job, row.number))
    if current.state != "averaging" or current.masking != row.masking:
        raise _OvertakenError
    return current
