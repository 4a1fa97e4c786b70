"""How a job with `epsilon` spreads its devices' budgets, and when it has used them up."""

from typing import NamedTuple

LASTING_FAILURES = 3  # in a row


class Remaining(NamedTuple):
    """A job's devices, by whether they can still train."""

    present: int
    absent: int  # for longer than a deadline, or with lasting failures
    spent: int

    def too_few_for(self, needed: int) -> bool:
        """An outage must not end a job, nor may a few lost devices hold it open for ever."""
        if not self.spent or self.present >= needed:
            return False
        return self.present + self.absent < needed or self.spent >= self.absent


def planned_turns(rounds: int, seats: int, fleet_size: int) -> int:
    """The rounds that each device trains in, if all take equal turns."""
    return min(rounds, -(-rounds * seats // max(fleet_size, 1)))
