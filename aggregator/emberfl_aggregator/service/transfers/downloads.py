"""What a device may fetch: its assignment's models and its own checkpoint."""

from emberfl_aggregator.service import queries
from emberfl_aggregator.service.context import Aggregator
from emberfl_aggregator.service.refusals import BusyError, NotFoundError
from emberfl_aggregator.service.store_faults import showing_store_faults
from emberfl_aggregator.service.transfers import bases, uploads
from emberfl_aggregator.service.transfers.uploads import Upload
from emberfl_aggregator.store.repositories import MAIN, Piece, StoredBytes
from emberfl_aggregator.store.tables import AssignmentRow, JobRow
from emberfl_shared.updates.catalog import COMPRESSIONS


def model(
    aggregator: Aggregator, device: str, assignment_id: str, sha256: str, base: str | None
) -> StoredBytes:
    with aggregator.database.read() as session:
        assignment = queries.open_assignment(session, device, assignment_id)
        job = session.get_one(JobRow, assignment.job)
        row = queries.round_of(session, assignment)
        if sha256 not in (job.frozen, job.local_start, row.base_model, queries.rival_model(job)):
            raise NotFoundError("the assignment has no such model")
        is_kept = base is None or base in queries.kept_models(session, job).values()
        is_awaited = sha256 == job.frozen and not bases.is_stored(session, job)
    if base and COMPRESSIONS[job.spec["compression"]].chained:
        with showing_store_faults(aggregator, row):
            chain = aggregator.models.differences.chain(job.name, sha256, base, job.changing_bytes)
        if chain:
            return StoredBytes(aggregator.uploads, chain)
    if not is_kept:
        raise NotFoundError("that base model is not kept")
    if is_awaited:
        if assignment.problem != bases.NOT_YET:
            with aggregator.transaction() as tx:
                queries.open_assignment(tx.session, device, assignment_id).problem = bases.NOT_YET
        raise BusyError(bases.NOT_YET)
    with showing_store_faults(aggregator, row):
        if sha256 == job.frozen:
            with bases.reading(aggregator, job):
                packed = aggregator.models.packed_base(bases.key(job))
        else:
            packed = aggregator.models.packed(job.name, sha256, base)
    if assignment.problem == bases.NOT_YET:
        with aggregator.transaction() as tx:
            queries.open_assignment(tx.session, device, assignment_id).problem = None
    return StoredBytes(aggregator.uploads, [Piece(MAIN, *packed)])


def checkpoint(aggregator: Aggregator, upload: Upload) -> StoredBytes:
    with aggregator.database.read() as session:
        assignment = queries.open_assignment(session, upload.device, upload.assignment)
        if assignment.checkpoint != upload.sha256:
            raise NotFoundError("the assignment has no such checkpoint")
        stored = uploads.finished(aggregator, session, upload)
    if not all(map(aggregator.uploads.holds, stored.pieces)):
        raise NotFoundError("the blob store has lost this checkpoint")
    return stored


def count_sent(aggregator: Aggregator, assignment_id: str, length: int) -> None:
    with aggregator.transaction() as tx:
        tx.session.get_one(AssignmentRow, assignment_id).bytes_down += length
