"""What the operator's REST API takes and gives. `--json` prints these, so they stay stable."""

from datetime import datetime
from typing import Annotated, Literal

from pydantic import Field

from emberfl_shared.fields import Message
from emberfl_shared.job_spec import Deadline, JobSpec, Positive
from emberfl_shared.protocol import Promotion
from emberfl_shared.settings_file import Settings

JobState = Literal["running", "paused", "finished", "cancelled", "failed"]
DeviceState = Literal["training", "idle", "paused", "offline", "revoked"]
ENDED: tuple[JobState, ...] = ("finished", "cancelled", "failed")


class TokenRequest(Settings):
    uses: Positive = 1
    lifetime: Annotated[Deadline, Field(le=366 * 86_400)] = 86_400.0


class TokenView(Message):
    token: str
    uses: int
    expires_at: datetime


class DeviceView(Message):
    name: str
    state: DeviceState
    tasks: list[str]
    battery_percent: float | None
    on_mains: bool | None
    bandwidth: float | None  # bytes a second, upwards
    faults: int
    power_cuts: int
    quarantined: bool
    last_seen: datetime
    error: str | None
    pause_reason: str | None = None  # kept while it is offline
    cloned: bool = False  # Another agent has lately used its identity.
    celsius: int | None = None
    under_voltage: bool = False
    # The round of each job's promoted model.
    models: dict[str, int] = Field(default_factory=dict)
    models_awaited: dict[str, int] = Field(default_factory=dict)
    # From its latest assignment.
    job: str | None
    step: int | None
    interval: int | None
    interval_reason: str | None
    miss_probability: float | None = None  # while that assignment is open


class PromotionView(Promotion):
    held_by: list[str]
    awaited_by: list[str]


class RoundView(Message):
    number: int
    seconds: float
    delivered: list[str]
    failed: list[str]
    working: list[str]
    problems: dict[str, str]  # by device
    bytes_up: int
    bytes_down: int
    skipped_samples: int
    loss: float | None  # in training
    metrics: dict[str, float]  # of the model that this round made, on validation data
    model_sha256: str | None  # of its changing tensors
    reason: str


class JobSummary(Message):
    name: str
    task: str
    state: JobState
    reason: str  # what it is doing or waiting for
    rounds_done: int
    rounds_planned: int
    submitted_at: datetime


class JobView(JobSummary):
    spec: JobSpec
    metrics: dict[str, float]  # the latest known; of an ended job, only its last model's
    metrics_round: int | None
    rounds: list[RoundView]  # the closed ones
    current: RoundView | None
