"""Fits this process to serving thousands of devices."""

import asyncio
import ctypes
import gc
import platform
import resource
import sys
import time
from contextlib import suppress
from functools import lru_cache

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
TLS_BUFFER_BYTES = 256 << 10  # uvloop's, for each connection
REUSED_BLOCK_BYTES, SPARE_HEAP_BYTES = 2 << 20, 16 << 20
COLLECTING_SHARE, LEAST_COLLECTION_GAP = 0.002, 10.0  # of all time, and in seconds


def allow_many_connections() -> None:
    """Each device holds one open, and the usual soft limit is 1,024."""
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with suppress(ValueError):  # macOS has no hard limit, and refuses that as a soft one.
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


@lru_cache(maxsize=1)  # so that only a change does anything
def fit_the_heap(*, crowded: bool) -> None:
    """In a crowd each TLS buffer is mapped apart, so that its unused part costs nothing.

    That has every piece of a transfer faulted in anew, so with few connections memory is reused.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.malloc_trim(0)  # Or the next connections' buffers would keep what was freed.
        mallopt = libc.mallopt
        mallopt(_M_ARENA_MAX, 1)  # Each thread's own heap would keep a freed model's worth.
        mallopt(_M_MMAP_THRESHOLD, TLS_BUFFER_BYTES if crowded else REUSED_BLOCK_BYTES)
        mallopt(_M_TRIM_THRESHOLD, TLS_BUFFER_BYTES // 2 if crowded else SPARE_HEAP_BYTES)


def shorten_switch_interval() -> None:
    """The event loop gives up the interpreter at each TLS record, and would wait 5 ms for it."""
    sys.setswitchinterval(0.001)


async def collect_garbage_seldom() -> None:
    """A full collection walks every held check-in, and Python would make several a minute."""
    gc.freeze()  # Start-up objects live for ever.
    gc.set_threshold(*gc.get_threshold()[:2], 2**30)
    took = 0.0
    while True:
        await asyncio.sleep(max(took / COLLECTING_SHARE, LEAST_COLLECTION_GAP))
        began = time.thread_time()
        gc.collect()
        took = time.thread_time() - began
