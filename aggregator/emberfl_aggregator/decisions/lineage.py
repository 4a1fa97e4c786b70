"""Which round's work each of a job's models rests on, through any rollbacks."""

from collections.abc import Mapping
from typing import TypeVar

T = TypeVar("T")


def latest_in_each(
    last_round: int,
    counted: Mapping[int, T],
    rolled_back: Mapping[int, int],
    started_from: Mapping[int, int],
) -> list[T | None]:
    """By round, the latest of the `counted` that is in that round's model."""
    latest: list[T | None] = []
    for number in range(last_round + 1):
        if number in rolled_back:  # What it had counted before the rollback was dropped.
            latest.append(latest[rolled_back[number]])
        else:
            before = latest[started_from.get(number, -1)] if latest else None
            latest.append(counted.get(number, before))
    return latest
