"""Fits this process to serving thousands of devices."""

import ctypes
import platform
import resource
from contextlib import suppress

_M_ARENA_MAX = -8


def allow_many_connections() -> None:
    """Each device holds one open, and the usual soft limit is 1,024."""
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with suppress(ValueError):  # macOS has no hard limit, and refuses that as a soft one.
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def share_one_heap() -> None:
    """glibc gives each thread a heap of its own, and each would keep a freed model's worth."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)
