"""One round as a state machine: `advance(round, event, now)` gives a new round and effects.

Each device asked holds a place. A round closes once it has its quorum and either enough updates
are in, nobody is still working, or the deadline has passed. Late updates from earlier rounds count
like its own. A doubted device keeps its place but gives up its seat, so that another stands in.
A wait (see `waiting`) holds the round open for one device.

Short of its quorum a round never closes: it goes into overtime, keeps what it has, lets others
stand in for silent devices, and restarts its clock when someone turns up, since a solar fleet goes
dark together every night.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

PlaceState = Literal["working", "silent", "delivered", "failed"]
UNDECIDED: tuple[PlaceState, ...] = ("working", "silent")
# A device asked later than this share of the deadline would mostly spend its battery for nothing.
RECRUITING_SHARE = 0.5
# Stand-ins may fail in turn, but a round that nobody can finish must not drain the whole fleet.
MOST_PLACES_A_SEAT = 3


@dataclass(frozen=True)
class Rules:
    cohort: int  # the updates wanted
    quorum: int
    deadline: float
    spares: int = 0  # seats beyond the cohort; below zero if late work has taken some
    close_at: int | None = None  # updates that are enough, if fewer than the cohort
    second_call: bool = False  # FedFM: at the deadline, drop the missing and ask as many others


@dataclass(frozen=True)
class Wait:
    device: str
    because: Literal["working", "busy", "off"]  # Busy is at work on another job.
    until: float
    insists: bool = False  # It holds even a round that has enough updates.


@dataclass(frozen=True)
class Round:
    rules: Rules
    deadline_at: float
    places: Mapping[str, PlaceState] = field(default_factory=dict)
    doubted: frozenset[str] = frozenset()
    late: frozenset[str] = frozenset()  # devices whose work for an earlier round counts here
    due: tuple[Wait, ...] = ()  # for work under way; the caller keeps them up to date
    awaited: tuple[Wait, ...] = ()  # for devices that its free seats are kept for
    overtime: bool = False
    closed: bool = False

    def devices(self, *states: PlaceState) -> list[str]:
        return sorted(device for device, state in self.places.items() if state in states)

    def waits(self, now: float) -> list[Wait]:
        settled = self.late.union(self.devices("delivered", "failed")) if self.due else ()
        due = (wait for wait in self.due if wait.device not in settled)
        return [wait for wait in (*due, *self.awaited) if now < wait.until]

    @property
    def updates(self) -> int:
        return len(self.devices("delivered")) + len(self.late)


@dataclass(frozen=True)
class Tick:
    silent: Collection[str] = ()  # devices that have missed their heartbeats
    doubted: Collection[str] = ()  # devices that are unlikely to deliver in time


@dataclass(frozen=True)
class Recruited:
    devices: Collection[str]
    awaited: tuple[Wait, ...] = ()


@dataclass(frozen=True)
class Returned:
    """A device is back after a restart or a silence."""

    device: str


@dataclass(frozen=True)
class Delivered:
    device: str


@dataclass(frozen=True)
class DeliveredLate:
    """An update of an earlier round has come. Its device gets no second voice in this one."""

    device: str


@dataclass(frozen=True)
class Failed:
    device: str


@dataclass(frozen=True)
class Extended:
    seconds: float


@dataclass(frozen=True)
class Forced:
    """The round is to close with the updates that it has."""

    reason: str = "the operator closed it"


@dataclass(frozen=True)
class Recruit:
    count: int
    exclude: frozenset[str]


@dataclass(frozen=True)
class Dismiss:
    devices: list[str]
    reason: str


@dataclass(frozen=True)
class Close:
    delivered: list[str]
    missed: list[str]
    reason: str


Event = Tick | Recruited | Returned | Delivered | DeliveredLate | Failed | Extended | Forced
Effect = Recruit | Dismiss | Close


def open_round(rules: Rules, now: float) -> Round:
    return Round(rules, deadline_at=now + rules.deadline)


def advance(round_: Round, event: Event, now: float) -> tuple[Round, list[Effect]]:
    if round_.closed:
        return round_, []
    round_ = apply(round_, event, now)
    rules, tally = round_.rules, Counter(round_.places.values())
    updates, waits = tally["delivered"] + len(round_.late), round_.waits(now)
    overdue = now >= round_.deadline_at and not waits
    enough = updates >= (rules.close_at or rules.cohort) and not any(w.insists for w in waits)
    all_answered = bool(round_.places) and not (tally["working"] or tally["silent"] or waits)
    if isinstance(event, Forced):
        return _close(round_, event.reason)
    if overdue and rules.second_call and not (round_.overtime or enough or all_answered):
        return _second_call(round_, now)
    if updates >= rules.quorum and (enough or overdue or all_answered):
        when = "enough were in" if enough else "the deadline passed"
        absent = [] if enough else [wait.device for wait in round_.awaited]
        when += f" without {_listed(absent)}" * bool(absent)
        return _close(round_, "every device answered" if all_answered and not absent else when)
    if overdue and not round_.overtime:
        round_ = replace(round_, overtime=True)
    # Recruiting again straight after recruiting would find nobody new.
    if isinstance(event, Recruited):
        return round_, []
    effects = _recruit(round_, tally, now)
    return round_ if effects or not round_.awaited else replace(round_, awaited=()), effects


def describe(round_: Round, now: float) -> str:
    """What an open round is waiting for."""
    updates, rules = round_.updates, round_.rules
    names = {
        "working": set(round_.devices("working")),
        "off": set(round_.devices("silent")),
        "busy": set(),
    }
    for wait in round_.waits(now):
        if wait.device not in round_.places:
            names[wait.because].add(wait.device)
    what = {"working": "finish", "off": "come back", "busy": "finish other jobs' work"}
    awaited = [f"{_listed(sorted(names[key]))} to {what[key]}" for key in what if names[key]]
    if (missing := max(rules.quorum, 1) - updates - sum(map(len, names.values()))) > 0:
        awaited.append(f"{missing} more device{'s' * (missing > 1)} to be available")
    late = "past the deadline with " if round_.overtime and updates < rules.quorum else ""
    return (
        f"{late}{updates} of {rules.cohort} in, quorum {rules.quorum}; "
        f"waiting for {' and '.join(awaited) or 'the round to close'}"
    )


def apply(round_: Round, event: Event, now: float) -> Round:
    """Record an event without acting on it."""
    match event:
        case Tick(silent, doubted):
            if doubted:
                round_ = replace(round_, doubted=round_.doubted.union(doubted))
            return _move(round_, silent, ("working",), "silent")
        case Recruited(devices, awaited):
            round_ = replace(round_, awaited=awaited)
            if not devices:
                return round_
            return _move(_turn_up(round_, devices, now), devices, (None, "failed"), "working")
        case Returned(device) if round_.places.get(device) in UNDECIDED:
            return _move(_turn_up(round_, [device], now), [device], UNDECIDED, "working")
        case Delivered(device):
            return _move(round_, [device], UNDECIDED, "delivered")
        case DeliveredLate(device):
            return replace(round_, late=round_.late | {device})
        case Failed(device):
            return _move(round_, [device], UNDECIDED, "failed")
        case Extended(seconds):
            overtime = round_.overtime and round_.rules.second_call  # There is only one of those.
            later = max(round_.deadline_at, now) + seconds
            return replace(round_, deadline_at=later, overtime=overtime)
    return round_


def _move(
    round_: Round, devices: Iterable[str], origins: tuple[PlaceState | None, ...], to: PlaceState
) -> Round:
    moved = {device: to for device in devices if round_.places.get(device) in origins}
    return replace(round_, places={**round_.places, **moved}) if moved else round_


def _turn_up(round_: Round, devices: Collection[str], now: float) -> Round:
    if not round_.doubted.isdisjoint(devices):
        round_ = replace(round_, doubted=round_.doubted.difference(devices))
    if now < round_.deadline_at or round_.updates >= round_.rules.quorum:
        return round_
    return replace(round_, deadline_at=now + round_.rules.deadline, overtime=True)


def _close(round_: Round, when: str) -> tuple[Round, list[Effect]]:
    delivered = round_.devices("delivered")
    late = f", and {len(round_.late)} from earlier rounds" if round_.late else ""
    reason = f"{when}; {len(delivered)} of {len(round_.places)} delivered{late}"
    return replace(round_, closed=True), [Close(delivered, round_.devices(*UNDECIDED), reason)]


def _second_call(round_: Round, now: float) -> tuple[Round, list[Effect]]:
    missing = round_.devices(*UNDECIDED)
    round_ = _move(round_, missing, UNDECIDED, "failed")
    round_ = replace(round_, deadline_at=now + round_.rules.deadline, overtime=True)
    dismiss = Dismiss(missing, "missed the deadline, and was replaced")
    return round_, [dismiss, Recruit(len(missing), round_.late.union(round_.places))]


def _recruit(round_: Round, tally: Counter[PlaceState], now: float) -> list[Effect]:
    rules, places = round_.rules, round_.places
    seat_holders: tuple[PlaceState, ...] = ("working",) if round_.overtime else UNDECIDED
    present = tally["delivered"] + sum(tally[state] for state in seat_holders)
    unseated = sum(places.get(device) in seat_holders for device in round_.doubted)
    seats = max(rules.cohort + rules.spares, rules.quorum, 1)
    free = seats - present + unseated
    if present + len(round_.late) < max(rules.quorum, 1):
        # Only now does a device that failed get another attempt.
        return [Recruit(free, round_.late.union(round_.devices("delivered", *UNDECIDED)))]
    if not round_.awaited and round_.deadline_at - now < rules.deadline * (1 - RECRUITING_SHARE):
        free = free if unseated else 0
    free = min(free, MOST_PLACES_A_SEAT * seats - len(places))
    return [Recruit(free, round_.late.union(places))] if free > 0 else []


def _listed(devices: list[str], most: int = 5) -> str:
    more = f" and {len(devices) - most} others" if len(devices) > most else ""
    return ", ".join(devices[:most]) + more
