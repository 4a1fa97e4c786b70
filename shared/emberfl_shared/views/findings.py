"""What a round of statistics or an evaluation found, as the operator's API gives it."""

from pydantic import Field

from emberfl_shared.fields import Message
from emberfl_shared.views import JobState
from emberfl_shared.views.scores import Scores
from emberfl_shared.wire.statistics import Statistics


class DeviceData(Message):
    samples: int
    differences: list[str] = Field(default_factory=list)  # from the rest of the fleet, in words


class DataSummary(Message):
    """What pooled statistics rest on."""

    samples: int
    device_count: int
    devices: dict[str, DeviceData]  # empty under secure aggregation
    withheld: list[str] = Field(default_factory=list)  # what was left out, and why, in words


class FleetData(DataSummary):
    columns: Statistics


class Findings(Message):
    job: str
    task: str
    state: JobState
    reason: str  # what it is waiting for, or why it failed
    data: FleetData | None = None
    evaluation: Scores | None = None
    missing: dict[str, str] = Field(default_factory=dict)  # devices that they lack, and why
    missing_count: int = 0
