"""Turns a round's results into the next model.

The arithmetic runs outside any transaction. It depends on nothing but committed rows and
immutable blobs, so after a crash at any point it runs again and gives the same bytes.
"""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from sqlmodel import select

from emberfl_aggregator.decisions import averaging, first_model
from emberfl_aggregator.service import deliveries, queries, round_driver, uploads
from emberfl_aggregator.service.context import Aggregator, Change
from emberfl_aggregator.service.store_faults import showing_store_faults
from emberfl_aggregator.service.uploads import StoredBytes, Upload
from emberfl_aggregator.store.tables import AssignmentRow, JobRow, RoundRow
from emberfl_shared import codec
from emberfl_shared.errors import BadBlobError, EmberError
from emberfl_shared.layout import changing, with_roles
from emberfl_shared.protocol import Result
from emberfl_shared.tensors import Tensors, layout_bytes

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Delivery:
    assignment: str
    result: Result
    stored: StoredBytes | None

    def tensors(self, base: Tensors) -> averaging.Update:
        try:
            yield from codec.Decoder(self.stored.stream() if self.stored else [], base).tensors()
        except BadBlobError as error:
            raise _LostUpdateError(self.assignment) from error


class _LostUpdateError(Exception):
    """The store damaged an update after it had been accepted."""


class _OvertakenError(Exception):
    """The operator cancelled the job, or withdrew an update, while it was being averaged."""


def close_ready_rounds(aggregator: Aggregator) -> None:
    with aggregator.database.read() as session:
        ready = session.exec(select(RoundRow).where(RoundRow.state == "averaging")).all()
    for row in ready:
        with suppress(_OvertakenError):
            _try_to_close(aggregator, row)


def _try_to_close(aggregator: Aggregator, row: RoundRow) -> None:
    try:
        with showing_store_faults(aggregator, row):
            _close(aggregator, row)
    except (OSError, BadBlobError):
        pass  # Nothing is lost, and the next chores try again.
    except _LostUpdateError as lost:
        with _amending(aggregator, row) as (change, _):
            assignment = change.session.get_one(AssignmentRow, lost.args[0])
            deliveries.fail(change, assignment, "its update was damaged in the aggregator's store")
    except EmberError as error:
        with _amending(aggregator, row) as (change, current):
            round_driver.fail_job(change, current, str(error))


def _close(aggregator: Aggregator, row: RoundRow) -> None:
    with aggregator.database.read() as session:
        job = session.get_one(JobRow, row.job)
        delivered = []
        for assignment in queries.assignments_in(session, row):
            if assignment.state == "delivered":
                result, stored = Result.model_validate(assignment.result), None
                if result.sha256 and row.kind != "evaluate":
                    upload = Upload(assignment.device, assignment.id, result.sha256)
                    stored = uploads.finished(aggregator, session, upload)
                delivered.append(_Delivery(assignment.id, result, stored))

    if row.kind != "evaluate" and not delivered:
        raise _OvertakenError
    model = None
    pins: dict[str, object] = {}
    if row.kind == "initialize":
        model, pins = _first_model(aggregator, job, delivered[0])
    elif row.kind == "train" and row.base_model:
        base = aggregator.models.load(job.name, row.base_model)
        by_samples = queries.spec_of(job).weighting == "samples"
        updates = ((d.result.samples if by_samples else 1, d.tensors(base)) for d in delivered)
        model = aggregator.models.save(job.name, averaging.average(updates))

    with _amending(aggregator, row) as (change, current):
        counted = [
            a.id for a in queries.assignments_in(change.session, row) if a.state == "delivered"
        ]
        if counted != [delivery.assignment for delivery in delivered]:
            raise _OvertakenError
        job = change.session.get_one(JobRow, row.job).sqlmodel_update(pins)
        current.state, current.closed_at, current.model = "closed", change.now, model
        _record_scores(change, current, [delivery.result for delivery in delivered])
        log.info("job %s, round %d: %s", job.name, row.number, row.reason)
        round_driver.sweep(change)  # Other jobs have waited longer for these devices.
        round_driver.open_next(change, job, row.number + 1, model or row.base_model)


def _first_model(
    aggregator: Aggregator, job: JobRow, delivery: _Delivery
) -> tuple[str, dict[str, object]]:
    """The model's hash, and the job's columns that it pins."""
    layout, models = delivery.result.layout or {}, aggregator.models
    initial = models.load(job.name, job.initial) if job.initial else {}
    tensors = first_model.combine(layout, dict(delivery.tensors({})), initial)
    frozen = {name: tensors[name] for name in with_roles(layout, "frozen")}
    pins: dict[str, object] = {
        "task_version": delivery.result.task_version,
        "layout_sha256": models.save_layout(job.name, layout),
        "frozen": models.save(job.name, frozen) if frozen else None,
        "changing_bytes": layout_bytes(changing(layout)),
        "initial": None,
        "provided": [],
    }
    return models.save(job.name, {name: tensors[name] for name in changing(layout)}), pins


def _record_scores(change: Change, row: RoundRow, results: Sequence[Result]) -> None:
    if losses := [(r.loss, r.samples) for r in results if r.loss is not None and r.samples > 0]:
        row.loss = averaging.weighted_mean(losses)
    # Devices score the model that they are given, which is the round before's.
    if scored := change.session.get(RoundRow, (row.job, row.number - 1)):
        scored.metrics = averaging.mean_metrics(r.evaluation for r in results if r.evaluation)


@contextmanager
def _amending(aggregator: Aggregator, row: RoundRow) -> Iterator[tuple[Change, RoundRow]]:
    with aggregator.change() as change:
        current = change.session.get_one(RoundRow, (row.job, row.number))
        if current.state != "averaging":
            raise _OvertakenError
        yield change, current
