"""What a device hands in: checkpoints, its result, or word that it has failed."""

import tempfile
from collections import Counter
from dataclasses import replace
from functools import partial
from typing import BinaryIO

from sqlmodel import Session

from emberfl_aggregator.decisions import rounds, schedule
from emberfl_aggregator.decisions.kinds import KINDS
from emberfl_aggregator.decisions.kinds.base import Inputs
from emberfl_aggregator.decisions.merging.summary import Summary
from emberfl_aggregator.service import queries
from emberfl_aggregator.service.context import Aggregator, Transaction
from emberfl_aggregator.service.refusals import ConflictError
from emberfl_aggregator.service.rounds import (
    assignments,
    budgets,
    conditions,
    masked_rounds,
    mixing,
    planning,
    quarantine,
    round_driver,
    scores,
)
from emberfl_aggregator.service.store_faults import showing_store_faults
from emberfl_aggregator.service.transfers import uploads
from emberfl_aggregator.service.transfers.uploads import Upload
from emberfl_aggregator.store.held_updates import LARGEST_MODEL_BYTES
from emberfl_aggregator.store.repositories import StoredBytes
from emberfl_aggregator.store.tables import AssignmentRow, DeviceRow, JobRow, RoundRow
from emberfl_shared.errors import BadBlobError, EmberError
from emberfl_shared.privacy.masked_sum import fault_in_envelope
from emberfl_shared.system.durable import sha256_of
from emberfl_shared.wire.protocol import CheckpointNote, Failure, Plan, ProgressNote, Result
from emberfl_shared.wire.troubles import ERROR_MEANINGS


def accept_checkpoint(
    aggregator: Aggregator, device: str, assignment_id: str, note: CheckpointNote
) -> Plan:
    upload = Upload(device, assignment_id, note.checkpoint.sha256)
    _verified(aggregator, upload)
    with aggregator.transaction() as tx:
        assignment = queries.open_assignment(tx.session, device, assignment_id)
        uploads.finished(aggregator, tx.session, upload)  # A newer one may have replaced it.
        if note.checkpoint.step and assignment.checkpoint != upload.sha256:
            assignments.mark(assignment, "uploaded", tx.now, note.checkpoint.step)
        assignment.checkpoint, assignment.checkpoint_step = upload.sha256, note.checkpoint.step
        spent = uploads.forget_all_but(tx, assignment.id, upload.sha256)
        plan = _plan_after(tx, assignment, note)
    uploads.delete_blobs(aggregator, spent)
    return plan


def accept_progress(
    aggregator: Aggregator, device: str, assignment_id: str, note: ProgressNote
) -> Plan:
    with aggregator.transaction() as tx:
        assignment = queries.open_assignment(tx.session, device, assignment_id)
        return _plan_after(tx, assignment, note)


def accept_result(aggregator: Aggregator, device: str, assignment_id: str, result: Result) -> None:
    with aggregator.database.read() as session:
        assignment = queries.own_assignment(session, device, assignment_id)
        if assignment.state == "delivered":
            return  # The reply to the first one was lost.
        row = queries.round_of(session, queries.still_open(assignment))
        job = session.get_one(JobRow, assignment.job)
        has_tensors = KINDS[row.kind].sends_tensors and not assignment.scores_only
        result = _as_believed(session, device, result)

    verdict: Summary | str | None = result.report.fault(result.devices) if result.report else None
    upload = stored = None
    if has_tensors or row.masking:
        if result.sha256 is None:
            verdict = "it holds no masked upload" if row.masking else "it holds no tensors"
        else:
            upload = Upload(device, assignment_id, result.sha256)
            stored = _verified(aggregator, upload)
            inputs = _holding_inputs(aggregator, job, row, upload)
            with aggregator.decoding, showing_store_faults(aggregator, row):
                verdict = _screen(inputs, row, assignment_id, result, stored)

    with aggregator.transaction() as tx:
        assignment = tx.session.get_one(AssignmentRow, assignment_id)
        if assignment.state == "delivered":
            return
        queries.still_open(assignment)
        if upload and uploads.finished(aggregator, tx.session, upload) != stored:
            raise ConflictError("the upload was replaced while it was being read; send it again")
        if isinstance(verdict, str):
            fail(tx, assignment, f"its update was refused: {verdict}")
        elif row.masking and not masked_rounds.room_left(tx.session, row, "delivered"):
            assignment.problem = "the round's sum had no room for another update"
            round_driver.report(tx, assignment, "missed")
        else:
            _deliver(tx, assignment, result, verdict)
    if isinstance(verdict, str):
        raise EmberError(f"the update was refused: {verdict}")
    if assignment.state == "missed":
        queries.still_open(assignment)  # so that the device is not told that it counts


