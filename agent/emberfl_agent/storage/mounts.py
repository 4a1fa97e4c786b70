"""The file systems that a folder lies on."""

import os
import re
from collections.abc import Iterable
from functools import cache
from pathlib import Path

import psutil

# Older Raspberry Pi OS mounts its tmpfs for the overlay in the initramfs, where it stays unlisted.
HIDDEN_UPPER = Path("/upper/data")


@cache
def is_in_memory(folder: Path) -> bool:
    """Whether a power cut erases it."""
    # Of two file systems mounted in one place, the later one counts.
    mounts = {Path(mount.mountpoint): mount for mount in psutil.disk_partitions(all=True)}
    folder = folder.resolve()
    while place := next((path for path in (folder, *folder.parents) if path in mounts), None):
        mount = mounts.pop(place)
        upper = re.search(r"(?:^|,)upperdir=([^,]+)", mount.opts)
        if upper is None:
            return mount.fstype in ("tmpfs", "ramfs") or mount.device.startswith("/dev/zram")
        folder = Path(upper[1])  # An overlay writes there.
    return folder == HIDDEN_UPPER


def is_lasting(folder: Path) -> bool:
    """Whether files can be written there, and outlast a power cut. It need not exist yet."""
    nearest = next(path for path in (folder, *folder.parents) if os.access(path, os.F_OK))
    return os.access(nearest, os.W_OK) and not is_in_memory(folder)


def mount_points(folder: Path) -> list[str]:
    """Those above the folder, and those inside it."""
    return _around(folder, (mount.mountpoint for mount in psutil.disk_partitions(all=True)))


def unmounted(folder: Path, earlier: Iterable[str]) -> list[str]:
    """Those of the `earlier` mount points that would still hold the folder, and are bare."""
    return _around(folder, set(earlier) - set(mount_points(folder)))


def _around(folder: Path, mounts: Iterable[str]) -> list[str]:
    folder, places = folder.resolve(), set(map(Path, mounts))
    return sorted(str(p) for p in places if folder.is_relative_to(p) or p.is_relative_to(folder))
