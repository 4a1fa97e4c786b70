"""Opens the local rounds of an assignment from above. Each step is one transaction."""

from typing import Any

from sqlmodel import Session, col, select, update

from emberfl_aggregator.decisions import program, rounds
from emberfl_aggregator.decisions.orchestration import driver
from emberfl_aggregator.decisions.sites import mirror as mirrors
from emberfl_aggregator.decisions.sites.mirror import Carry, Mirror
from emberfl_aggregator.service import queries
from emberfl_aggregator.service.context import Aggregator, Transaction
from emberfl_aggregator.service.rounds import assignments, round_driver, runs, scores
from emberfl_aggregator.service.rounds.site_rounds import IS_FROM_ABOVE
from emberfl_aggregator.service.rounds.stored_job import StoredJob
from emberfl_aggregator.store.models import model_key
from emberfl_aggregator.store.tables import (
    AssignmentRow,
    JobRow,
    ParticipantRow,
    PromotionRow,
    RoundRow,
)
from emberfl_shared.job_spec import JobSpec
from emberfl_shared.tensors import layout_bytes
from emberfl_shared.views import ENDED, JobState
from emberfl_shared.wire.layout import sent
from emberfl_shared.wire.protocol import Assignment
from emberfl_shared.wire.sites import Briefing


def mirror_of(job: JobRow) -> Mirror:
    return Mirror.model_validate(job.upstream)


def keep(job: JobRow, mirror: Mirror) -> None:
    job.upstream = mirror.model_dump(mode="json", exclude_defaults=True)


def models_of(work: Assignment) -> list[str]:
    """That the site must hold before it begins."""
    rival = work.rival.model if work.rival else None
    return list(filter(None, (work.model, work.local_start, rival)))


def _make_way(aggregator: Aggregator, work: Assignment, briefing: Briefing) -> bool:
    """Whether no earlier round is left open. One whose updates can be carried over may finish."""
    with aggregator.transaction() as tx:
        if (job := tx.session.get(JobRow, work.job)) is None:
            return True
        row, mirror = queries.latest_round(tx.session, job.name), mirror_of(job)
        spec, goes_on = queries.spec_of(job), work.kind == mirror.work.kind == "train"
        if not goes_on or spec.reproducible or mirrors.goes_back(mirror, briefing):
            round_driver.stop(tx, job, "the upstream has moved on")
        elif row.state == "open":
            at_work = queries.undecided_in(tx.session, job.name)
            is_enough = (
                len(queries.counted_in(tx.session, job.name, row.number)) >= spec.least_updates
            )
            if is_enough and (row.overtime or not at_work):
                round_driver.drive(tx, row, rounds.Forced("the upstream has moved on"))
            elif not at_work:
                round_driver.drop(tx, row, "the upstream has moved on")
        return row.state in ("closed", "dropped")


def begin(aggregator: Aggregator, work: Assignment, briefing: Briefing, above: JobSpec) -> bool:
    """False while an earlier round is open, or if one of its models has been collected.

    It makes way itself, as the site goes on without the uplink while a download is cut.
    """
    if not _make_way(aggregator, work, briefing):
        return False
    with aggregator.database.read() as session:
        known, trained = session.get(JobRow, work.job), last_trained(session, work.job)
    before, start, carry = mirror_of(known) if known else None, work.model, None
    if before and trained:
        carry = mirrors.carry(above, before, trained.number, briefing)
        if carry and work.kind == "train":
            start = _caught_up(aggregator, before, str(trained.model), work, carry)
    if briefing.layout:
        aggregator.models.save_layout(work.job, briefing.layout)
    with aggregator.transaction() as tx:
        needed = filter(None, (*models_of(work), start))
        if not all(aggregator.blobs.size(model_key(work.job, model)) for model in needed):
            return False
        job = _job_for(tx, work, briefing, above)
        _pin(tx, job, work, briefing)
        last = trained.number if trained else 0
        first = last + 1 if work.model else work.round
        _clear_from(tx, job, first, before.first if before else first)
        keep(job, _next_mirror(before, work, briefing, first, carry))
        if carry:
            _tell_of(tx, work, carry)
        if start:
            _start_from(tx, job, last, start, _earlier_round(before, work, briefing, carry))
        to_come = max((work.rounds or above.rounds) - work.round + 1, 1) * above.local_rounds
        job.last_round = last + to_come * (work.kind != "evaluate")
        _open(tx, job, first)
    return True


