"""The operator's view of published task code."""

from collections import Counter
from typing import Any

from sqlmodel import col, select

from emberfl_aggregator.decisions.publishing import DIFFERS, FITS
from emberfl_aggregator.service import queries
from emberfl_aggregator.service.context import Aggregator, Transaction, moment
from emberfl_aggregator.service.devices import code_offers
from emberfl_aggregator.service.jobs import publications
from emberfl_aggregator.service.rounds import adoption, left_out
from emberfl_aggregator.service.views.progress import Progress
from emberfl_aggregator.store.tables import DeviceRow, JobRow, PublicationRow
from emberfl_shared.views import ENDED
from emberfl_shared.views.publications import PublicationView
from emberfl_shared.wire.publications import Publication, key_fingerprint, key_id, rank
from emberfl_shared.wire.troubles import ERROR_MEANINGS

_TROUBLE_FIRST = ("refused", "awaited", "untrusting")
_TELLING = "task_codes can trials expected_by run pause"  # Whole rows take ten times as long.


def list_publications(aggregator: Aggregator) -> list[PublicationView]:
    with aggregator.database.read() as session:
        return [
            _view(Progress(aggregator, session).reading, row)
            for row in publications.latest(session)
        ]


def show(aggregator: Aggregator, signed: Publication) -> PublicationView:
    with aggregator.database.read() as session:
        row = session.get_one(PublicationRow, (signed.task, key_id(signed.key), signed.version))
        return _view(Progress(aggregator, session).reading, row)


def advice(tx: Transaction, job: JobRow) -> list[str]:
    """Why a job does not run the latest version that is published."""
    rows = publications.latest(tx.session) if job.state not in ENDED else ()
    versions = {row.version for row in rows if row.task == job.task}
    return [
        f"Version {version} of the task is published, and {_standing(tx, job, version)}."
        for version in sorted(versions, key=rank)
        if job.layout_sha256 and rank(version) > rank(job.task_version)
    ]


def _view(tx: Transaction, row: PublicationRow) -> PublicationView:
    signed = Publication(**row.signed)
    offering = queries.targeted(row.task, ()).where(~col(DeviceRow.revoked))
    told = offering.add_columns(*(getattr(DeviceRow, name) for name in _TELLING.split()))
    found = tx.session.connection().execute(told.order_by(col(DeviceRow.name))).all()
    states = {device.name: _state(device, row, tx.now) for device in found}
    counts = Counter(state for state, _ in states.values())
    lacking = [(n, why) for s in _TROUBLE_FIRST for n, (state, why) in states.items() if state == s]
    unended = select(JobRow).where(JobRow.task == row.task, col(JobRow.state).not_in(ENDED))
    jobs = tx.session.exec(unended.where(queries.IS_LISTED).order_by(col(JobRow.name))).all()
    return PublicationView(
        **signed.model_dump(exclude={"key"}),
        key=key_fingerprint(signed.key),
        published_at=moment(row.published_at),
        published_by=row.published_by,
        held=counts["held"],
        awaited=counts["awaited"],
        refused=counts["refused"],
        untrusting=counts["untrusting"],
        lacking=dict(lacking[: left_out.MOST_NAMED]),
        jobs={job.name: _standing(tx, job, row.version) for job in jobs},
    )


def _state(device: Any, row: PublicationRow, now: float) -> tuple[str, str]:
    held = device.task_codes.get(row.task, {}).get("version")
    if held == row.version:
        return "held", ""
    if held and rank(held) > rank(row.version):
        return "refused", f"it has the higher version {held}"
    if device.can is not None and not code_offers.trusts(device, row.key_id):
        return "untrusting", "it does not trust this key, or has no lasting storage for code"
    for said in device.trials.get(row.task, {}).get(row.version, {}).values():
        if said not in (FITS, DIFFERS):
            return "refused", f"refused: {ERROR_MEANINGS[said]}"
    return "awaited", left_out.why_away(device, now) or "it tries it between assignments"


def _standing(tx: Transaction, job: JobRow, version: str) -> str:
    if job.layout_sha256 is None:
        return "the job has yet to choose its code"
    if rank(job.task_version) >= rank(version):
        return f"the job runs version {job.task_version}"
    latest = queries.latest_round(tx.session, job.name)
    if obstacle := adoption.readiness(tx, job, latest, version).obstacle:
        return f"the job keeps version {job.task_version}: {obstacle}"
    return "the job takes it up with its next round"
