"""The two things that happen with no request: the deadline sweep, and chores."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from datetime import timezone

from apscheduler.schedulers.background import BackgroundScheduler
from sqlalchemy.exc import DBAPIError

from emberfl_aggregator.service.context import Aggregator
from emberfl_aggregator.service.jobs import findings
from emberfl_aggregator.service.models import promotions
from emberfl_aggregator.service.rounds import aggregation, mixing, next_runs, round_driver
from emberfl_aggregator.service.transfers import bases
from emberfl_aggregator.service.upkeep import garbage_collection

log = logging.getLogger(__name__)

SWEEP_SECONDS = 0.5
CHORE_RETRY_SECONDS = 1.0
COLLECTION_SECONDS = 60.0  # with no cause to collect; a bucket charges for each listing
COLLECTION_GAP = 2.0  # from a cause to the collection, which would hold up the next round's start
COMPLAINT_SECONDS = 30.0


def sweep(aggregator: Aggregator, *, forgive: bool = False) -> None:
    forgive = forgive or aggregator.outage.turns_devices_away
    with aggregator.transaction() as tx:
        round_driver.sweep(tx, forgive=forgive)
        if forgive:
            mixing.forgive_outage(tx)
        next_runs.begin_due(tx)
        findings.end_unanswered(tx)
        if aggregator.database.is_shared and aggregator.averaging:
            aggregation.keep_claims(tx)


def do_chores(aggregator: Aggregator, *, collect: bool = True, pack_ahead: bool = False) -> None:
    try:
        with aggregator.models.packing_ahead() if pack_ahead else nullcontext():
            aggregation.close_ready_rounds(aggregator)
        bases.ask_senders(aggregator)
    finally:
        if collect:
            # Most needed when closing failed on a full disk.
            garbage_collection.collect(aggregator)
            promotions.offer_whole_files(aggregator)


class _BackgroundWork:
    def __init__(self, aggregator: Aggregator) -> None:
        self._aggregator = aggregator
        self._stopping = threading.Event()
        self._complained_at = -COMPLAINT_SECONDS
        # Deadlines are rows, so the scheduler holds no state and a late sweep is still a good one.
        self._scheduler = BackgroundScheduler(timezone=timezone.utc)
        self._sweeps = self._scheduler.add_job(
            self._sweep, "interval", seconds=SWEEP_SECONDS, misfire_grace_time=None
        )
        self._chores = threading.Thread(target=self._chore_loop, name="chores")

    def start(self) -> None:
        self._scheduler.start()
        self._chores.start()

    def stop(self) -> None:
        self._stopping.set()
        self._aggregator.chores_due.set()
        self._chores.join()
        self._scheduler.shutdown()

    def _sweep(self) -> None:
        with self._surviving():
            sweep(self._aggregator)

    def _chore_loop(self) -> None:
        due, collect_by = self._aggregator.chores_due, 0.0
        while not self._stopping.is_set():
            if due.is_set():
                collect_by = min(collect_by, time.monotonic() + COLLECTION_GAP)
            due.clear()
            with self._surviving():
                collect = time.monotonic() >= collect_by
                do_chores(self._aggregator, collect=collect, pack_ahead=True)
                collect_by = time.monotonic() + COLLECTION_SECONDS if collect else collect_by
            # The scheduler goes by the wall clock, and would sleep through a step backwards.
            next_sweep = self._scheduler.get_job(self._sweeps.id).next_run_time.timestamp()
            if next_sweep > time.time() + 2 * SWEEP_SECONDS:
                self._sweeps.reschedule("interval", seconds=SWEEP_SECONDS)
            due.wait(CHORE_RETRY_SECONDS)

    @contextmanager
    def _surviving(self) -> Iterator[None]:
        try:
            yield
        except (DBAPIError, OSError) as error:
            if time.monotonic() - self._complained_at > COMPLAINT_SECONDS:
                self._complained_at = time.monotonic()
                log.error(
                    "a store failed, and will be tried again: %s", getattr(error, "orig", error)
                )
        except Exception:
            log.exception("background work failed, and will be tried again")


@contextmanager
def running(aggregator: Aggregator) -> Iterator[None]:
    # Other replicas may have been watching all along.
    sweep(aggregator, forgive=not aggregator.database.is_shared)
    work = _BackgroundWork(aggregator)
    with aggregator.database.listening(aggregator.wakeups.wake):
        work.start()
        try:
            yield
        finally:
            work.stop()