def go_on(aggregator: Aggregator, *, cut_off: bool) -> None:
    """Opens the next round of each series that has one."""
    with aggregator.database.read() as session:
        if not _due(session, cut_off):
            return
    with aggregator.transaction() as tx:
        for job, closed in _due(tx.session, cut_off):
            first = mirror_of(job).first
            if closed.number > first:
                _drop_sums(tx, job, closed.number)
            if closed.number - first + 1 == queries.spec_of(job).local_rounds:
                tx.tell("notice", f"job {job.name} goes on without the uplink", job=job.name)
            _open(tx, job, closed.number + 1)


def end(tx: Transaction, job: JobRow, state: JobState, why: str) -> None:
    if job.state not in ENDED:
        round_driver.stop(tx, job, why)
        _drop_sums(tx, job, mirror_of(job).first)
        job.state, job.reason, job.resting, job.collected = state, why, False, False
        tx.chores = True
        tx.tell("notice", f"job {job.name} has ended: {why}", job=job.name)


def last_trained(session: Session, job: str) -> RoundRow | None:
    newest = queries.trained_rounds(job).order_by(col(RoundRow.number).desc())
    return session.exec(newest.limit(1)).first()


def _due(session: Session, cut_off: bool) -> list[tuple[JobRow, RoundRow]]:
    running = select(JobRow).where(IS_FROM_ABOVE, JobRow.state == "running", ~col(JobRow.resting))
    due = []
    for job in session.exec(running).all():
        row = queries.latest_round(session, job.name)
        if row.state == "closed" and row.kind == "train":
            spec, done = queries.spec_of(job), row.number - mirror_of(job).first + 1
            is_allowed = done < mirrors.rounds_allowed(spec, cut_off=cut_off)
            due += [(job, row)] * (is_allowed and program.trains_in(spec, row.number + 1))
    return due


def _open(tx: Transaction, job: JobRow, number: int) -> None:
    mirror, earlier = mirror_of(job), tx.session.get(RoundRow, (job.name, number - 1))
    stored = StoredJob(tx, job, earlier)
    driver.open_round(stored, number)
    row = stored.round
    seen = mirrors.as_seen_by_devices(mirror.work, stored.spec.local_rounds, number - mirror.first)
    start = max(number - 1, 0) if row.started_from is None else row.started_from
    row.upstream = seen | {"starts_from": start}


def _caught_up(
    aggregator: Aggregator, before: Mirror, own: str, work: Assignment, carry: Carry
) -> str:
    models, job = aggregator.models, work.job
    layout = models.layout(job, str(work.layout_sha256))
    hashes = (before.work.model, carry.since, own, work.model)
    base, since, mine, theirs = (models.read(job, str(sha256)) for sha256 in hashes)
    return models.save(job, mirrors.caught_up(layout, base, since, mine, theirs, carry))


def _job_for(tx: Transaction, work: Assignment, briefing: Briefing, above: JobSpec) -> JobRow:
    offering = queries.targeted(above.task, ()).where(queries.IS_USABLE)
    devices = len(tx.session.exec(offering).all())
    spec = mirrors.local_spec(above, devices, most_are_online=briefing.most_are_online)
    settings = spec.model_dump(mode="json")
    if (job := tx.session.get(JobRow, work.job)) is None:
        job = JobRow(
            name=work.job, task=spec.task, spec={}, submitted_spec=settings, submitted_at=tx.now
        )
        tx.session.add(job)
        tx.tell("notice", f"job {job.name} came from the upstream", job=job.name)
    job.spec = settings
    if spec.reproducible and not job.roster:
        job.roster = sorted(tx.session.exec(offering.where(queries.is_able(spec))))
    is_paused_here = job.state == "paused" and mirror_of(job).state != "paused"
    job.state = "paused" if is_paused_here else "running"
    job.reason, job.resting, job.collected, tx.chores = None, False, False, True
    tx.session.flush()
    return job


