"""Which rounds' work each of a job's models rests on, through any rollbacks."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple


class Jump(NamedTuple):
    """A round that did not go on from the one before."""

    number: int
    to: int  # the round whose model it took
    is_rollback: bool  # It added nothing to that model.


@dataclass(frozen=True)
class Lineage:
    """The training rounds that are in one model. It is false if there are none."""

    spans: tuple[range, ...]  # newest first, and none is empty

    def __contains__(self, number: int) -> bool:
        return any(number in span for span in self.spans)

    def __bool__(self) -> bool:
        return bool(self.spans)

    def latest_up_to(self, number: int) -> int:
        return next((min(span[-1], number) for span in self.spans if span[0] <= number), 0)


def jumps_behind(number: int, jumps: Iterable[Jump]) -> Iterator[Jump]:
    """Those on the way back from that round's model. No other bears on it."""
    for jump in sorted(jumps, reverse=True):
        if jump.number <= number:
            yield jump
            number = jump.to


def lineage_of(number: int, jumps: Iterable[Jump]) -> Lineage:
    spans = []
    for jump in jumps_behind(number, jumps):
        spans.append(range(jump.number + jump.is_rollback, number + 1))
        number = jump.to
    return Lineage(tuple(filter(None, [*spans, range(1, number + 1)])))
