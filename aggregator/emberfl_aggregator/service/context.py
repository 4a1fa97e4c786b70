"""What every service function works with."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from sqlmodel import Session

from emberfl_aggregator.decisions.schedule import HEARTBEAT_SECONDS, MISSED_HEARTBEATS
from emberfl_aggregator.service.wakeups import Wakeups
from emberfl_aggregator.store.blobs import BlobStore
from emberfl_aggregator.store.database import Database
from emberfl_aggregator.store.models import ModelStore
from emberfl_shared.durable import make_folder
from emberfl_shared.trust import Trust


@dataclass(frozen=True)
class Pace:
    heartbeat: float = HEARTBEAT_SECONDS  # between a working device's check-ins

    @property
    def idle(self) -> float:
        """By default just under the 60 s at which proxies often give up on a reply."""
        return 5.5 * self.heartbeat

    def silence_allowed(self, *, working: bool) -> float:
        return self.heartbeat * MISSED_HEARTBEATS + (0 if working else self.idle)


@dataclass
class Change:
    """One write transaction, and who is to hear of it once it is durable."""

    session: Session
    now: float
    pace: Pace
    wake: set[str] = field(default_factory=set)
    chores: bool = False  # a round is ready to be averaged, or blobs to be collected


class Aggregator:
    def __init__(
        self,
        state: Path,
        addresses: list[str],
        trust: Trust,
        pace: Pace,
        clock: Callable[[], float] = time.time,
    ) -> None:
        make_folder(state)
        self.addresses = addresses
        self.trust = trust
        self.pace = pace
        self.clock = clock
        self.database = Database(state / "emberfl.db")
        self.blobs = BlobStore(state / "blobs")
        self.models = ModelStore(self.blobs)
        self.wakeups = Wakeups()
        self.chores_due = threading.Event()
        self.decoding = threading.Semaphore(2)  # Bounds memory when many updates land at once.

    @contextmanager
    def change(self) -> Iterator[Change]:
        with self.database.write() as session:
            change = Change(session, self.clock(), self.pace)
            yield change
        self.wakeups.wake(change.wake)
        if change.chores:
            self.chores_due.set()
