"""Devices say how they are, and learn what to do. Many are heard in one transaction."""

from collections.abc import Sequence
from dataclasses import dataclass

from sqlmodel import col, delete, select, update

from emberfl_aggregator.decisions import rounds
from emberfl_aggregator.service import queries
from emberfl_aggregator.service.access import credentials
from emberfl_aggregator.service.context import Aggregator, Transaction
from emberfl_aggregator.service.devices import capabilities, clones, code_offers, handovers, orders
from emberfl_aggregator.service.refusals import ConflictError
from emberfl_aggregator.service.rounds import (
    assignments,
    conditions,
    liveness,
    open_work,
    planning,
    round_driver,
    task_versions,
)
from emberfl_aggregator.store.tables import (
    AssignmentRow,
    DeviceRow,
    FleetRow,
    JobRow,
    OfferRow,
    ParticipantRow,
)
from emberfl_shared.errors import EmberError
from emberfl_shared.wire.protocol import CheckIn, Orders
from emberfl_shared.wire.troubles import ERROR_MEANINGS, PAUSE_MEANINGS


@dataclass(frozen=True)
class Call:
    device: str
    credential_sha256: str
    message: CheckIn


@dataclass(frozen=True)
class Answer:
    orders: Orders
    may_hold: bool  # The device knows all that they say, and is willing to wait for news.


def check_in(aggregator: Aggregator, calls: Sequence[Call]) -> list[Answer | EmberError]:
    with aggregator.transaction(urgent=True) as tx:
        devices = queries.devices_named(tx.session, [call.device for call in calls])
        in_hand = queries.open_assignments(tx.session, devices)
        _fetch_ahead(tx, [assignment for held in in_hand.values() for assignment in held])
        new_runs = [c.device for c in calls if devices[c.device].run != c.message.run]
        offers = queries.offers_of(tx.session, new_runs)
        believed, refusals, appeared, recoded = set(), {}, False, False
        for n, call in enumerate(calls):
            device = devices[call.device]
            if refusal := credentials.refusal_of(device, call.credential_sha256):
                refusals[n] = refusal
            elif (verdict := clones.judge(tx, device, call.message.run)) == "barred":
                refusals[n] = ConflictError(clones.REFUSAL)
            elif verdict == "admitted":
                believed.add(n)
                if device.run != call.message.run:
                    _offer(tx, offers, device.name, call.message.tasks)
                    conditions.forget_other_tasks(device, call.message.tasks)
                    code_offers.hear_restart(device, call.message.task_codes)
                handovers.hear(tx, device, call.message)
                recoded |= _hear_codes(tx, device, call.message)
                appeared |= _hear(tx, device, in_hand[device.name], call.message)
        heard = [(devices[calls[n].device], calls[n].message) for n in sorted(believed)]
        recoded |= capabilities.hear(tx, heard)
        _end_rests(tx, {calls[n].device for n in believed}.intersection(new_runs))
        if recoded:
            round_driver.refit_quorums(tx)
        if appeared:
            round_driver.sweep(tx, only_wanting=True)
        given = orders.make(aggregator, tx.session, devices)
        for call in (calls[n] for n in believed):
            if given[call.device].assignment and not call.message.pause:
                devices[call.device].expected_by = tx.now + tx.heartbeats.silence_allowed(
                    working=True
                )
    return [
        refusals.get(n)
        or Answer(given[call.device], n in believed and _knows(call.message, given[call.device]))
        for n, call in enumerate(calls)
    ]


def _fetch_ahead(tx: Transaction, in_hand: Sequence[AssignmentRow]) -> None:
    """Each later query would first write out the changes so far, a device at a time."""
    if in_hand:
        names, jobs = {a.device for a in in_hand}, {a.job for a in in_hand}
        theirs = (col(ParticipantRow.device).in_(names), col(ParticipantRow.job).in_(jobs))
        tx.session.exec(select(ParticipantRow).where(*theirs)).all()
        tx.session.get(FleetRow, FleetRow.ONLY)
    for assignment in in_hand:
        tx.session.get(JobRow, assignment.job)
        queries.round_of(tx.session, assignment)


