"""A round under secure aggregation: its terms, its frozen set, and the key holders' answers.

The terms are fixed as the round opens, and the set as it closes. Whatever would change either of
them starts the round again, with new assignments and so with new masks.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace

from pydantic import Field

from emberfl_aggregator.decisions.rounds import Rules
from emberfl_shared.errors import EmberError
from emberfl_shared.fields import Message
from emberfl_shared.job_spec import JobSpec
from emberfl_shared.wire.masking import MAX_COHORT, Holder, Terms

MOST_SPOILED = 3  # sums of one round, before its job fails
ROOM_FOR_NEWCOMERS = 2


class SpoiledSumError(EmberError):
    """No update can be taken out of a masked sum, so all of them go."""


class Masking(Message):
    terms: Terms | None = None  # None until there is a key holder
    frozen_set: str | None = None  # its name
    answer_bytes: int = 0
    answers: dict[str, str] = Field(default_factory=dict)  # their hashes, by key holder
    spoiled: int = 0

    @property
    def unanswered(self) -> list[Holder]:
        holders = self.terms.holders if self.terms else []
        return [holder for holder in holders if holder.name not in self.answers]

    @property
    def awaited(self) -> list[str]:
        return [holder.name for holder in self.unanswered] if self.frozen_set else []

    def lost(self, present: Collection[Holder]) -> list[str]:
        """The key holders without which the round cannot close, and that will never answer."""
        return [holder.name for holder in self.unanswered if holder not in present]


def with_least_count(spec: JobSpec, rules: Rules) -> Rules:
    """A round with no quorum may still close with fewer, and their results then stay masked."""
    least = spec.least_updates
    quorum = rules.quorum and max(rules.quorum, least)
    return replace(rules, cohort=max(rules.cohort, least), quorum=quorum)


def room(spec: JobSpec, rules: Rules, fleet_size: int) -> int:
    """The most updates that a round's sum can take. Each doubling costs one bit of every value."""
    if spec.reproducible:
        return min(rules.cohort, MAX_COHORT)
    # A device may deliver beside its stand-in.
    most = min(2 * (rules.cohort + max(rules.spares, 0)), fleet_size + ROOM_FOR_NEWCOMERS)
    return min(max(most, rules.quorum, spec.least_updates), MAX_COHORT)


def waiting_for(holders: Sequence[str]) -> str:
    return f"waiting for the key holder{'s' * (len(holders) > 1)} {', '.join(holders)}"
