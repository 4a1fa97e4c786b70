"""What every service function works with."""

import logging
import secrets
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import datetime, timezone

from sqlalchemy import event as hooks
from sqlalchemy.exc import OperationalError
from sqlmodel import Session

from emberfl_aggregator.decisions.schedule import HEARTBEAT_SECONDS, MISSED_HEARTBEATS
from emberfl_aggregator.service.outage import Outage
from emberfl_aggregator.service.wakeups import Wakeups
from emberfl_aggregator.store.models import ModelStore
from emberfl_aggregator.store.stores import Stores
from emberfl_aggregator.store.tables import EventRow
from emberfl_shared.system import logs
from emberfl_shared.wire.trust import Trust

log = logging.getLogger(__name__)

KEEP_HISTORY_SECONDS = 14 * 86_400.0  # for which a round keeps what each device did in it


def moment(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, timezone.utc)


@dataclass(frozen=True)
class Heartbeats:
    heartbeat: float = HEARTBEAT_SECONDS  # between a working device's check-ins

    @property
    def idle(self) -> float:
        """By default just under the 60 s at which proxies often give up on a reply."""
        return 5.5 * self.heartbeat

    def silence_allowed(self, *, working: bool) -> float:
        return self.heartbeat * MISSED_HEARTBEATS + (0 if working else self.idle)


@dataclass
class Transaction:
    """One write transaction, and who is to hear of it once it is durable."""

    session: Session
    now: float
    heartbeats: Heartbeats
    replica: str
    models: ModelStore | None = None  # Views read through one that has none.
    events: list[EventRow] = field(default_factory=list)
    wake: set[str] = field(default_factory=set)
    chores: bool = False  # a round is ready to be averaged, or blobs to be collected

    def tell(
        self,
        kind: str,
        message: str,
        *,
        actor: str | None = None,
        job: str | None = None,
        number: int | None = None,
        device: str | None = None,
        arguments: str | None = None,
    ) -> None:
        """Record an event for the operator. With an `actor` it is part of the audit trail."""
        event = EventRow(
            at=self.now,
            kind=kind,
            message=message,
            actor=actor,
            job=job,
            round=number,
            device=device,
            arguments=arguments,
        )
        self.events.append(event)


class Aggregator:
    def __init__(
        self,
        stores: Stores,
        addresses: list[str],
        trust: Trust,
        heartbeats: Heartbeats,
        clock: Callable[[], float] | None = None,
    ) -> None:
        self.state = stores.state
        self.addresses = addresses
        self.trust = trust
        self.heartbeats = heartbeats
        self.keep_history = KEEP_HISTORY_SECONDS
        self.database, self.blobs, self.uploads = stores.database, stores.blobs, stores.uploads
        self.clock = clock or self.database.clock
        self.replica = secrets.token_hex(4) if self.database.is_shared else "only"
        self.models = ModelStore(self.blobs)
        self.wakeups = Wakeups()
        self.outage = Outage(self.state, self.clock)
        self.stopping = self.averaging = False
        self.chores_due = threading.Event()
        self.decoding = threading.Semaphore(2)  # Bounds memory when many updates land at once.

    @contextmanager
    def transaction(self, *, urgent: bool = False) -> Iterator[Transaction]:
        with self._write(urgent=urgent) as session:
            tx = Transaction(session, self.clock(), self.heartbeats, self.replica, self.models)
            yield tx
            session.add_all(tx.events)
            self.database.announce(session, tx.wake)
        for event in tx.events:
            about = event.model_dump(include={"actor", "job", "round", "device"}, exclude_none=True)
            by = f" (by {event.actor})" if event.actor else ""
            log.info("%s%s", event.message, by, extra=logs.event(event.kind, **about))
        self.wakeups.wake(tx.wake)
        if tx.chores:
            self.chores_due.set()

    @contextmanager
    def _write(self, *, urgent: bool) -> Iterator[Session]:
        wrote = threading.Event()  # A transaction that changes nothing commits on a full disk too.
        try:
            with self.database.write(urgent=urgent) as session:
                if self.outage.turns_devices_away:
                    hooks.listen(session, "after_flush", lambda *_: wrote.set())
                yield session
        except OperationalError as error:
            self.outage.database_failed(error)
            raise
        if wrote.is_set():
            self.outage.database_wrote()
