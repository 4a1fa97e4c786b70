"""Holds each job to one version of its task's code."""

from collections.abc import Collection, Mapping
from typing import Any

from sqlmodel import Session, col, select

from emberfl_aggregator.decisions.task_versions import most_common
from emberfl_aggregator.service import queries
from emberfl_aggregator.service.context import Transaction
from emberfl_aggregator.store.tables import AssignmentRow, DeviceRow, JobRow, OfferRow, RoundRow
from emberfl_shared.errors import EmberError
from emberfl_shared.job_spec import JobSpec
from emberfl_shared.views import ENDED
from emberfl_shared.wire.protocol import TaskCode

FINDING_OUT = TaskCode()


def of_job(job: JobRow) -> TaskCode:
    return TaskCode(version=job.task_version, digest=job.task_digest)


def hear(device: DeviceRow, codes: Mapping[str, TaskCode]) -> bool:
    """Whether they are news."""
    told = {task: code.model_dump(mode="json", exclude_none=True) for task, code in codes.items()}
    if is_news := told != device.task_codes:
        device.task_codes = told
    return is_news


def learn_needs(tx: Transaction, codes: Mapping[str, TaskCode]) -> None:
    """A job that began on older agents alone has not heard of them."""
    for task, code in codes.items():
        if code.needs and code.digest:
            of_it = select(JobRow).where(JobRow.task == task, JobRow.task_digest == code.digest)
            for job in tx.session.exec(of_it.where(col(JobRow.state).not_in(ENDED))):
                job.task_needs = sorted({*job.task_needs, *code.needs})


def held(session: Session, task: str, names: Collection[str]) -> dict[str, TaskCode | None]:
    """Without their needs, which older agents do not give for the same code."""
    wanted = set(names)
    return {
        name: None
        if code is None
        else TaskCode(version=code.get("version"), digest=code.get("digest"))
        for name, code in _told(session, task)
        if name in wanted
    }


def _told(session: Session, task: str) -> list[tuple[str, dict[str, Any] | None]]:
    """A device that has joined but not yet checked in is still finding out."""
    query = select(DeviceRow.name, DeviceRow.run, DeviceRow.task_codes).join(OfferRow)
    found = session.exec(query.where(OfferRow.task == task))
    return [(name, codes.get(task) if run else {}) for name, run, codes in found]


def needs_of_code(session: Session, task: str, code: TaskCode | None) -> list[str]:
    """What it asks of an agent, by the word of any device that has it."""
    if code is None or code.digest is None:
        return []
    same = (told for _, told in _told(session, task) if told and told.get("digest") == code.digest)
    return sorted({need for told in same for need in told.get("needs", ())})


def usual_needs(session: Session, spec: JobSpec, names: Collection[str]) -> list[str]:
    """Of the code that a new job on these devices will run."""
    codes = held(session, spec.task, names).values()
    usual = most_common(
        c for c in codes if c and c.digest and spec.task_version in (None, c.version)
    )
    return needs_of_code(session, spec.task, usual)


def with_named_version(session: Session, spec: JobSpec, names: list[str]) -> list[str]:
    if spec.task_version is None:
        return names
    versions = {n: code and code.version for n, code in held(session, spec.task, names).items()}
    if fitting := [name for name in names if versions[name] in (None, spec.task_version)]:
        return fitting
    offered = ", ".join(sorted(set(map(str, versions.values()))))
    raise EmberError(
        f"task_version: no device has version {spec.task_version} of {spec.task!r}, only {offered}"
    )


def require_validation(session: Session, spec: JobSpec, names: Collection[str]) -> None:
    """For a gate. A task that has the method but finds no data fails its first round instead."""
    if not spec.is_gated:
        return
    codes = (code for name, code in _told(session, spec.task) if name in names)
    if not any((code or {}).get("validates", True) for code in codes):
        raise EmberError(
            f"if_better needs validation data, and the task {spec.task!r} has no "
            "validation_dataset; give it one, or leave if_better out"
        )


def with_usual_code(
    tx: Transaction, job: JobRow, row: RoundRow, names: Collection[str]
) -> set[str]:
    """Of these devices, those with the code that most have. The first model pins it."""
    codes = held(tx.session, job.task, names)
    if FINDING_OUT in codes.values() and not row.overtime:
        return set()
    usual = most_common(codes.values())
    if usual and usual.version:
        job.task_needs = needs_of_code(tx.session, job.task, usual)
    else:  # Agents of 0.1.0 do not say, so any other device speaks for them, even one that is off.
        fleet = tx.session.exec(queries.eligible_for(job).where(queries.IS_USABLE)).all()
        job.task_needs = usual_needs(tx.session, queries.spec_of(job), fleet)
    if job.task_needs:
        able = set(tx.session.exec(queries.usable_by(job)))
        codes = {name: code for name, code in codes.items() if name in able}
        usual = usual or most_common(codes.values())
    return {name for name, code in codes.items() if code == usual}


def pin_needs(session: Session, job: JobRow) -> None:
    """Its first model has just pinned the code, which may have been unknown when it was ordered."""
    job.task_needs = sorted({*job.task_needs, *needs_of_code(session, job.task, of_job(job))})


def adopt_mended(tx: Transaction, job: JobRow, row: RoundRow) -> None:
    """Until it has its first update, a job follows code that has been mended on all its devices."""
    if row.number != 1 or not job.task_digest or queries.fleet_of(tx.session, job):
        return
    begun = select(AssignmentRow.id).where(AssignmentRow.job == job.name, AssignmentRow.round == 1)
    if tx.session.exec(begun.where(AssignmentRow.state != "failed")).first():
        return
    codes = held(tx.session, job.task, tx.session.exec(queries.eligible_for(job)).all())
    if usual := most_common(c for c in codes.values() if c and c.version == job.task_version):
        job.task_digest = row.task_digest = usual.digest
        job.task_needs = needs_of_code(tx.session, job.task, usual)
