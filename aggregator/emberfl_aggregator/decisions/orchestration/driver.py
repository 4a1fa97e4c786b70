"""Opens rounds, feeds events to their state machine, and carries out its effects."""

from dataclasses import replace

from emberfl_aggregator.decisions import masking, program, rounds, schedule, waiting
from emberfl_aggregator.decisions.kinds import KINDS
from emberfl_aggregator.decisions.kinds.base import FleetFacts, Kind
from emberfl_aggregator.decisions.orchestration import late_work, liveness, recruiting
from emberfl_aggregator.decisions.orchestration.records import A, AssignmentState, Job
from emberfl_aggregator.decisions.orchestration.transitions import miss, move_assignment, move_round


def open_round(job: Job[A], number: int) -> None:
    """Or finish the job, if its program has no such round."""
    spec = job.spec
    kind = program.kind_of_round(spec, number)
    if program.has_finished_training(spec, number):
        late_work.call_off(job, number, "the job had no round left for it")
    if kind is None:
        job.finish()
        return
    size, work_seconds = job.fleet.size(kind), job.fleet.work_seconds()
    typical_work = schedule.typical(work_seconds)
    late = late_work.expected(job, number, schedule.deadline_for(spec, typical_work))
    facts = FleetFacts(size, typical_work, late, schedule.is_uneven(work_seconds))
    rules = _rules(job, kind, facts)
    due_from = waiting.due_from(spec, number, size, rules.cohort)
    job.add_round(number, kind, rounds.open_round(rules, job.now), typical_work, due_from)
    drive(job, rounds.Tick())
    if kind.trains:
        recruiting.ask_quarantined(job, size)


def drive(job: Job[A], event: rounds.Event) -> None:
    """While a job is paused its clock stands still, and it neither recruits nor closes."""
    record = job.round
    if record.state != "open":
        return
    if job.paused_at is not None:
        job.save(rounds.apply(job.load(), event, job.paused_at))
        return
    state, effects = _advance(job, job.load(), event)
    record.wanting = False
    while effects:
        match effects.pop(0):
            case rounds.Dismiss(devices, reason):
                for assignment in job.unfinished():
                    if assignment.device in devices and liveness.has_place(record, assignment):
                        miss(job, assignment, reason)
                        job.replaced(assignment, reason)
            case rounds.Recruit() as need:
                state, effects = _recruit(job, state, need)
            case rounds.Close(reason=reason):
                move_round(record, "averaging")
                record.reason = reason
                late_work.review(job)
    job.save(state)


def report(job: Job[A], assignment: A, state: AssignmentState) -> None:
    """News of one assignment, which may have outlived its round."""
    if assignment.state not in rounds.UNDECIDED:
        return  # News of another has closed a round, and ended this one.
    record, device = job.round, assignment.device
    has_place = liveness.has_place(record, assignment)
    counts = state == "delivered" and not assignment.scores_only
    counted_in = record.number + (record.state != "open") if counts else None
    move_assignment(job, assignment, state, counted_in)
    event: rounds.Event = rounds.DeliveredLate(device) if counts else rounds.Tick()
    if has_place and state == "working":
        assignment.doubt, event = None, rounds.Returned(device)
    elif has_place and state == "silent":
        event = rounds.Tick([device])
    elif has_place:
        event = rounds.Delivered(device) if counts else rounds.Failed(device)
    drive(job, event)


def withdraw(job: Job[A], assignment: A) -> None:
    """Take back an update that is not yet part of a model. Its round must decide again."""
    record, counted_in = job.round, assignment.counted_in
    move_assignment(job, assignment, "failed")
    if counted_in == record.number:
        move_round(record, "open")
        # A late update that came meanwhile was put down for the round after.
        for update in job.counted_from(record.number + 1):
            update.counted_in = record.number
        drive(job, rounds.Tick())


def close(job: Job[A]) -> None:
    """The latest round has its model."""
    move_round(job.round, "closed")


def drop(job: Job[A], why: str) -> None:
    """End the latest round with no new model, and all other work for its job."""
    move_round(job.round, "dropped")
    job.round.reason = why
    late_work.call_off(job, job.round.number, why)


def reopen(job: Job[A]) -> None:
    """A round that was dropped begins again, with a new attempt for each device."""
    record = job.round
    move_round(record, "open")
    record.deadline_at, record.overtime = job.now + record.deadline, False
    drive(job, rounds.Tick())


def refit_quorum(job: Job[A], *, may_rise: bool) -> None:
    """If the operator has lowered the quorum or shrunk the fleet, an open round need not wait."""
    record = job.round
    kind = KINDS[record.kind]
    fitting = _rules(job, kind, FleetFacts(job.fleet.size(kind))).quorum
    most = record.cohort if may_rise and record.state == "open" else record.quorum
    record.quorum = min(most, fitting)
    drive(job, rounds.Tick())


def due_waits(job: Job[A], state: rounds.Round) -> tuple[rounds.Wait, ...]:
    spec, record = job.spec, job.round
    if KINDS[record.kind].pins_code:  # Any other device will do as well.
        return ()
    waits = (waiting.for_work(spec, record.number, state, work) for work in job.due())
    return tuple(filter(None, waits))


def _rules(job: Job[A], kind: Kind, fleet: FleetFacts) -> rounds.Rules:
    rules = kind.rules(job.spec, fleet)
    return masking.with_least_count(job.spec, rules) if kind.is_masked(job.spec) else rules


def _advance(
    job: Job[A], before: rounds.Round, event: rounds.Event
) -> tuple[rounds.Round, list[rounds.Effect]]:
    """Work that is due only ever holds a round open, so it is read only when that matters."""
    state, effects = rounds.advance(before, event, job.now)
    if (state.closed or job.now >= before.deadline_at) and (due := due_waits(job, before)):
        return rounds.advance(replace(before, due=due), event, job.now)
    return state, effects


def _recruit(
    job: Job[A], state: rounds.Round, need: rounds.Recruit
) -> tuple[rounds.Round, list[rounds.Effect]]:
    reasons, awaited = recruiting.choose(job, state, need)
    job.round.wanting = len(reasons) < need.count
    if not reasons and awaited == state.awaited:
        return state, []
    state = rounds.apply(state, rounds.Recruited(reasons, awaited), job.now)
    job.round.deadline_at = state.deadline_at  # The new assignments' plans go by it.
    job.assign(reasons)
    return _advance(job, replace(state, due=()), rounds.Recruited((), awaited))
