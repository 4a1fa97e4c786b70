"""Named models, as the operator's API gives them."""

from datetime import datetime
from typing import Literal

from pydantic import Field

from emberfl_shared.fields import Message, Open

# A `trial` is on labelled devices only. One can go back to a `previous` one, not to a `spent` one.
VersionState = Literal["trial", "current", "previous", "spent", "withdrawn", "rejected"]
ModelAction = Literal["release", "rollback", "withdraw"]


class Verdict(Message):
    """Of the gate. Both scores rest on the same devices and samples."""

    ships: bool
    reason: str
    new: float | None = None
    promoted: float | None = None
    samples: int = 0
    devices: int = 0


class ModelVersion(Message):
    name: str
    version: int
    state: Open[VersionState]
    job: str  # It may have been deleted.
    round: int
    at: datetime | None  # None if it was promoted before 0.3.0
    by: str | None  # the token's name; None for the job's own [promote]
    first: list[str]  # the labels of the devices that had it first
    metrics: dict[str, float]
    scored_samples: int | None
    verdict: Verdict | None


class ServedVersion(ModelVersion):
    held_count: int
    awaited_count: int
    trouble: str | None  # Its score has fallen on new data.


class ModelSummary(Message):
    name: str
    task: str
    current: ServedVersion | None
    trial: ServedVersion | None


class ModelView(ModelSummary):
    history: list[ModelVersion] = Field(default_factory=list)  # newest first