def _holding_inputs(aggregator: Aggregator, job: JobRow, row: RoundRow, upload: Upload) -> Inputs:
    inputs = inputs_of(aggregator, job, row)
    if job.changing_bytes > LARGEST_MODEL_BYTES:
        return inputs
    hold = partial(aggregator.models.held_updates.holding, job.name, row.base_model, upload.sha256)
    return replace(inputs, hold=hold)


def _as_believed(session: Session, device: str, result: Result) -> Result:
    """Only a site speaks for several devices."""
    scores = {"evaluation": result.evaluation, "rival": result.rival}
    own = {key: e.model_copy(update={"site": None}) for key, e in scores.items() if e and e.site}
    is_for_several = own or result.site or result.devices > 1
    if is_for_several and session.get_one(DeviceRow, device).site is None:
        return result.model_copy(update={"devices": 1, "site": None, **own})
    return result


def _screen(
    inputs: Inputs, row: RoundRow, assignment_id: str, result: Result, upload: StoredBytes
) -> Summary | str | None:
    kind, job, terms = KINDS[row.kind], inputs.job, masked_rounds.of(row).terms
    if terms is None:
        return kind.screen(inputs, result, upload.stream())
    if result.envelope is None:
        return "it is not masked"
    layout = inputs.models.layout(job.name, str(job.layout_sha256)) if kind.trains else None
    return fault_in_envelope(result.envelope, terms, assignment_id, layout, upload.length)


def inputs_of(aggregator: Aggregator, job: JobRow, row: RoundRow) -> Inputs:
    def scratch() -> BinaryIO:
        return tempfile.TemporaryFile(dir=aggregator.state)  # /tmp may be in memory.

    inputs = Inputs(queries.spec_of(job), job, row.base_model, aggregator.models, scratch)
    return replace(inputs, with_peers=partial(mixing.with_peers, aggregator, row))


def accept_failure(
    aggregator: Aggregator, device: str, assignment_id: str, failure: Failure
) -> None:
    with aggregator.transaction() as tx:
        assignment = queries.own_assignment(tx.session, device, assignment_id)
        if assignment.state in rounds.UNDECIDED:
            job = tx.session.get_one(JobRow, assignment.job)
            conditions.hear_failure(tx.session.get_one(DeviceRow, assignment.device), job, failure)
            assignment.result = {"error": failure.error}
            if failure.error == "budget_spent":
                budgets.hear(tx, assignment, None)
            where = f"on its helper {device}: " if assignment.helper == device else ""
            fail(tx, assignment, where + ERROR_MEANINGS[failure.error])
            row = queries.round_of(tx.session, assignment)
            if failure.error == "diverged" and row.state == "open" and _hopeless(tx, row):
                round_driver.fail_job(tx, row, f"round {row.number}: {assignment.problem}")
            elif (
                failure.error in budgets.UNFIT and row.state == "open" and budgets.is_untrained(job)
            ):
                round_driver.fail_job(tx, row, ERROR_MEANINGS[failure.error])
    if failure.error == "damaged_spool":  # It may be our copy that is damaged.
        aggregator.models.drop_packed(assignment.job)


