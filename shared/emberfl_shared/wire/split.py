"""Split training: a device hands its frozen front's outputs, and each assignment, to a helper."""

from typing import Annotated, Literal

from pydantic import Field

from emberfl_shared.fields import Count, Meanings, Message, Name, Open, Sha256
from emberfl_shared.wire.masking import PublicKey

MOST_HELPED, MOST_PARCELS = 100, 500

Unsplit = Literal["local_tensors", "no_front", "old_aggregator", "private", "too_large"]
UNSPLIT_MEANINGS: Meanings[Unsplit] = Meanings(
    local_tensors="the task has local tensors, which stay on the device",
    no_front="the task has no frozen front whose outputs are fixed",
    old_aggregator="the aggregator is too old for split training",
    private="secure aggregation and epsilon do not cover what a helper is sent",
    too_large="its front's outputs are more than a helper takes",
)


class SplitRoles(Message):
    """What a device's owner has agreed to. Only a device that has a role sends it."""

    helper: Name | None = None
    helps: Annotated[list[Name], Field(max_length=MOST_HELPED)] = Field(default_factory=list)
    unsplit: Open[Unsplit] | None = None  # why it last trained without its helper


class Handover(Message):
    """A device's signed word that its helper may do one assignment on these parcels."""

    device: Name
    helper_key: PublicKey
    # The hashes of sealed files of outputs. The last is the index of the samples in the others.
    parcels: Annotated[list[Sha256], Field(min_length=1, max_length=MOST_PARCELS + 1)]
    min_samples: Annotated[Count, Field(ge=1)]
    signature: Annotated[str, Field(pattern=r"^[0-9a-f]{128}$")]
    wanted: Sha256 | None = None  # The helper has given the assignment back for lack of this one.