def _pin(tx: Transaction, job: JobRow, work: Assignment, briefing: Briefing) -> None:
    """What the first model pins in a job of the aggregator's own."""
    theirs = update(ParticipantRow).where(col(ParticipantRow.job) == job.name)
    if (job.task_version, job.task_digest) != (work.task_version, work.task_digest):
        tx.session.exec(theirs.values(rests_until=0, failures_in_a_row=0))
    if job.run_began_at != work.run_began_at:
        tx.session.exec(theirs.values(budget_spent=False))
        job.run_began_at, job.epsilon_spent_in_run = work.run_began_at, 0
    if job.frozen != work.frozen:
        job.frozen, job.base_state = work.frozen, "awaited" if work.frozen else None
    if briefing.layout:
        job.changing_bytes = layout_bytes(sent(briefing.layout))
    job.task_version, job.task_digest = work.task_version, work.task_digest
    job.task_needs, job.layout_sha256 = briefing.task_needs, work.layout_sha256
    job.local_start, job.provided, job.initial = work.local_start, work.provided, None
    told = work.model_dump(
        mode="json", include={"statistics"}, exclude_defaults=True, exclude_computed_fields=True
    )
    job.statistics = told.get("statistics")
    job.gate = None
    if work.rival:
        version = select(PromotionRow.version).where(
            PromotionRow.name == briefing.rival_name, PromotionRow.state == "current"
        )
        job.gate = {
            "name": briefing.rival_name,
            "version": tx.session.exec(version).first(),
            "rival": work.rival.model_dump(mode="json"),
        }
    accepted = briefing.updates.start.accepted
    source = accepted and accepted.job != job.name and tx.session.get(JobRow, accepted.job)
    if source and source.upstream and (number := mirror_of(source).local_round_of(accepted)):
        job.carried_from = {"job": source.name, "round": number}


def _clear_from(tx: Transaction, job: JobRow, number: int, last_first: int) -> None:
    """A round that was dropped, or that only scored, gives its number up."""
    assignments.forget(tx, job, col(AssignmentRow.round) >= number)
    later = select(RoundRow).where(RoundRow.job == job.name, RoundRow.number >= number)
    for row in tx.session.exec(later).all():
        tx.session.delete(row)
    tx.session.flush()
    _drop_sums(tx, job, last_first)


def _drop_sums(tx: Transaction, job: JobRow, since: int) -> None:
    """Late work may have counted since then too."""
    own = select(AssignmentRow).where(AssignmentRow.job == job.name)
    last = col(AssignmentRow.round) >= since
    for assignment in tx.session.exec(own.where(last | (col(AssignmentRow.counted_in) >= since))):
        scores.drop_sums(assignment)


def _next_mirror(
    before: Mirror | None, work: Assignment, briefing: Briefing, first: int, carry: Carry | None
) -> Mirror:
    updates = briefing.updates
    accepted = updates.start.accepted and updates.start.accepted.assignment
    needed = {accepted, *updates.undecided, *(update.assignment for update in updates.kept)}
    needed.discard(work.id)  # An upstream that is back from a backup asks for it anew.
    earlier = [sent for sent in (before.sent if before else ()) if sent.assignment in needed]
    return Mirror(
        submitted_at=briefing.submitted_at,
        work=work.model_copy(update={"statistics": {}, "rival": None}),
        round=briefing.round,
        first=first,
        carried=carry.rounds if carry and work.kind == "train" else 0,
        sent=[sent.model_copy(update={"model": None}) for sent in earlier],
        builds_on=accepted,
    )


def _earlier_round(
    before: Mirror | None, work: Assignment, briefing: Briefing, carry: Carry | None
) -> int | None:
    """The local round whose local tensors go with the model, if it may not be the latest."""
    if before is None or (carry and work.kind == "train"):
        return None
    accepted = briefing.updates.start.accepted
    own = before.local_round_of(accepted) if accepted and accepted.job == work.job else None
    if mirrors.goes_back(before, briefing):
        return own or 0
    return own if work.kind == "evaluate" or work.recipe.reproducible else None


def _start_from(tx: Transaction, job: JobRow, last: int, model: str, earlier: int | None) -> None:
    """The last round ends with the upstream's model in place of its own, as devices then see it."""
    row = tx.session.get(RoundRow, (job.name, last))
    if row is None:
        moments = ("opened_at", "watched_at", "deadline_at", "closed_at")
        known: dict[str, Any] = dict.fromkeys(moments, tx.now) | {"deadline": 0, "state": "dropped"}
        row = RoundRow(job=job.name, number=last, kind="initialize", cohort=1, quorum=1, **known)
        tx.session.add(row)
    if row.state != "closed":
        driver.close(StoredJob(tx, job, row))
        row.reason = "the upstream made it"
    job.restart_model = None
    if earlier is not None and earlier != last:
        runs.start_next_from(job, model, earlier)
    else:
        row.model = model
    tx.session.flush()


def _tell_of(tx: Transaction, work: Assignment, carry: Carry) -> None:
    done = f"the work of {carry.rounds} local round{'s' * (carry.rounds != 1)}"
    fate = (
        f"goes into round {work.round} of the upstream"
        if work.kind == "train"
        else "came too late, as the upstream trains no more"
    )
    tx.tell("notice", f"job {work.job}: {done} {fate}", job=work.job)