def _hopeless(tx: Transaction, row: RoundRow) -> bool:
    """Not while any device may still do better: one that is off, or at work."""
    attempts = queries.assignments_in(tx.session, row)
    diverged = Counter(a.device for a in attempts if (a.result or {}).get("error") == "diverged")
    job = tx.session.get_one(JobRow, row.job)
    fleet_size = len(queries.fleet_of(tx.session, job))
    return (
        schedule.is_hopeless(diverged, fleet_size if job.roster is None else row.quorum)
        and not queries.counted_in(tx.session, row.job, row.number)
        and not queries.undecided_in(tx.session, row.job)
    )


def fail(tx: Transaction, assignment: AssignmentRow, problem: str) -> None:
    assignments.tell(tx, assignment, "failed", problem)
    tx.session.get_one(DeviceRow, assignment.device).error = assignment.problem = problem
    participant = queries.participant_in(tx.session, assignment.job, assignment.device)
    participant.failures_in_a_row += 1
    participant.rests_until = tx.now + schedule.rest_seconds(participant.failures_in_a_row)
    round_driver.report(tx, assignment, "failed")
    tx.chores = True


def _plan_after(tx: Transaction, assignment: AssignmentRow, note: ProgressNote) -> Plan:
    device = tx.session.get_one(DeviceRow, assignment.holder)
    planning.record_telemetry(tx, device, note.telemetry)
    planning.record_progress(tx, assignment, note.progress)
    return planning.replan(tx, assignment, device)


def _deliver(
    tx: Transaction, assignment: AssignmentRow, result: Result, summary: Summary | None
) -> None:
    assignment.result = result.model_dump(mode="json", exclude_defaults=True)
    if result.spent:
        budgets.hear(tx, assignment, result.spent)
    device = tx.session.get_one(DeviceRow, assignment.device)
    device.error = assignment.problem = None
    participant = queries.participant_in(tx.session, assignment.job, assignment.device)
    participant.failures_in_a_row = participant.rests_until = 0  # The clock may have gone back.
    participant.step_seconds = result.step_seconds or participant.step_seconds
    if KINDS[queries.round_of(tx.session, assignment).kind].trains and not assignment.scores_only:
        assignment.summary = summary.model_dump() if summary else None
        job = tx.session.get_one(JobRow, assignment.job)
        conditions.hear_training(device, job, result.concerns)
        conditions.hear_loss(tx, assignment, result.concerns)
        assignment.step = planning.record_steps(tx, assignment, participant, result.steps)
        if assignment.start is None:  # It had finished before it said that it had begun.
            began = tx.now - assignment.step * (result.step_seconds or 0)
            assignments.mark(assignment, "start", max(began, assignment.assigned_at), 0)
        planning.record_speed(tx, assignment, device)
    if assignment.scores_only:
        quarantine.judge(tx, tx.session.get_one(JobRow, assignment.job), [assignment])
        if queries.round_of(tx.session, assignment).state == "closed":
            scores.drop_sums(assignment)
    round_driver.report(tx, assignment, "delivered")


def _verified(aggregator: Aggregator, upload: Upload) -> StoredBytes:
    """An upload that arrived damaged is thrown away, so that the device can send it again."""
    with aggregator.database.read() as session:
        queries.open_assignment(session, upload.device, upload.assignment)
        stored = uploads.finished(aggregator, session, upload)
    try:
        if sha256_of(stored.stream()) == upload.sha256:
            return stored
    except BadBlobError:
        pass
    with aggregator.transaction() as tx:
        assignment = queries.open_assignment(tx.session, upload.device, upload.assignment)
        if assignment.checkpoint == upload.sha256:
            assignment.checkpoint = None
        spent = uploads.forget_all_but(tx, assignment.id, assignment.checkpoint)
    uploads.delete_blobs(aggregator, spent)
    raise ConflictError("the upload does not match its SHA-256; send it again")
