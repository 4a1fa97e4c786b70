"""Offers published code to the devices that trust its key, and hears how their trials went."""

from collections.abc import Mapping, Sequence
from functools import cache

from sqlmodel import Session, col, select, update

from emberfl_aggregator.decisions import publishing
from emberfl_aggregator.service import queries
from emberfl_aggregator.service.context import Aggregator
from emberfl_aggregator.service.jobs import publications
from emberfl_aggregator.service.refusals import NotFoundError
from emberfl_aggregator.service.rounds import adoption, conditions
from emberfl_aggregator.store.repositories import MAIN, Piece, StoredBytes
from emberfl_aggregator.store.tables import (
    AssignmentRow,
    DeviceRow,
    JobRow,
    LabelRow,
    OfferRow,
    ParticipantRow,
    PublicationRow,
)
from emberfl_shared.views import ENDED
from emberfl_shared.wire.protocol import CodeOffer, TaskCode, TrialVerdict
from emberfl_shared.wire.publications import TRUSTS, Publication
from emberfl_shared.wire.troubles import ERROR_MEANINGS


def trusts(device: DeviceRow, key_id: str) -> bool:
    return queries.packed([TRUSTS + key_id]) in (device.can or "")


class CodeOrders:
    """For many devices at once. It makes no query for those that trust no key."""

    def __init__(self, session: Session, devices: Mapping[str, DeviceRow]) -> None:
        self._session = session
        self._jobs, self._last_job = cache(self._read_jobs), cache(self._read_last_job)
        trusting = [name for name, device in devices.items() if f"({TRUSTS}" in (device.can or "")]
        self._published = session.exec(select(PublicationRow)).all() if trusting else ()
        self._tasks = queries.offers_of(session, trusting if self._published else ())
        self._labels: set[tuple[str, str]] = set()
        if self._published:
            labels = select(LabelRow.device, LabelRow.label)
            self._labels.update(session.exec(labels.where(col(LabelRow.device).in_(trusting))))

    def offer(self, device: DeviceRow) -> CodeOffer | None:
        offers = (self._offer(device, task) for task in sorted(self._tasks[device.name]))
        return next(filter(None, offers), None)

    def spent(self, device: DeviceRow, in_hand: Sequence[AssignmentRow]) -> dict[str, list[str]]:
        """By task, the earlier code that the device keeps and that no job needs any more."""
        spent = {}
        for task, told in device.task_codes.items():
            # A job with no model yet may be about to pin the earlier code.
            if told.get("kept") and all(job.layout_sha256 for job in self._jobs(task)):
                rounds = [queries.round_of(self._session, assignment) for assignment in in_hand]
                digests = [j.task_digest for j in self._jobs(task)] + [
                    r.task_digest for r in rounds
                ]
                needed = {TaskCode(digest=digest).mark for digest in digests}
                spent[task] = [mark for mark in told["kept"] if mark not in needed]
        return {task: marks for task, marks in spent.items() if marks}

    def _offer(self, device: DeviceRow, task: str) -> CodeOffer | None:
        in_order = sorted(self._published, key=lambda row: row.published_at)
        rows = {r.version: r for r in in_order if r.task == task and trusts(device, r.key_id)}
        told = device.task_codes.get(task)  # None if its code cannot be loaded
        if not rows or told == {}:
            return None
        jobs = {
            adoption.code_of(job): job
            for job in self._jobs(task)
            if not job.spec.get("only")
            and all((device.name, label) in self._labels for label in job.spec["target"])
        }
        last = None if jobs else self._last_job(task)
        trial = publishing.next_trial(
            list(rows),
            told.get("version") if told else None,
            list(jobs),
            adoption.code_of(last) if last else publishing.JobCode(),
            device.trials.get(task, {}),
        )
        if trial is None:
            return None
        version, job = trial[0], jobs.get(trial[1], last)
        return CodeOffer(
            publication=Publication(**rows[version].signed),
            trial=trial[1].key,
            recipe=queries.spec_of(job).recipe() if job else None,
            statistics=(job.statistics or {}) if job else {},
            layout_sha256=job.layout_sha256 if job else None,
        )

    def _read_jobs(self, task: str) -> Sequence[JobRow]:
        unended = select(JobRow).where(JobRow.task == task, col(JobRow.state).not_in(ENDED))
        return self._session.exec(unended.order_by(col(JobRow.submitted_at))).all()

    def _read_last_job(self, task: str) -> JobRow | None:
        listed = select(JobRow).where(JobRow.task == task, queries.IS_LISTED)
        return self._session.exec(listed.order_by(col(JobRow.submitted_at).desc()).limit(1)).first()


def archive(aggregator: Aggregator, device: str, sha256: str) -> StoredBytes:
    tasks = select(OfferRow.task).where(OfferRow.device == device)
    query = select(PublicationRow).where(PublicationRow.sha256 == sha256)
    with aggregator.database.read() as session:
        rows = session.exec(query.where(col(PublicationRow.task).in_(tasks)))
        is_due = any(trusts(session.get_one(DeviceRow, device), row.key_id) for row in rows.all())
    key = publications.archive_key(sha256)
    if not is_due or (size := aggregator.blobs.size(key)) is None:
        raise NotFoundError("no such code is published for this device")
    return StoredBytes(aggregator.uploads, [Piece(MAIN, key, size)])


def hear_verdict(aggregator: Aggregator, name: str, verdict: TrialVerdict) -> None:
    task, version, error = verdict.task, verdict.version, verdict.error
    with aggregator.transaction() as tx:
        device = tx.session.get_one(DeviceRow, name)
        of_task = select(PublicationRow.version).where(PublicationRow.task == task)
        if version not in (published := set(tx.session.exec(of_task))):
            return
        unended = select(JobRow).where(JobRow.task == task, col(JobRow.state).not_in(ENDED))
        jobs = {adoption.code_of(job).key: job.name for job in tx.session.exec(unended)}
        known = {v: said for v, said in device.trials.get(task, {}).items() if v in published}
        said = error or (publishing.FITS if verdict.fits else publishing.DIFFERS)
        if known.get(version, {}).get(verdict.trial) == said:
            return
        earlier = {key: old for key, old in known.get(version, {}).items() if key in jobs}
        known[version] = earlier | {verdict.trial: said}
        device.trials = device.trials | {task: known}
        trouble = error and f"version {version} was refused: {ERROR_MEANINGS[error]}"
        conditions.hear_trial(device, task, trouble)
        if trouble:
            tx.tell("task_refused", f"on {name}, {task} {trouble}", device=name)
        else:
            story = f"{name} has tried version {version} of {task}, and holds it"
            tx.tell("task_tried", story, device=name)
            own = (col(ParticipantRow.device) == name, col(ParticipantRow.job).in_(jobs.values()))
            tx.session.exec(update(ParticipantRow).where(*own).values(rests_until=0))


def hear_restart(device: DeviceRow, codes: Mapping[str, TaskCode]) -> None:
    """Its owner may have mended what made a trial fail, or it may have lost its files."""
    if device.trials:
        device.trials = {
            task: {v: said for v, said in device.trials[task].items() if v == codes[task].version}
            for task in device.trials.keys() & codes.keys()
        }
        for task in list(device.trials):
            publications.forget_failures(device, task)
