"""One round as a state machine: `advance(round, event, now)` gives a new round and effects.

Each device asked holds a place. A round closes once it has its quorum and either nobody is still
working or the deadline has passed. Short of its quorum it never closes: it goes into overtime,
keeps what it has, lets others stand in for silent devices, and restarts its clock when someone
turns up, since a solar fleet goes dark together every night.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

PlaceState = Literal["working", "silent", "delivered", "failed"]
UNDECIDED: tuple[PlaceState, ...] = ("working", "silent")
# A device asked later than this share of the deadline would mostly spend its battery for nothing.
RECRUITING_SHARE = 0.5


@dataclass(frozen=True)
class Rules:
    cohort: int
    quorum: int
    deadline: float


@dataclass(frozen=True)
class Round:
    rules: Rules
    deadline_at: float
    places: Mapping[str, PlaceState] = field(default_factory=dict)
    overtime: bool = False
    closed: bool = False

    def devices(self, *states: PlaceState) -> list[str]:
        return sorted(device for device, state in self.places.items() if state in states)


@dataclass(frozen=True)
class Tick:
    silent: Collection[str] = ()  # devices that have missed their heartbeats


@dataclass(frozen=True)
class Recruited:
    devices: Collection[str]


@dataclass(frozen=True)
class Returned:
    """A device is back after a restart or a silence."""

    device: str


@dataclass(frozen=True)
class Delivered:
    device: str


@dataclass(frozen=True)
class Failed:
    device: str


@dataclass(frozen=True)
class Outage:
    """Time that is not charged to devices: the aggregator was down, or the job paused."""

    seconds: float


@dataclass(frozen=True)
class Recruit:
    count: int
    exclude: frozenset[str]


@dataclass(frozen=True)
class Close:
    delivered: list[str]
    missed: list[str]
    reason: str


Event = Tick | Recruited | Returned | Delivered | Failed | Outage
Effect = Recruit | Close


def open_round(rules: Rules, now: float) -> Round:
    return Round(rules, deadline_at=now + rules.deadline)


def advance(round_: Round, event: Event, now: float) -> tuple[Round, list[Effect]]:
    if round_.closed:
        return round_, []
    round_ = apply(round_, event, now)
    rules, tally = round_.rules, Counter(round_.places.values())
    overdue = now >= round_.deadline_at
    all_answered = bool(round_.places) and not tally["working"] + tally["silent"]
    if tally["delivered"] >= rules.quorum and (overdue or all_answered):
        when = "every device answered" if all_answered else "the deadline passed"
        reason = f"{when}; {tally['delivered']} of {len(round_.places)} delivered"
        close = Close(round_.devices("delivered"), round_.devices(*UNDECIDED), reason)
        return replace(round_, closed=True), [close]
    if overdue and not round_.overtime:
        round_ = replace(round_, overtime=True)
    # Recruiting again straight after recruiting would find nobody new.
    return round_, [] if isinstance(event, Recruited) else _recruit(round_, tally, now)


def describe(round_: Round) -> str:
    """What an open round is waiting for."""
    delivered, rules = len(round_.devices("delivered")), round_.rules
    working, silent = round_.devices("working"), round_.devices("silent")
    awaited = []
    if working:
        awaited.append(f"{_listed(working)} to finish")
    if silent:
        awaited.append(f"{_listed(silent)} to come back")
    if (missing := max(rules.quorum, 1) - delivered - len(working) - len(silent)) > 0:
        awaited.append(f"{missing} more device{'s' * (missing > 1)} to be available")
    late = "past the deadline with " if round_.overtime and delivered < rules.quorum else ""
    return (
        f"{late}{delivered} of {rules.cohort} in, quorum {rules.quorum}; "
        f"waiting for {' and '.join(awaited) or 'the round to close'}"
    )


def apply(round_: Round, event: Event, now: float) -> Round:
    """Record an event without acting on it."""
    match event:
        case Tick(silent):
            return _move(round_, silent, ("working",), "silent")
        case Recruited(devices) if devices:
            return _move(_restart_clock(round_, now), devices, (None, "failed"), "working")
        case Returned(device) if round_.places.get(device) in UNDECIDED:
            return _move(_restart_clock(round_, now), [device], UNDECIDED, "working")
        case Delivered(device):
            return _move(round_, [device], UNDECIDED, "delivered")
        case Failed(device):
            return _move(round_, [device], UNDECIDED, "failed")
        case Outage(seconds):
            return replace(round_, deadline_at=round_.deadline_at + seconds)
    return round_


def _move(
    round_: Round, devices: Iterable[str], origins: tuple[PlaceState | None, ...], to: PlaceState
) -> Round:
    moved = {device: to for device in devices if round_.places.get(device) in origins}
    return replace(round_, places={**round_.places, **moved}) if moved else round_


def _restart_clock(round_: Round, now: float) -> Round:
    if now < round_.deadline_at or len(round_.devices("delivered")) >= round_.rules.quorum:
        return round_
    return replace(round_, deadline_at=now + round_.rules.deadline, overtime=True)


def _recruit(round_: Round, tally: Counter[PlaceState], now: float) -> list[Effect]:
    rules = round_.rules
    seated = tally["delivered"] + tally["working"] + (0 if round_.overtime else tally["silent"])
    short = seated < max(rules.quorum, 1)
    early = round_.deadline_at - now >= rules.deadline * (1 - RECRUITING_SHARE)
    if seated >= rules.cohort or not (short or early):
        return []
    # A device that failed gets another attempt only if the round cannot close without one.
    exclude = round_.devices("delivered", *UNDECIDED) if short else round_.places
    return [Recruit(rules.cohort - seated, frozenset(exclude))]


def _listed(devices: list[str], most: int = 5) -> str:
    more = f" and {len(devices) - most} others" if len(devices) > most else ""
    return ", ".join(devices[:most]) + more
