"""What the operator's REST API takes and gives. `--json` prints these, so they stay stable."""

from datetime import datetime
from typing import Annotated, Generic, Literal, TypeVar

from pydantic import (
    Field,
    ValidationError,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)

from emberfl_shared.fields import DeviceLabel, Message, Name, Open
from emberfl_shared.job_spec import Deadline, JobSpec, Positive
from emberfl_shared.settings_file import Settings
from emberfl_shared.views.models import ModelVersion
from emberfl_shared.views.privacy import PrivacyView
from emberfl_shared.views.scores import Scores
from emberfl_shared.views.timeline import Outcome, Timeline
from emberfl_shared.wire.protocol import AssignmentKind, Promotion, TaskCode

ItemT = TypeVar("ItemT")

JobState = Literal["running", "paused", "finished", "cancelled", "failed"]
# A running job is `waiting` for nothing but devices that are off, or `stalled` if it cannot go on.
# A repeating one is `resting` between its runs.
JobStatus = Literal[JobState, "waiting", "stalled", "resting"]
DeviceState = Literal["training", "idle", "paused", "offline", "revoked"]
DeviceAction = Literal["revoke", "quarantine", "drain", "release", "dismiss"]
DeviceOrder = Literal[
    "name", "state", "trouble", "battery", "bandwidth", "faults", "interval", "last_seen"
]
TokenKind = Literal["join", "reader", "operator"]
Labels = Annotated[list[DeviceLabel], Field(max_length=20)]
ENDED: tuple[JobState, ...] = ("finished", "cancelled", "failed")
MAX_PAGE = 10_000


class Page(Message, Generic[ItemT]):
    items: list[ItemT]
    total: int
    next: int | None  # the `offset` of the page after this one


class TokenRequest(Settings):
    kind: TokenKind = "join"
    name: Name | None = None  # of a reader's or operator's token
    uses: Positive = 1
    # By default a day for a join token, and no end for the others.
    lifetime: Annotated[Deadline, Field(le=366 * 86_400)] | None = None
    labels: Labels = Field(default_factory=list)  # for the devices that join with it

    @model_validator(mode="after")
    def _fits_its_kind(self) -> "TokenRequest":
        if self.kind == "join" and self.name:
            raise ValueError("a join token has no name")
        if self.kind != "join" and (not self.name or self.labels or self.uses != 1):
            raise ValueError(f"a token of the kind {self.kind} takes a name, and no uses or labels")
        return self


class TokenSummary(Message):
    name: str
    kind: Open[TokenKind]
    uses: int | None  # left
    expires_at: datetime | None


class TokenView(TokenSummary):
    token: str


class EventView(Message):
    id: int
    at: datetime
    kind: str
    message: str
    actor: str | None  # the token's name, if an operator did it
    job: str | None
    round: int | None
    device: str | None


class EventFilter(Settings):
    job: Name | None = None
    device: Name | None = None
    audit: bool = False  # only what operators did


class DeviceFilter(Settings):
    state: Literal[DeviceState, "drained", "quarantined"] | None = None
    label: DeviceLabel | None = None
    # Each word is a part of the name, of a label or of a task, or else the state or the version.
    search: Annotated[str, Field(max_length=100, pattern=r"^[^\x00-\x1f\x7f-\x9f]*$")] = ""
    trouble: bool = False  # only those in trouble
    sort: DeviceOrder = "name"
    descending: bool = False


class LabelChange(Settings):
    """Adding `site=south` replaces `site=north`, and removing `site` removes either."""

    add: Labels = Field(default_factory=list)
    remove: Labels = Field(default_factory=list)


class DeviceView(Message):
    name: str
    state: Open[DeviceState]
    trouble: str | None  # why it needs a look, if it does
    version: str | None = None  # of its agent, once that has checked in
    key_holder: str | None = None  # its public key, if it is one
    tasks: list[str]
    missing_extras: dict[str, list[str]] = Field(default_factory=dict)  # by task
    task_codes: dict[str, TaskCode] = Field(default_factory=dict)  # as far as it has said
    labels: list[str]
    battery_percent: float | None
    on_mains: bool | None
    bandwidth: float | None  # bytes a second, upwards
    faults: int
    power_cuts: int
    quarantined: bool
    quarantine_reason: str | None
    drained: bool
    last_seen: datetime
    error: str | None
    warnings: dict[str, str] = Field(default_factory=dict)  # by what they are about
    dismissable: bool = False  # It has an error or a warning, which may be out of date.
    processor: str | None = None  # CPU or GPU
    trains_on: str | None = None  # the same, with the reason
    pause_reason: str | None  # kept while it is offline
    cloned: bool  # Another agent has lately used its identity.
    celsius: int | None
    under_voltage: bool
    # The round of each job's promoted model.
    models: dict[str, int]
    models_awaited: dict[str, int]
    # From its latest assignment.
    job: str | None
    step: int | None
    interval: int | None
    interval_reason: str | None
    miss_probability: float | None  # while it is at work on that assignment


class FleetSummary(Message):
    devices: int
    states: dict[Open[DeviceState], int]
    in_trouble: int
    drained: int = 0
    quarantined: int = 0
    outage: str | None = None  # why the aggregator hears nobody; states are then as last heard


class AssignmentView(Message):
    job: str
    round: int
    device: str
    attempt: int
    state: Open[Literal["working", "silent", "delivered", "failed", "missed"]]
    outcome: Open[Outcome]  # as it is shown
    assigned_at: datetime
    seconds: float
    step: int
    cuts: int  # of power
    crashes: int = 0
    rescued_steps: int
    bytes_up: int
    bytes_down: int
    chosen_because: str
    problem: str | None
    note: str | None  # on a stand-in for it, or on how its update was counted
    counted_in: int | None


