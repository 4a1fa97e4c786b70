"""Chooses devices for a round's free seats."""

import math
from collections.abc import Collection, Iterable, Mapping
from functools import partial
from itertools import islice

from emberfl_aggregator.decisions import candidates, program, rounds, selection, waiting
from emberfl_aggregator.decisions.kinds import KINDS
from emberfl_aggregator.decisions.orchestration.records import A, Job

Choice = tuple[dict[str, str], tuple[rounds.Wait, ...]]


def choose(job: Job[A], state: rounds.Round, need: rounds.Recruit) -> Choice:
    """Devices, each with the reason for asking it, and those that the other seats are kept for."""
    spec, record, fleet = job.spec, job.round, job.fleet
    kind = KINDS[record.kind]
    if (roster := fleet.roster()) is not None:
        # Whether a device is online or busy is a matter of timing, so it is not asked.
        pool = fleet.with_usual_code(roster) if kind.pins_code else roster
        cohort = set(selection.draw(pool, record.cohort, spec.seed, record.number)) - need.exclude
        return dict.fromkeys(sorted(fleet.assignable(cohort)), "drawn by the seed"), ()
    order = partial(selection.queue, spec, record.number, by_turns=kind.trains)
    if kind.pins_code:
        return _first_free(job, list(fleet.online(order, ())), need)
    busy = {
        name: waiting.for_busy(spec, record.number, state, name, free_by)
        for name, free_by in fleet.busy().items()
    }
    too_busy = [name for name, wait in busy.items() if wait.until <= job.now]
    online = fleet.online(order, need.exclude.union(too_busy) if too_busy else need.exclude)
    chosen = _select(job, online, busy, need.count)
    awaited = [busy[name] for name in chosen if name in busy]
    if seats := need.count - len(chosen):
        awaited += _absent(job, state, need.exclude, seats)
    return {name: why for name, why in chosen.items() if name not in busy}, tuple(awaited)


def ask_quarantined(job: Job[A], fleet_size: int) -> None:
    """At their usual turns they score the model, which also shows when their labels are mended."""
    record = job.round
    if due := job.fleet.quarantined(record.number - math.ceil(fleet_size / record.cohort)):
        names = sorted(set(due).difference(a.device for a in job.unfinished()))
        why = "quarantined, so it only scores the model"
        job.assign(dict.fromkeys(names, why), scores_only=True)


def _first_free(job: Job[A], online: list[str], need: rounds.Recruit) -> Choice:
    """Of the devices whose code the job should have."""
    usual, free_by = set(job.fleet.with_usual_code(online)) - need.exclude, job.fleet.busy()
    if free := [name for name in online if name in usual and name not in free_by]:
        return dict.fromkeys(free[: need.count], selection.AT_RANDOM), ()
    first = sorted(usual, key=lambda name: (free_by[name], name))[: need.count]
    return {}, tuple(rounds.Wait(name, "busy", free_by[name]) for name in first)


def _select(
    job: Job[A], online: Iterable[str], busy: Mapping[str, rounds.Wait], count: int
) -> dict[str, str]:
    record = job.round
    kind, spec = KINDS[record.kind], job.spec.with_deadline(record.deadline)
    if not kind.trains or spec.selection_rule == "random":
        return dict.fromkeys(islice(online, count), selection.AT_RANDOM)
    listed = list(islice(online, selection.shortlist_size(spec, count)))
    if len(listed) <= count:
        return dict.fromkeys(sorted(listed), selection.ALL_NEEDED)
    seconds_left = max(record.deadline_at - job.now, 0) or record.deadline
    shortlist = [
        candidates.candidate(spec, *device, record.number, seconds_left, busy=device.name in busy)
        for device in job.fleet.measured(listed)
    ]
    request = selection.Request(
        shortlist, count, record.number, spec.seed, record.cohort, job.fleet.size(kind)
    )
    return selection.choose(spec, request)


def _absent(
    job: Job[A], state: rounds.Round, exclude: Collection[str], seats: int
) -> list[rounds.Wait]:
    # Raising the deadline does not renew the wait for a device that has had one.
    record, deadline = job.round, job.shortest_deadline()
    away = job.fleet.absent(seats, exclude)
    for_all = program.waits_for_all(job.spec, record.number)
    waits = (waiting.for_absent(state, deadline, *seen, however_long=for_all) for seen in away)
    # A wait that runs out in this round stays, so that the round can name who did not come.
    return [wait for wait in waits if wait.until > record.opened_at]
