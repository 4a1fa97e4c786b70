"""What to do when training fails."""

import errno

from emberfl_shared.wire.troubles import ErrorKind

# A device with nothing to lose tries these a few times. Any other error it reports at once.
PASSING: tuple[ErrorKind, ...] = (
    "crashed",
    "disk_full",
    "hung",
    "out_of_memory",
    "spool_unusable",
    "task_error",
    "transfer_refused",
)
DEATHS: tuple[ErrorKind, ...] = ("crashed", "hung", "illegal_instruction", "out_of_memory")
# In the steps, these may follow from the checkpoint itself, and then only a new attempt gets on.
_MAY_BE_BUILT_IN: tuple[ErrorKind, ...] = ("crashed", "illegal_instruction", "task_error")
# No later try could deliver the steps that it has taken.
_FINAL: tuple[ErrorKind, ...] = (
    "budget_spent",
    "demands_epsilon",
    "demands_key_holders",
    "demands_least_count",
    "demands_masks",
    "diverged",
    "helper_key",
    "helper_signature",
    "helper_task",
    "life_budget_spent",
    "private_loss",
    "private_task",
    "reproducible_refused",
)
TRIES = 3
READ_TRIES = 7  # of a checkpoint that cannot be read; their pauses add up to a minute
MANY_TRIES = 66  # Their pauses add up to an hour.
LONGEST_PAUSE = 60.0


def kind_of_spool_error(error: OSError) -> ErrorKind:
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return "disk_full"
    return "damaged_spool" if error.errno in (errno.ENOENT, None) else "spool_unusable"


def needs_new_trainer(error: ErrorKind, failures: int, *, in_steps: bool) -> bool:
    """One that has not begun stays for a few minutes, to see whether a resume's trouble lasts."""
    return in_steps or error == "missing_package" or failures % 10 == 0


def seconds_until_retry(
    error: ErrorKind, failures: int, *, holds_progress: bool, failures_in_steps: int
) -> float | None:
    """None means to give the attempt up, which deletes its checkpoints here and on the aggregator.

    Both counts are of failures in a row with no new checkpoint between them.
    """
    if error == "damaged_spool" and failures <= 2 * TRIES:
        return 0.0  # Each try may find one more bad file, and fetching it again is the whole cure.
    if not holds_progress:
        hopeless = error not in PASSING or failures >= TRIES
    elif error == "damaged_spool":  # Only a failure makes the aggregator pack its models anew.
        hopeless = failures > MANY_TRIES
    else:
        recurring = error in _MAY_BE_BUILT_IN and failures_in_steps > MANY_TRIES
        hopeless = error in _FINAL or recurring
    return None if hopeless else min(0.5 * 2.0 ** min(failures - 1, 10), LONGEST_PAUSE)
