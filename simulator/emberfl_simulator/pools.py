"""Where the work of a study is done."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator
from concurrent.futures import BrokenExecutor, Executor, ProcessPoolExecutor
from contextlib import contextmanager

import psutil

from emberfl_shared.errors import EmberError


def local_cores() -> int:
    process = psutil.Process()
    return len(process.cpu_affinity()) if psutil.LINUX else os.cpu_count() or 1


@contextmanager
def local_pool(workers: int) -> Iterator[Executor]:
    """Leaving it ends the workers at once, even in mid-task."""
    context = multiprocessing.get_context("spawn")  # torch's threads do not survive a fork.
    lifeline, held = context.Pipe(duplex=False)
    pool = ProcessPoolExecutor(workers, context, _follow, (lifeline,))
    try:
        yield pool
    except BrokenExecutor:
        raise EmberError(
            "a worker process died: its task crashed, or memory ran out (try fewer --workers)"
        ) from None
    finally:
        held.close()
        pool.shutdown(cancel_futures=True)


def _follow(lifeline: "multiprocessing.connection.Connection") -> None:
    """In a worker: leave Ctrl-C to the parent, and end when it lets go or dies."""

    def wait() -> None:
        lifeline.poll(None)
        os._exit(0)

    os.dup2(2, 1)  # What a task prints must not end up among the results.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=wait, daemon=True).start()
