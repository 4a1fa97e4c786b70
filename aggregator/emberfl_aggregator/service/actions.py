"""An operator's action is done once, and only to the state that the operator saw.

That state is named by a revision: the id of the latest event at the time. Writes take turns, so
whatever has happened since has a higher id.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from sqlalchemy import ColumnElement
from sqlmodel import Session, col, or_, select

from emberfl_aggregator.service import events
from emberfl_aggregator.service.context import Aggregator, Transaction
from emberfl_aggregator.service.refusals import StaleError, UnchangedError
from emberfl_aggregator.store.tables import EventRow

TOLD_NEWS = 3
_KIND, _BY_OPERATOR = col(EventRow.kind), col(EventRow.actor).is_not(None)
_ARGUMENTS = col(EventRow.arguments)


@dataclass(frozen=True)
class Actor:
    name: str  # of the token
    seen: int | None = None  # Without a revision, the action is for whatever state there is.


@dataclass(frozen=True)
class Subject:
    """What an action is done to. `news` picks the events that it must not have missed."""

    news: ColumnElement[bool]
    job: str | None = None
    number: int | None = None
    device: str | None = None


def on_job(name: str, number: int | None = None, *, minds_rounds: bool = False) -> Subject:
    """Rounds close all the time, which matters only to an action that depends on the latest."""
    news = _BY_OPERATOR | (_KIND == "round_closed") if minds_rounds else _BY_OPERATOR
    return Subject((col(EventRow.job) == name) & news, job=name, number=number)


def on_device(name: str) -> Subject:
    """Another device may have taken its name, or a job may have quarantined it."""
    news = _BY_OPERATOR | _KIND.in_(("joined", "quarantined"))
    return Subject((col(EventRow.device) == name) & news, device=name)


def on_labels(name: str, keys: Iterable[str]) -> Subject:
    """A change to some labels undoes nothing but a change that mentions one of their keys."""
    mentions = (_ARGUMENTS.contains(key, autoescape=True) for key in keys)
    news = or_(_KIND == "joined", *((_KIND == "device_labelled") & each for each in mentions))
    return Subject((col(EventRow.device) == name) & news, device=name)


def on_model(name: str) -> Subject:
    """The arguments of whatever changes a named model begin with its name."""
    changes = _KIND.in_(("model_promoted", "model_rolled_back", "model_withdrawn"))
    return Subject(changes & _ARGUMENTS.startswith(f"{name} ", autoescape=True))


def on_token(name: str) -> Subject:
    return Subject(_KIND.in_(("token_created", "token_revoked")) & (name == _ARGUMENTS))


def on_tokens_of(actor: Actor) -> Subject:
    return Subject((_KIND == "token_created") & (col(EventRow.actor) == actor.name))


@contextmanager
def act(
    aggregator: Aggregator,
    actor: Actor,
    subject: Subject,
    kind: str,
    story: str,
    arguments: object = "",
) -> Iterator[Transaction]:
    """A transaction that the audit trail records."""
    with aggregator.transaction() as tx:
        check(tx.session, actor, subject, kind, arguments)
        job, number, device = subject.job, subject.number, subject.device
        tx.tell(
            kind,
            story,
            actor=actor.name,
            job=job,
            number=number,
            device=device,
            arguments=str(arguments),
        )
        yield tx


def check(session: Session, actor: Actor, subject: Subject, kind: str, arguments: object) -> None:
    """Refuses a repeat, or an action that has missed news. `arguments` of None match any."""
    if actor.seen is None:
        return
    if not 0 <= events.latest_in(session) - actor.seen <= events.KEPT_EVENTS:
        raise StaleError(f"the revision {actor.seen} is unknown or too old; look again")
    since = select(EventRow).where(col(EventRow.id) > actor.seen, subject.news)
    if not (news := list(session.exec(since.order_by(col(EventRow.id))))):
        return
    first, *later = news
    is_like = first.kind == kind and (arguments is None or first.arguments == str(arguments))
    if first.actor != actor.name or not is_like:
        raise StaleError(f"nothing was done, because since you looked, {_told(news)}")
    repeat = f"that was done already ({first.message}), and not again now"
    # A later action may have undone it, so that must not pass for a success.
    if actions := [event for event in later if event.actor]:
        raise StaleError(f"{repeat}; since then, {_told(actions)}")
    raise UnchangedError(repeat)


def _told(news: list[EventRow]) -> str:
    told = [event.message + (f" (by {event.actor})" if event.actor else "") for event in news]
    rest = [f"and {len(told) - TOLD_NEWS} more"] if len(told) > TOLD_NEWS else []
    return "; ".join(told[:TOLD_NEWS] + rest)
