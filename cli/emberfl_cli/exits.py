"""The command's exit codes. docs/cli.md lists them."""

from enum import IntEnum


class Exit(IntEnum):
    FAILED = 1
    USAGE = 2  # click's own
    UNFINISHED = 3
    NOT_ALLOWED = 4
    NOT_FOUND = 5
    UNREACHABLE = 6
    INTERRUPTED = 130
