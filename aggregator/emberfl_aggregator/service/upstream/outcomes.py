"""What the upstream is given for a series of local rounds."""

from collections.abc import Sequence
from typing import BinaryIO

from sqlmodel import Session, col, select

from emberfl_aggregator.decisions.merging import averaging
from emberfl_aggregator.decisions.sites import pooled_scores
from emberfl_aggregator.decisions.sites.mirror import Mirror, SentUpdate
from emberfl_aggregator.service import queries
from emberfl_aggregator.service.context import Aggregator, Transaction
from emberfl_aggregator.service.rounds import scores
from emberfl_aggregator.service.upstream import course, series
from emberfl_aggregator.store.models import model_key
from emberfl_aggregator.store.tables import AssignmentRow, JobRow, RoundRow
from emberfl_shared import codec
from emberfl_shared.lazy_tensors import read_from
from emberfl_shared.statistics import pooling
from emberfl_shared.system.durable import sha256_of
from emberfl_shared.updates.pipeline import UpdatePipeline
from emberfl_shared.wire.conditions import Concerns
from emberfl_shared.wire.privacy import Spent
from emberfl_shared.wire.protocol import Failure, Result


def hand_in(aggregator: Aggregator, name: str, file: BinaryIO) -> Result | Failure:
    """Of a series that is done. Its tensors go to `file`, with the same bytes after any cut."""
    with aggregator.database.read() as session:
        job = queries.job_named(session, name)
        mirror = series.mirror_of(job)
        first = session.get_one(RoundRow, (name, mirror.first))
        counted = queries.counted_in(session, name, first.number)
        results = {a.device: Result.model_validate(a.result) for a in counted}
        if first.kind == "initialize":
            file.writelines(codec.encode(aggregator.models.read(name, str(job.initial)), {}))
            return next(iter(results.values())).model_copy(update={"sha256": _hash_of(file)})
        if first.kind == "describe":
            if not (told := {device: r for device, r in results.items() if r.report}):
                return course.common_failure(queries.assignments_in(session, first))
            total = pooling.add(r.report for r in told.values() if r.report)
            share = pooled_scores.share(told, session.exec(queries.eligible_for(job)).all())
            return Result(report=total, devices=total.devices, site=share)
        scored = _scores(session, job, mirror, first, counted)
        if first.kind == "evaluate":
            return (
                scored if results else course.common_failure(queries.assignments_in(session, first))
            )
        last = series.last_trained(session, name)
        assert last
        sent = mirror.sent_for(mirror.work.id) or SentUpdate(
            assignment=mirror.work.id, local_round=last.number, model=last.model
        )
        figures = _figures(session, job, mirror.first, sent.local_round)
    if not figures:  # The guard has left every update out.
        record(aggregator, name, sent.model_copy(update={"refused": True}))
        return Failure(error="diverged")
    _write_update(aggregator, mirror, sent, file)
    return scored.model_copy(update=figures | {"sha256": _hash_of(file)})


def settle(aggregator: Aggregator, /, name: str, assignment: str, **verdict: bool) -> None:
    with aggregator.database.read() as session:
        sent = series.mirror_of(queries.job_named(session, name)).sent_for(assignment)
    if sent:
        record(aggregator, name, sent.model_copy(update=verdict))


def record(aggregator: Aggregator, name: str, sent: SentUpdate) -> None:
    with aggregator.transaction() as tx:
        _record(tx, name, sent)


def _record(tx: Transaction, name: str, sent: SentUpdate) -> None:
    job = queries.job_named(tx.session, name)
    series.keep(job, series.mirror_of(job).with_sent(sent))


def _write_update(aggregator: Aggregator, mirror: Mirror, sent: SentUpdate, file: BinaryIO) -> None:
    models, work = aggregator.models, mirror.work
    record(aggregator, work.job, sent)  # Later rounds would have its model collected.
    earlier = mirror.sent_for(mirror.builds_on)
    owed = models.read(work.job, earlier.remainder) if earlier and earlier.remainder else {}
    layout = models.layout(work.job, str(work.layout_sha256))
    pipeline = UpdatePipeline(work.recipe, layout, models.load(work.job, str(work.model)))
    chunks, left = pipeline.encode(models.load(work.job, str(sent.model)), owed)
    file.writelines(chunks)
    while left:
        remainder = models.save(work.job, left)
        with aggregator.transaction() as tx:
            if aggregator.blobs.size(model_key(work.job, remainder)):  # Or it was just collected.
                _record(tx, work.job, sent.model_copy(update={"remainder": remainder}))
                break


def _hash_of(file: BinaryIO) -> str:
    file.flush()
    return sha256_of(read_from(file, 0))


def _scores(
    session: Session, job: JobRow, mirror: Mirror, first: RoundRow, counted: Sequence[AssignmentRow]
) -> Result:
    """Only of the upstream's own model, which a series that carries work did not begin with."""
    spent = None
    if queries.spec_of(job).privacy.epsilon:
        spent = Spent(
            epsilon=job.epsilon_spent,
            in_run=job.epsilon_spent_in_run if job.run_began_at else None,
            exhausted=course.is_spent(session, job),
        )
    if first.base_model != mirror.work.model:
        return Result(spent=spent)
    in_time = [a for a in counted if a.round == first.number]
    everyone = (*in_time, *scores.quarantined_in(session, first))
    results = {a.device: Result.model_validate(a.result or {}) for a in everyone}
    trusted = set(queries.fleet_of(session, job))
    rivals = {name: r.rival for name, r in results.items() if r.rival and name in trusted}
    # The gate compares the two models on the same samples.
    own = {
        n: r.evaluation for n, r in results.items() if r.evaluation and (n in rivals or not rivals)
    }
    fleet = session.exec(queries.eligible_for(job)).all()
    return Result(
        evaluation=pooled_scores.pool(own, fleet),
        rival=pooled_scores.pool(rivals, fleet),
        label_check=pooled_scores.pool_checks(results[a.device].label_check for a in in_time),
        spent=spent,
    )


def _figures(session: Session, job: JobRow, first: int, last: int) -> dict[str, object]:
    """Each device weighs once, however many of these rounds it counted in."""
    counted_in = col(AssignmentRow.counted_in)
    query = select(AssignmentRow).where(
        AssignmentRow.job == job.name,
        counted_in.between(first, last),
        col(AssignmentRow.remark).is_(None),
    )
    every = [
        (a.device, Result.model_validate(a.result))
        for a in session.exec(query.order_by(counted_in))
    ]
    if not (results := list(dict(every).values())):
        return {}
    losses = [(r.loss, r.samples) for _, r in every if r.loss is not None]
    local_rounds = queries.spec_of(job).local_rounds
    return {
        "samples": sum(result.samples for result in results),
        "devices": sum(result.devices for result in results),
        "skipped_samples": sum(result.skipped_samples for result in results),
        "steps": max(result.steps or 0 for result in results) or None,
        "loss": averaging.weighted_mean(losses) if losses else None,
        "step_seconds": max(r.step_seconds or 0 for r in results) * local_rounds or None,
        "concerns": Concerns(inexact=job.inexact),
    }