def _hear_codes(tx: Transaction, device: DeviceRow, message: CheckIn) -> bool:
    if changed := task_versions.hear(device, message.task_codes):
        task_versions.learn_needs(tx, message.task_codes)
    return changed


def _knows(message: CheckIn, given: Orders) -> bool:
    in_hand = message.progress.assignment if message.progress else None
    return (
        message.wait_seconds > 0
        and not given.send_capabilities
        and not given.sets
        and not given.withdrawn
        and not given.spent_codes
        and message.trying == (given.code.id if given.code else None)
        and given.send_base == message.sending_base
        and in_hand == (given.assignment.id if given.assignment else None)
        and given.promotions == (message.shelf.awaited if message.shelf else [])
    )


def _hear(
    tx: Transaction, device: DeviceRow, in_hand: Sequence[AssignmentRow], message: CheckIn
) -> bool:
    """Whether it has just become available. For an idle device with no news, this is no query."""
    name, restarted = device.name, device.run != message.run
    resumed = device.pause is not None and message.pause is None
    appeared = restarted or resumed or device.expected_by < tx.now
    planning.record_telemetry(tx, device, message.telemetry, in_hand, restarted=restarted)
    if message.pause and message.pause != device.pause:
        tx.tell("paused", f"{name} paused: {PAUSE_MEANINGS[message.pause]}", device=name)
    device.run, device.last_seen, device.pause = message.run, tx.now, message.pause
    if message.shelf:
        device.shelf = message.shelf.model_dump(exclude={"awaited"})

    device.working_on = message.progress.assignment if message.progress else device.working_on
    device.expected_by = tx.now + tx.heartbeats.silence_allowed(working=False)
    for assignment in in_hand:
        if appeared:
            assignment.moved_at = tx.now
        if resumed:
            assignment.problem = None
        _hear_about(tx, assignment, device, message, restarted=restarted)
    open_work.share_progress(in_hand)
    return appeared


def set_offers(tx: Transaction, device: str, tasks: list[str]) -> None:
    tx.session.exec(delete(OfferRow).where(col(OfferRow.device) == device))
    tx.session.add_all(OfferRow(task=task, device=device) for task in set(tasks))


def _offer(tx: Transaction, known: dict[str, set[str]], device: str, tasks: list[str]) -> None:
    """A site that gets its power back restarts thousands of agents, with the tasks they had."""
    if known[device] != set(tasks):
        set_offers(tx, device, tasks)
        known[device] = set(tasks)


def _end_rests(tx: Transaction, restarted: set[str]) -> None:
    """Their owners may have mended what made them fail."""
    if restarted:
        theirs = col(ParticipantRow.device).in_(restarted)
        tx.session.exec(update(ParticipantRow).where(theirs).values(rests_until=0))


def _hear_about(
    tx: Transaction,
    assignment: AssignmentRow,
    device: DeviceRow,
    message: CheckIn,
    *,
    restarted: bool,
) -> None:
    if assignment.state not in rounds.UNDECIDED:
        return  # Hearing about another assignment has closed a round, and ended this one.
    if restarted:
        assignment.step = assignment.saved_step
    if message.progress and message.progress.assignment == assignment.id:
        planning.record_progress(tx, assignment, message.progress)
        if message.error:
            device.error = assignment.problem = ERROR_MEANINGS[message.error]
    if message.pause:
        # No fault: it keeps its place as one that is switched off does, and others may stand in.
        assignment.problem = f"paused: {PAUSE_MEANINGS[message.pause]}"
        if assignment.state == "working":
            assignments.mark(assignment, "silent", tx.now, assignment.step)
            round_driver.report(tx, assignment, "silent")
    elif assignment.state == "silent" and liveness.stuck(tx, assignment):
        assignment.problem = assignment.problem or "it checks in, but makes no progress"
    elif restarted or assignment.state == "silent":
        if not restarted:
            assignments.mark(assignment, "heard", tx.now, assignment.step)
        round_driver.report(tx, assignment, "working")
    planning.replan(tx, assignment, device)
