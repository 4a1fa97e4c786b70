"""Deletes blobs that no row needs. It works from listings, so it also finds a crash's leftovers.

Any replica may run it at any time.
"""

import time
from collections.abc import Collection
from operator import methodcaller

from sqlalchemy import and_
from sqlmodel import Session, col, select

from emberfl_aggregator.decisions.sites import mirror
from emberfl_aggregator.service import events, queries
from emberfl_aggregator.service.context import Aggregator
from emberfl_aggregator.service.jobs import deletion, publications, thinning
from emberfl_aggregator.service.models import model_files, promotions
from emberfl_aggregator.service.rounds import mixing, site_rounds, unmasking
from emberfl_aggregator.service.transfers import bases, uploads
from emberfl_aggregator.store.differences import differences_folder
from emberfl_aggregator.store.models import BASES, PROMOTED, models_folder, promoted_key
from emberfl_aggregator.store.tables import AssignmentRow, JobRow, RoundRow, UploadRow
from emberfl_shared.updates.catalog import COMPRESSIONS
from emberfl_shared.views import ENDED


def collect(aggregator: Aggregator) -> None:
    deletion.collect(aggregator)
    _collect_uploads(aggregator)
    _collect_models(aggregator)
    _collect_bases(aggregator)
    _collect_without_job(aggregator)
    _collect_stale(aggregator, model_files.INBOX, ())
    _collect_promoted(aggregator)
    _collect_stale(aggregator, publications.ARCHIVES, publications.prune(aggregator))
    unmasking.collect(aggregator)
    events.prune(aggregator)
    thinning.thin(aggregator)


def in_use(session: Session) -> list[tuple[str, str, str | None]]:
    """The assignments that are open or still to be counted, each with its job and base model."""
    its_round = and_(
        col(RoundRow.job) == AssignmentRow.job, col(RoundRow.number) == AssignmentRow.round
    )
    query = select(AssignmentRow.id, RoundRow.job, RoundRow.base_model).join(RoundRow, its_round)
    found = list(session.exec(query.where(queries.IS_UNDECIDED)))
    unclosed = [(row.job, row.number) for row in queries.unclosed_rounds(session)]
    for job, number in (*unclosed, *site_rounds.still_to_open(session)):
        uncounted = (AssignmentRow.job == job, col(AssignmentRow.counted_in) >= number)
        found += session.exec(query.where(*uncounted))
    return found


def with_needed_uploads(session: Session) -> set[str]:
    """The assignments whose uploads must stay."""
    return {assignment for assignment, _, _ in in_use(session)} | bases.awaited_uploads(session)


def needed_models(session: Session, job: JobRow) -> tuple[set[str], set[str]]:
    """The hashes of those that must stay, and of those that a device may download."""
    kept = list(queries.kept_models(session, job).values())
    trained_on = {base for _, of_job, base in in_use(session) if base and of_job == job.name}
    own_frozen = None if job.base_state else job.frozen
    pinned = {
        *filter(None, (own_frozen, job.local_start, job.initial, job.restart_model)),
        *filter(None, [queries.rival_model(job)]),
        *trained_on,
        *(above.models() if (above := mirror.of(job.upstream)) else ()),
    }
    needed = {*kept, *pinned, *mixing.needed_models(job)}
    if job.state in ("finished", "cancelled"):  # One that has failed may be resumed.
        return needed, set()
    return {*needed, *filter(None, [job.optimizer])}, {*kept[:1], *pinned}


def _collect_stale(aggregator: Aggregator, prefix: str, needed: Collection[str]) -> None:
    """Requests write these blobs, so a young one's row may be still to come."""
    for name, written_at in aggregator.blobs.children(prefix).items():
        if name not in needed and time.time() - written_at > model_files.INBOX_SECONDS:
            aggregator.blobs.delete(f"{prefix}/{name}")


def _collect_promoted(aggregator: Aggregator) -> None:
    """Spent ones go at once, as the one writer: promoting one again then finds that it is gone."""
    listed = aggregator.blobs.children(PROMOTED)
    with aggregator.database.read() as session:
        needed = promotions.kept_hashes(session)
    if unneeded := listed.keys() - needed:
        with aggregator.transaction() as tx:
            for sha256 in promotions.spent_among(tx.session, unneeded):
                aggregator.blobs.delete(promoted_key(sha256))
        _collect_stale(aggregator, PROMOTED, needed)


