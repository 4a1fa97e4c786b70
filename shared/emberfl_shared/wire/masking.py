"""The messages of secure aggregation. docs/secure-aggregation.md describes the protocol."""

from collections.abc import Iterable
from typing import Annotated, Literal

from pydantic import Field, model_validator

from emberfl_shared.errors import EmberError
from emberfl_shared.fields import Count, Label, Meanings, Message, Name, Open, Sha256
from emberfl_shared.wire.evaluation import MAX_METRICS, Reason
from emberfl_shared.wire.layout import MAX_MODEL_BYTES, MAX_TENSORS

MAX_HOLDERS = 8
MAX_COHORT = 1 << 16
MAX_SECTIONS = 4096
MAX_MASKED_BYTES = 4 * MAX_MODEL_BYTES  # A value of one byte may travel as four.
MAX_WIDE_BYTES = 4 << 20  # in one section
PART_BYTES = 1_000_000  # of a key holder's answer; it fits through a proxy that allows 1 MB

PublicKey = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
Seal = Annotated[str, Field(pattern=r"^[0-9a-f]{160}$")]
Signature = Annotated[str, Field(pattern=r"^[0-9a-f]{128}$")]
Cohort = Annotated[int, Field(ge=1, le=MAX_COHORT)]
# The bits of each of a tensor's values, and what one unit of them is worth.
Scale = tuple[Literal[16, 32, 64], Annotated[float, Field(ge=1e-30, le=1e30)]]
SectionName = Annotated[str, Field(min_length=1, max_length=300)]


class Holder(Message):
    name: Name
    key: PublicKey


class Terms(Message):
    """The same for every device of a round. Each signs them, and the key holders enforce them."""

    holders: Annotated[list[Holder], Field(min_length=1, max_length=MAX_HOLDERS)]
    least: Cohort  # No sum of fewer devices is unmasked,
    most: Cohort  # and none of more, which could wrap around.
    # For the tensors that are sent, by sorted name. Empty in a round that trains nothing.
    grid: Annotated[list[Scale], Field(max_length=MAX_TENSORS)] = Field(default_factory=list)
    weighting: Literal["samples", "equal"] = "samples"

    @model_validator(mode="after")
    def _has_distinct_keys(self) -> "Terms":
        # One mask added twice would leave each value's lowest bit bare.
        if len({holder.key for holder in self.holders}) < len(self.holders):
            raise ValueError("two key holders have the same key")
        return self


class Section(Message):
    """A run of little-endian integers, which is summed with its equals alone."""

    name: SectionName
    width: Annotated[int, Field(ge=1)]  # of each, in bytes
    count: Annotated[int, Field(ge=1)]

    @property
    def size(self) -> int:
        return self.width * self.count

    @property
    def is_wide(self) -> bool:
        return self.width not in (2, 4, 8)

    @model_validator(mode="after")
    def _fits_in_memory(self) -> "Section":
        if self.is_wide and self.size > MAX_WIDE_BYTES:
            raise ValueError(f"wide integers take at most {MAX_WIDE_BYTES:,} bytes")
        return self


class Envelope(Message):
    """What a device says in the clear about its masked upload."""

    work: Sha256  # of all that it was asked to do, with the model and the terms
    sections: Annotated[list[Section], Field(min_length=1, max_length=MAX_SECTIONS)]
    seals: Annotated[list[Seal], Field(min_length=1, max_length=MAX_HOLDERS)]  # in the terms' order
    key: PublicKey  # the device's own
    signature: Signature
    # Scores that it could not measure, and why.
    withheld: Annotated[dict[Label, Open[Reason]], Field(max_length=2 * MAX_METRICS)] = Field(
        default_factory=dict
    )

    @property
    def upload_bytes(self) -> int:
        return sum(section.size for section in self.sections)

    @model_validator(mode="after")
    def _has_sound_sections(self) -> "Envelope":
        if len({section.name for section in self.sections}) < len(self.sections):
            raise ValueError("a section's name is repeated")
        if self.upload_bytes > MAX_MASKED_BYTES:
            raise ValueError(f"the sections take over {MAX_MASKED_BYTES:,} bytes")
        return self


class Member(Message):
    device: Name
    assignment: Name
    envelope: Envelope


class FrozenSet(Message):
    """The uploads whose masks a key holder is asked to sum."""

    job: Name
    round: int
    terms: Terms
    members: Annotated[list[Member], Field(max_length=MAX_COHORT)]
    parts_held: Count = 0  # of this holder's answer, so that it goes on after a cut


HolderRefusal = Literal[
    "bad_seal",
    "mixed_work",
    "not_admitted",
    "other_key",
    "repeated_device",
    "spent",
    "too_few",
    "too_many",
]
REFUSAL_MEANINGS: Meanings[HolderRefusal] = Meanings(
    bad_seal="a device's signature or sealed seed does not fit the round's terms",
    mixed_work="the devices were not all given the same model and settings",
    not_admitted=(
        "too few of the devices were admitted by the key holder's owner, who does that with "
        "`emberfl-agent keys admit`"
    ),
    other_key="the seeds were sealed to a key that it does not have",
    repeated_device="a device is in the set twice; each needs a home folder of its own",
    spent="it has already unmasked some of these uploads as part of another set",
    too_few="the set has fewer devices than the least count",
    too_many="the set has more devices than the grid has room for",
)


class RefusedSetError(EmberError):
    def __init__(self, refusal: HolderRefusal, at_fault: Iterable[Member] = ()) -> None:
        super().__init__(REFUSAL_MEANINGS[refusal])
        self.refusal, self.devices = refusal, sorted({member.device for member in at_fault})


class Answer(Message):
    """A key holder's last word on a set: the hash of all the parts that it sent, or a refusal."""

    sha256: Sha256 | None = None
    refusal: Open[HolderRefusal] | None = None
    devices: Annotated[list[Name], Field(max_length=MAX_COHORT)] = Field(default_factory=list)