class Share(Message):
    """One device's part in one job."""

    job: str
    asked: int
    counted: int
    standing: Open[Literal["clear", "quarantined", "probation", "trusted"]]
    doubt: str | None = None  # what speaks against its labels


class DeviceDetail(DeviceView):
    jobs: list[Share]
    history: list[AssignmentView]  # the latest, newest first


class PromotionView(Promotion):
    name: str | None = None  # on the devices; `job` is the job that made it
    held_by: list[str]
    awaited_by: list[str]


class Spending(Message):
    bytes_up: int
    bytes_down: int
    joules: float | None  # of the devices that measure their power
    rescued_steps: int  # that a cut or a crash would have erased, but for a checkpoint
    rescued_seconds: float


class RoundFigures(Spending):
    number: int
    seconds: float  # without pauses and outages
    updates: int
    missed: int
    loss: float | None  # in training
    metrics: dict[str, float]  # of the model that this round made, on validation data
    scored_samples: int | None = None  # that `metrics` rest on
    scored_devices: int | None = None
    model_sha256: str | None  # of its changing tensors
    rolled_back_to: int | None = None  # the round whose model the operator gave it
    undone: bool = False  # A rollback has thrown its model away.
    reason: str
    task_version: str | None = None  # of the code that it ran
    closed_at: datetime | None = None


class RoundView(RoundFigures):
    delivered: list[str]  # whose updates count in this round
    late: dict[str, int]  # those of them that were made for an earlier one
    failed: list[str]  # asked, and now silent or out of time
    carried_over: list[str]  # not in by its close; they go on, or have counted later
    working: list[str]
    problems: dict[str, str]  # by device
    notes: dict[str, str]
    skipped_samples: int


class RoundDetail(RoundView):
    job: str
    kind: Open[AssignmentKind]
    state: Open[Literal["open", "averaging", "closed", "dropped"]]
    cohort: int
    quorum: int
    seconds_left: float | None  # while open: to its deadline, or to the end of slower work
    assignments: Page[AssignmentView]  # those with trouble first
    timeline: Timeline  # of the same devices
    thinned: bool = False  # Only its figures are left, and nothing on single devices.


class Extension(Settings):
    by: Annotated[Deadline, Field(le=366 * 86_400)]


class Participation(Message):
    """How often devices were asked."""

    never_asked: int
    fewest: int
    most: int
    evenness: float  # Jain's index: 1 if all alike


class Promoted(Message):
    """Who has a job's promoted model. Each list holds the first hundred."""

    round: int
    held_by: list[str]
    held_count: int
    awaited_by: list[str]
    awaited_count: int
    untrained: list[str] = Field(default_factory=list)  # of those: with no local tensors for it
    name: str | None = None  # on the devices


class JobSummary(Message):
    name: str
    task: str
    state: Open[JobState]
    status: Open[JobStatus]  # as it is shown
    reason: str  # what it is doing or waiting for
    stalled: bool  # Too few devices can work for it, or the aggregator has a fault.
    rounds_done: int
    rounds_planned: int
    seconds_left: float | None  # None unless it should hold within a factor of two
    submitted_at: datetime
    metrics: dict[str, float]  # the latest known; of an ended job, only its last model's
    metrics_round: int | None
    scored_samples: int | None = None  # that `metrics` rest on
    scored_devices: int | None = None
    promoted_round: int | None = None
    runs_done: int | None = None  # None unless it repeats
    next_run_at: datetime | None = None


class JobView(JobSummary):
    spec: JobSpec
    spent: Spending
    participation: Participation
    task_code: TaskCode = TaskCode()  # the one that all its devices run
    evaluation: Scores | None = None  # of the latest scored model
    privacy: PrivacyView | None = None  # None if it has no [privacy]
    # By device, for the first hundred: why its data is not in the model.
    left_out: dict[str, str] = Field(default_factory=dict)
    left_out_count: int = 0
    # Likewise, until the job ends: the upgrade or the extra that a device needs for it.
    unable: dict[str, str] = Field(default_factory=dict)
    unable_count: int = 0
    doubts: dict[str, str] = Field(default_factory=dict)  # what speaks against a device's labels
    labels_unchecked: str | None = None  # why, if they are
    advice: list[str]
    kept_rounds: list[int]  # whose models can be exported, promoted or rolled back to
    undone_rounds: list[int] = Field(default_factory=list)  # of those, and the promoted one
    promoted: Promoted | None = None
    rounds: list[RoundView]  # closed ones
    current: RoundView | None
    thinned_rounds: int = 0  # Of so many, from the first on, only `history` has the figures.
    judged: ModelVersion | None = None  # its latest model that has met the gate
    # By peer, when its model last counted, or why it does not.
    peers: dict[str, str] = Field(default_factory=dict)

    def otherwise_left_out(self) -> tuple[dict[str, str], int]:
        """`left_out` and its count, less what `unable` says already."""
        rest = {name: why for name, why in self.left_out.items() if why != self.unable.get(name)}
        return rest, self.left_out_count - len(self.left_out) + len(rest)

    @field_validator("spec", mode="wrap")
    @classmethod
    def _even_if_newer(cls, spec: object, validate: ValidatorFunctionWrapHandler) -> object:
        """A newer aggregator has checked the spec by its own rules. Unknown keys are left out."""
        try:
            return validate(spec)
        except ValidationError:
            if isinstance(spec, dict) and {"name", "task"} <= spec.keys():
                return JobSpec.model_construct(**spec)
            raise