def _collect_without_job(aggregator: Aggregator) -> None:
    """Of a submission that was cut, or of a round that was being averaged as its job went."""
    listed = set(aggregator.blobs.children(deletion.JOBS))
    with aggregator.database.read() as session:
        listed.difference_update(session.exec(select(JobRow.name)))
    for name in listed:
        for folder in deletion.folders_of(name):
            _collect_stale(aggregator, folder, ())


def _collect_uploads(aggregator: Aggregator) -> None:
    listed = {  # before the query, so that none is newer
        name: set(aggregator.uploads.tidy(name, methodcaller("children", uploads.UPLOADS)) or ())
        for name in aggregator.uploads.stores
    }
    with aggregator.transaction() as tx:
        needed = with_needed_uploads(tx.session)
        for assignment in set(tx.session.exec(select(UploadRow.assignment))) - needed:
            uploads.forget_all_but(tx, assignment, None)
    for name, found in listed.items():
        for assignment in found - needed:
            delete = methodcaller("delete_below", f"{uploads.UPLOADS}/{assignment}")
            aggregator.uploads.tidy(name, delete)


def _collect_models(aggregator: Aggregator) -> None:
    with aggregator.database.read() as session:
        jobs = session.exec(select(JobRow).where(~col(JobRow.collected))).all()
        needs = [needed_models(session, job) for job in jobs]
    for job, need in zip(jobs, needs, strict=True):
        listed = set(_unneeded(aggregator, job, *need))
        if listed or _standstill(job):
            _delete_models(aggregator, job.name, listed, _standstill(job))


def _unneeded(
    aggregator: Aggregator, job: JobRow, models: set[str], downloadable: set[str]
) -> list[str]:
    keys = aggregator.models.unneeded(models_folder(job.name), models, downloadable)
    if _is_chained(job):
        # A rollback may make any of its models the latest.
        ends = models if downloadable else ()
        keys += aggregator.models.differences.unneeded(job.name, ends, job.changing_bytes)
    return keys


def _is_chained(job: JobRow) -> bool:
    return COMPRESSIONS[job.spec["compression"]].chained


def _standstill(job: JobRow) -> tuple[str, int, str | None] | None:
    """None unless the job makes no models for now. It differs if the job has moved meanwhile."""
    is_still = job.state in ENDED or job.resting
    return (job.state, job.runs_done, job.restart_model) if is_still else None


def _delete_models(aggregator: Aggregator, name: str, listed: set[str], standstill: object) -> None:
    """As the one writer, since a model that is being made has a blob before it has a row.

    Only what was listed beforehand goes, as a replica can lose that turn without noticing.
    """
    with aggregator.transaction() as tx:
        if (job := tx.session.get(JobRow, name)) is None or job.deleted:
            return
        if queries.latest_round(tx.session, name).state != "averaging":
            unneeded = _unneeded(aggregator, job, *needed_models(tx.session, job))
            for key in listed.intersection(unneeded):
                aggregator.blobs.delete(key)
            if standstill and standstill == _standstill(job):
                aggregator.blobs.settle(models_folder(name))
                if _is_chained(job):
                    aggregator.blobs.settle(differences_folder(name))
                job.collected = True
    if job.collected:
        aggregator.models.unload(name)


def _collect_bases(aggregator: Aggregator) -> None:
    """A base goes with the last job that uses it. As with models, this is the one writer."""
    with aggregator.database.read() as session:
        needed = bases.needed(session)
    if listed := set(aggregator.models.unneeded(BASES, *needed)):
        with aggregator.transaction() as tx:
            closing = select(RoundRow).where(RoundRow.state == "averaging", RoundRow.number == 0)
            if not tx.session.exec(closing).first():
                unneeded = aggregator.models.unneeded(BASES, *bases.needed(tx.session))
                for key in listed.intersection(unneeded):
                    aggregator.blobs.delete(key)
