"""What devices are to do, read for many at once."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import cache, partial

from sqlmodel import Session, col, select

from emberfl_aggregator.decisions.kinds import KINDS
from emberfl_aggregator.service import queries
from emberfl_aggregator.service.context import Aggregator
from emberfl_aggregator.service.devices import handovers
from emberfl_aggregator.service.devices.code_offers import CodeOrders
from emberfl_aggregator.service.models import gate, promotions
from emberfl_aggregator.service.rounds import masked_rounds
from emberfl_aggregator.store.tables import AssignmentRow, DeviceRow, FleetRow, JobRow, LabelRow
from emberfl_shared.updates.catalog import COMPRESSIONS, LONGEST_CHAIN
from emberfl_shared.wire.protocol import Assignment, BaseRequest, Orders, Plan, RemoteCheckpoint
from emberfl_shared.wire.split import Handover

MAX_BASES = 8
_AT_WORK = select(JobRow).where(JobRow.state == "running", ~col(JobRow.resting))
_SENDERS = select(AssignmentRow.device, AssignmentRow.id, JobRow.frozen).join(
    JobRow, col(JobRow.base_sender) == AssignmentRow.id
)


def read(aggregator: Aggregator, names: Sequence[str]) -> list[Orders]:
    with aggregator.database.read() as session:
        made = make(aggregator, session, queries.devices_named(session, names))
    return [made[name] for name in names]


def make(
    aggregator: Aggregator, session: Session, devices: Mapping[str, DeviceRow]
) -> dict[str, Orders]:
    now, in_hand = aggregator.clock(), queries.open_assignments(session, devices)
    running = {job.name: job for job in session.exec(_AT_WORK)}
    running_tasks, promoted = {job.task for job in running.values()}, promotions.current(session)
    tasks = queries.offers_of(session, devices if running or promoted else ())
    labels = defaultdict(set)
    if any(promotion.target or promotion.state == "trial" for promotion in promoted):
        given = select(LabelRow.device, LabelRow.label).where(col(LabelRow.device).in_(devices))
        for name, label in session.exec(given):
            labels[name].add(label)
    wanted_bases = {
        device: BaseRequest(assignment=assignment, sha256=sha256)
        for device, assignment, sha256 in session.exec(_SENDERS)
        if sha256
    }
    holds_keys = any(device.holder_key for device in devices.values())
    sets = masked_rounds.awaiting(session) if holds_keys else {}
    fleet = session.get(FleetRow, FleetRow.ONLY)

    code = CodeOrders(session, devices)
    versions = cache(partial(promotions.versions, session))

    @cache
    def kept(job: str) -> list[str]:
        return list(queries.kept_models(session, running[job]).values())

    def orders_of(device: DeviceRow) -> Orders:
        name = device.name
        due = [a for a in in_hand[name] if a.job in running]
        # It stays with the one in hand, and otherwise takes the oldest.
        current = next((a for a in due if a.id == device.working_on), due[0] if due else None)
        offered = promotions.due(promoted, tasks[name], labels[name])
        splits = handovers.worth_keeping(session, device)
        may_help = any(job in running for jobs in splits.values() for job in jobs)
        return Orders(
            assignment=describe(session, current, kept(current.job), now) if current else None,
            keep=[assignment.id for assignment in in_hand[name]],
            addresses=aggregator.addresses,
            job_running=bool(current or may_help) or not running_tasks.isdisjoint(tasks[name]),
            splits=splits,
            heartbeat_seconds=aggregator.heartbeats.heartbeat,
            idle_seconds=aggregator.heartbeats.idle,
            promotions=promotions.lacked_by(device, offered),
            withdrawn=promotions.spent_on(device, offered, versions),
            send_capabilities=device.can is None,
            sets=sets.get(name, []),
            jobs_deleted=fleet.jobs_deleted if fleet else 0,
            send_base=wanted_bases.get(name),
            code=code.offer(device),
            spent_codes=code.spent(device, in_hand[name]),
        )

    return {name: orders_of(device) for name, device in devices.items()}


def describe(
    session: Session, assignment: AssignmentRow, kept: list[str], now: float
) -> Assignment:
    job = session.get_one(JobRow, assignment.job)
    spec, row = queries.spec_of(job), queries.round_of(session, assignment)
    code = row if row.task_version else job  # Late work keeps the code of its own round.
    rival, rival_local = gate.rival_for(session, job, assignment)
    bases = [model for model in kept if model != row.base_model][:MAX_BASES]
    if COMPRESSIONS[spec.compression].chained and row.number <= LONGEST_CHAIN:
        # A newcomer builds the first model, and fetches only the differences since.
        bases += [m for m in job.seeded if m not in (row.base_model, job.local_start, *bases)]
    checkpoint = None
    if assignment.checkpoint:
        checkpoint = RemoteCheckpoint(step=assignment.checkpoint_step, sha256=assignment.checkpoint)
    described = Assignment(
        id=assignment.id,
        kind="evaluate" if assignment.scores_only else row.kind,
        job=job.name,
        round=row.number,
        rounds=row.rounds_planned,
        attempt=assignment.attempt,
        recipe=spec.recipe(),
        plan=Plan.model_validate(assignment.plan),
        seconds_left=max(0.0, row.deadline_at - now),
        task_version=code.task_version,
        task_digest=code.task_digest,
        layout_sha256=job.layout_sha256,
        model=row.base_model,
        frozen=job.frozen,
        local_start=job.local_start,
        bases=bases,
        seeded=[m for m in job.seeded if m in (row.base_model, job.local_start, *bases)],
        statistics=job.statistics or {},
        turns=assignment.turns,
        terms=masked_rounds.of(row).terms,
        rounds_before=job.rounds_before,
        run_began_at=job.run_began_at,
        starts_from=row.started_from,
        provided=job.provided,
        frozen_stays=row.kind == "initialize",
        **asdict(KINDS[row.kind].request(spec)),
        checkpoint=checkpoint,
        rival=rival,
        rival_local=rival_local,
        handover=Handover(**assignment.handover) if assignment.handover else None,
    )
    return described.model_copy(update=row.upstream) if row.upstream else described
