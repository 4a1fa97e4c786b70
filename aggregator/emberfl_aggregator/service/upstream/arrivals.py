"""Stores what has been downloaded from the upstream, once it has proved to be intact."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from sqlmodel import Session, col, select

from emberfl_aggregator.decisions.publishing import DIFFERS, FITS
from emberfl_aggregator.service import queries
from emberfl_aggregator.service.context import Aggregator
from emberfl_aggregator.service.devices import code_offers
from emberfl_aggregator.service.jobs import publications
from emberfl_aggregator.service.models import job_updates, promoting, promotions
from emberfl_aggregator.service.rounds import adoption
from emberfl_aggregator.service.rounds.site_rounds import IS_FROM_ABOVE
from emberfl_aggregator.service.transfers import bases
from emberfl_aggregator.service.upstream import series
from emberfl_aggregator.store.models import base_key, promoted_key
from emberfl_aggregator.store.tables import (
    AssignmentRow,
    DeviceRow,
    JobRow,
    OfferRow,
    PromotionRow,
    PublicationRow,
)
from emberfl_shared import codec
from emberfl_shared.errors import BadBlobError
from emberfl_shared.lazy_tensors import spilled
from emberfl_shared.system.durable import read_chunks, sha256_of
from emberfl_shared.updates.downloads import unpacked
from emberfl_shared.views import ENDED
from emberfl_shared.views.publications import PublishRequest
from emberfl_shared.wire.job_updates import AcceptedUpdate
from emberfl_shared.wire.promotion_parts import PROMOTION_PARTS
from emberfl_shared.wire.protocol import CodeOffer, TrialVerdict
from emberfl_shared.wire.publications import Publication, key_id, rank
from emberfl_shared.wire.sites import PromotedModel


class WantedBase(NamedTuple):
    sha256: str
    path: str  # above
    is_packed: bool


def keep_model(aggregator: Aggregator, job: str, sha256: str, base: str | None, file: Path) -> None:
    earlier = aggregator.models.load(job, base) if base else {}
    if aggregator.models.save(job, unpacked(read_chunks(file), earlier)) != sha256:
        raise BadBlobError("a model arrived damaged")


def wanted_base(aggregator: Aggregator) -> WantedBase | None:
    """Most devices build frozen tensors themselves, so they come only when one cannot."""
    with aggregator.database.read() as session:
        asking = select(AssignmentRow.job).where(
            queries.IS_UNDECIDED, AssignmentRow.problem == bases.NOT_YET
        )
        unasked = (IS_FROM_ABOVE, col(JobRow.base_sender).is_(None), col(JobRow.name).in_(asking))
        for job in session.exec(select(JobRow).where(*unasked, JobRow.base_state == "awaited")):
            path = f"/device/assignments/{series.mirror_of(job).work.id}/models/{job.frozen}"
            return WantedBase(str(job.frozen), path, is_packed=True)
        for row in promotions.from_above(session):
            if row.frozen and not aggregator.blobs.size(base_key(row.frozen)):
                devices = _offering(session, row.task)
                if any(map(_needs_frozen, devices)):
                    path = f"/device/jobs/{row.name}/promotion/frozen"
                    return WantedBase(row.frozen, path, is_packed=False)
    return None


def keep_base(aggregator: Aggregator, wanted: WantedBase, file: Path | None) -> None:
    """With no file, it is in the store already."""
    if file and wanted.is_packed:
        with tempfile.TemporaryFile(dir=aggregator.state) as scratch:
            decoded = codec.Decoder(read_chunks(file), {}).tensors()
            tensors = {name: spilled(array, scratch) for name, array in decoded}
            if aggregator.models.save_base(tensors) != wanted.sha256:
                raise BadBlobError("frozen tensors arrived damaged")
    elif file:
        _put(aggregator, base_key(wanted.sha256), file)
    with aggregator.transaction() as tx:
        bases.mark_stored(tx, wanted.sha256)


def may_get_base(aggregator: Aggregator, sha256: str) -> bool:
    """Whether one of the site's devices is being asked for it."""
    bases.ask_senders(aggregator)
    with aggregator.database.read() as session:
        return any(session.exec(select(JobRow.base_sender).where(JobRow.frozen == sha256)))


def welcome(aggregator: Aggregator, lacked: Sequence[PromotedModel]) -> list[PromotedModel]:
    """Those that would replace no model of the site's own."""
    with aggregator.database.read() as session:
        own = promotions.own_names(session) if lacked else set()
    return [model for model in lacked if model.promotion.job not in own]


