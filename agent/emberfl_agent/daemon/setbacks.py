"""What to do when training fails."""

import errno

from emberfl_shared.protocol import ErrorKind

# These may pass by themselves. Any other error would only happen again.
PASSING: tuple[ErrorKind, ...] = (
    "crashed",
    "disk_full",
    "out_of_memory",
    "spool_unusable",
    "task_error",
    "transfer_refused",
)
DEATHS: tuple[ErrorKind, ...] = ("crashed", "illegal_instruction", "out_of_memory")
TRIES = 3


def kind_of_spool_error(error: OSError) -> ErrorKind:
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return "disk_full"
    return "damaged_spool" if error.errno in (errno.ENOENT, None) else "spool_unusable"


def seconds_until_retry(error: ErrorKind, failures_without_progress: int) -> float | None:
    """None means to give the attempt up, so that the aggregator can ask another device."""
    if error == "damaged_spool":
        # Each try may find one more bad file, and fetching it again is the whole cure.
        return 0.0 if failures_without_progress <= 2 * TRIES else None
    if error not in PASSING or failures_without_progress >= TRIES:
        return None
    return 0.5 * 4.0 ** (failures_without_progress - 1)
