"""The two things that happen with no request: the deadline sweep, and chores."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timezone

from apscheduler.schedulers.background import BackgroundScheduler

from emberfl_aggregator.service import closing, collection, round_driver
from emberfl_aggregator.service.context import Aggregator

log = logging.getLogger(__name__)

SWEEP_SECONDS = 0.5
CHORE_RETRY_SECONDS = 3.0


def sweep(aggregator: Aggregator, *, forgive: bool = False) -> None:
    with aggregator.change() as change:
        round_driver.sweep(change, forgive=forgive)


def do_chores(aggregator: Aggregator) -> None:
    try:
        closing.close_ready_rounds(aggregator)
    finally:
        collection.collect(aggregator)  # Most needed when closing failed on a full disk.


@contextmanager
def running(aggregator: Aggregator) -> Iterator[None]:
    sweep(aggregator, forgive=True)
    # Deadlines are rows, so the scheduler holds no state and a late sweep is still a good one.
    scheduler = BackgroundScheduler(timezone=timezone.utc)
    job = scheduler.add_job(
        sweep, "interval", [aggregator], seconds=SWEEP_SECONDS, misfire_grace_time=None
    )
    stopping = threading.Event()

    def chore_loop() -> None:
        while not stopping.is_set():
            aggregator.chores_due.clear()
            try:
                do_chores(aggregator)
            except Exception:
                log.exception("chores failed, and will be tried again")
            # The scheduler goes by the wall clock, and would sleep through a step backwards.
            if (
                scheduler.get_job(job.id).next_run_time.timestamp()
                > aggregator.clock() + 2 * SWEEP_SECONDS
            ):
                job.reschedule("interval", seconds=SWEEP_SECONDS)
            aggregator.chores_due.wait(CHORE_RETRY_SECONDS)

    chores = threading.Thread(target=chore_loop, name="chores")
    scheduler.start()
    chores.start()
    try:
        yield
    finally:
        stopping.set()
        aggregator.chores_due.set()
        chores.join()
        scheduler.shutdown()