def keep_promoted(aggregator: Aggregator, model: PromotedModel, file: Path | None) -> None:
    """With no file, it is in the store already."""
    promotion, key = model.promotion, promoted_key(model.promotion.sha256)
    if file:
        _put(aggregator, key, file)
    row = PromotionRow(
        name=promotion.job,
        job=model.job,
        job_deleted=True,  # Its round is one of the upstream's, and none of a job here.
        task=model.task,
        actor=promotions.FROM_ABOVE,
        frozen=model.frozen,
        making=model.making,
        **promotion.model_dump(exclude={"job"}),
    )
    with aggregator.transaction() as tx:
        # A spent version may have shared the blob, which the next try mends.
        if aggregator.blobs.size(key) and row.name not in promotions.own_names(tx.session):
            promoting.offer(tx, promoting.Staged(row, _local_tensors(tx.session, model.local_from)))
            tx.tell("model_promoted", f"{promoting.story_of(row)} by the upstream")


def lacks_code(aggregator: Aggregator, signed: Publication) -> bool:
    with aggregator.database.read() as session:
        own = (PublicationRow.task == signed.task, PublicationRow.key_id == key_id(signed.key))
        held = session.exec(select(PublicationRow.version).where(*own))
        return all(rank(version) < rank(signed.version) for version in held)


def keep_code(aggregator: Aggregator, signed: Publication, file: Path) -> None:
    """Each device still checks the signature against the keys that its owner trusts."""
    request = PublishRequest.model_construct(publication=signed, archive=file.read_bytes())
    publications.publish(aggregator, promotions.FROM_ABOVE, request)


def verdict_on(aggregator: Aggregator, offer: CodeOffer) -> TrialVerdict | None:
    """The best of its devices', once all that are online and trust the key have tried the code."""
    signed, now = offer.publication, aggregator.clock()
    with aggregator.database.read() as session:
        unended = select(JobRow).where(IS_FROM_ABOVE, col(JobRow.state).not_in(ENDED))
        is_here = offer.trial in {adoption.code_of(job).key for job in session.exec(unended)}
        said = [
            _said(device, signed, offer.trial if is_here else None)
            for device in _offering(session, signed.task)
            if device.expected_by >= now and not device.pause
            if code_offers.trusts(device, key_id(signed.key))
        ]
    if not said or None in said:
        return None
    best = next((word for word in (FITS, DIFFERS) if word in said), said[0])
    return TrialVerdict(
        task=signed.task,
        version=signed.version,
        trial=offer.trial,
        error=None if best in (FITS, DIFFERS) else best,
        fits=best == FITS and is_here,
    )


def _offering(session: Session, task: str) -> Sequence[DeviceRow]:
    query = select(DeviceRow).join(OfferRow).where(OfferRow.task == task, ~col(DeviceRow.revoked))
    return session.exec(query.order_by(col(DeviceRow.name))).all()


def _said(device: DeviceRow, signed: Publication, trial: str | None) -> str | None:
    """With no `trial`, the job that the upstream has in mind is unknown here."""
    verdicts: dict[str, str] = device.trials.get(signed.task, {}).get(signed.version, {})
    held = device.task_codes.get(signed.task, {}).get("version")
    if rank(held) > rank(signed.version):
        return "old_version"
    if trial:
        return verdicts.get(trial)
    return DIFFERS if held == signed.version else next(iter(verdicts.values()), None)


def _needs_frozen(device: DeviceRow) -> bool:
    is_old = device.can is not None and queries.packed([PROMOTION_PARTS]) not in device.can
    return is_old or device.shelf.get("error") == "no_frozen"


def _local_tensors(session: Session, update: AcceptedUpdate | None) -> dict[str, AcceptedUpdate]:
    """Each device's own update that went into this one of the site's."""
    job = session.get(JobRow, update.job) if update else None
    if not (job and job.upstream and (number := series.mirror_of(job).local_round_of(update))):
        return {}
    devices = session.exec(queries.eligible_for(job)).all()
    found = {name: job_updates.start_at(session, name, job, number).accepted for name in devices}
    return {name: accepted for name, accepted in found.items() if accepted}


def _put(aggregator: Aggregator, key: str, file: Path) -> None:
    if sha256_of(read_chunks(file)) != key[-64:]:
        raise BadBlobError("a promoted model arrived damaged")
    aggregator.blobs.put(key, read_chunks(file))
