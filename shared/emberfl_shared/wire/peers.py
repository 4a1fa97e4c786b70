"""The messages between two aggregators that are peers. Each side sends the same kind."""

import hashlib
from typing import Annotated

from pydantic import Field

from emberfl_shared.fields import Count, Label, Message, Name, Sha256

PART_BYTES = 1_000_000  # A model travels in parts, which fit through a proxy that allows 1 MB.
MAX_JOBS = 1000
HOLD_SECONDS = 10.0  # at most, for a reply with no news in it

# Hashes of all that two jobs must share for their models to be mixed, by what it is called.
Terms = Annotated[dict[Label, Sha256], Field(max_length=20)]


class Offer(Message):
    terms: Terms = Field(default_factory=dict)  # empty until the job has a model
    alone: bool = False  # Its settings allow no peers.
    trains: bool = False  # so more is to come
    busy: bool = False  # Its devices are at work, or its round is closing.
    round: Count = 0  # within the job's present run
    samples: Count = 0
    # Of that round: the mean of its own devices, then the result of each pass so far.
    models: Annotated[list[Sha256], Field(max_length=20)] = Field(default_factory=list)


class Part(Message):
    """Of a model's safetensors file."""

    job: Name
    sha256: Sha256
    number: Count

    @property
    def path(self) -> str:
        return f"/device/peer/jobs/{self.job}/models/{self.sha256}/parts/{self.number}"


class News(Message):
    # By these two, a pair that names each other finds that its two links lead to one peer.
    pin: Sha256
    calls_with: Sha256 | None = None  # the hash of the sender's credential at the other side
    offers: Annotated[dict[Name, Offer], Field(max_length=MAX_JOBS)] = Field(default_factory=dict)
    wants: Annotated[list[Part], Field(max_length=MAX_JOBS)] = Field(default_factory=list)
    heard: Sha256 | None = None  # The reply is held while its hash would be this.

    @property
    def sha256(self) -> str:
        return hashlib.sha256(self.model_dump_json().encode()).hexdigest()


def pin_of(ca_sha256: str | None, server_name: str | None, addresses: list[str]) -> str:
    """What tells one aggregator from another. A CA that comes with a name is its alone."""
    return (server_name and ca_sha256) or hashlib.sha256(addresses[0].encode()).hexdigest()
