"""The messages between a device and the aggregator. docs/protocol.md lists the calls.

No message holds a time of day, since a device's clock may say anything.
"""

from typing import Annotated, Literal

from pydantic import Field, JsonValue

from emberfl_shared.fields import (
    Amount,
    Compression,
    Count,
    Label,
    Message,
    Name,
    Open,
    Sha256,
)
from emberfl_shared.wire.capabilities import Capabilities
from emberfl_shared.wire.conditions import Concerns, Processor
from emberfl_shared.wire.confusion import Confusion
from emberfl_shared.wire.data_trouble import DataTrouble
from emberfl_shared.wire.evaluation import Evaluation as Evaluation
from emberfl_shared.wire.evaluation import SiteShare
from emberfl_shared.wire.job_updates import AcceptedUpdate
from emberfl_shared.wire.layout import MAX_TENSORS, TensorSpec
from emberfl_shared.wire.masking import Envelope, PublicKey, Terms
from emberfl_shared.wire.privacy import NO_PRIVACY, Privacy, Spent, protects_nothing
from emberfl_shared.wire.publications import MOST_KEPT, Publication, Version
from emberfl_shared.wire.rival import Rival
from emberfl_shared.wire.split import Handover, SplitRoles
from emberfl_shared.wire.statistics import DataReport, Statistics
from emberfl_shared.wire.troubles import ErrorKind, PauseKind

PROBLEM_CONTENT_TYPE = "application/problem+json"
TUS_VERSION = "1.0.0"
TUS_CONTENT_TYPE = "application/offset+octet-stream"

AssignmentKind = Literal["initialize", "train", "evaluate", "describe"]
ShelfTrouble = Literal["disk_full", "unwritable", "damaged", "untrained", "no_frozen", "name_taken"]
Secret = Annotated[str, Field(min_length=32, max_length=200)]
TaskNames = Annotated[list[Name], Field(max_length=100)]


class Problem(Message):
    """Every error reply, as RFC 9457 lays it out."""

    title: str
    status: int
    detail: str


class Enrolment(Message):
    """The device makes its own credential, so that a lost reply can be asked for again."""

    join_secret: Secret
    name: Name
    credential: Secret
    tasks: TaskNames
    holder_key: PublicKey | None = None  # if it is a key holder
    site: Name | None = None  # its id, if it is a site
    peer: bool = False  # It is an aggregator that will exchange models, and takes no work.


class Plan(Message):
    """When to checkpoint, with enough schedule to go on while the aggregator is away."""

    interval: int | None  # steps between checkpoints; None is never
    reason: str
    saves: list[int] = Field(default_factory=list)  # the next ones' steps; then `interval` repeats
    upload_interval: int | None = 1  # the fewest steps between uploaded ones; None is never
    miss_probability: float | None = None
    # The fleet is too new for `miss_probability` to be shown. Selection still goes by it.
    guessed: bool = Field(False, exclude_if=lambda guessed: not guessed)

    def next_save(self, last_saved: int) -> int | None:
        repeated = None if self.interval is None else last_saved + self.interval
        return next((step for step in self.saves if step > last_saved), repeated)

    def uploads(self, step: int, last_uploaded: int) -> bool:
        return self.upload_interval is not None and step - last_uploaded >= self.upload_interval


class Recipe(Message):
    """The job's settings that decide the bytes of an update."""

    task: Name
    params: dict[str, JsonValue]
    seed: int
    steps: int
    batch_size: int
    learning_rate: float
    compression: Compression
    proximal_mu: float = 0
    reproducible: bool = False  # Random draws follow from `seed` alone, so they are no secret.
    privacy: Privacy = Field(NO_PRIVACY, exclude_if=protects_nothing)
    epochs: int | None = None  # in place of `steps`
    accumulate: int = 1
    max_grad_norm: float | None = None
    # Under `sparse`, the job's average would erase sparse updates, so they travel as int8.
    dense_updates: bool = Field(False, exclude_if=lambda dense: not dense)

    def steps_for(self, samples: int) -> int:
        """Of a device that holds so many. An epoch's last step is filled up."""
        if self.epochs is None:
            return self.steps
        return self.epochs * max(-(-samples // (self.batch_size * self.accumulate)), 1)


class TaskCode(Message):
    """Which code a device runs for a task. It is empty while the device is finding out."""

    version: Label | None = None
    digest: Label | None = None  # of its source; the tasks that come with emberfl have none
    needs: Annotated[tuple[Name, ...], Field(max_length=20)] = Field((), exclude_if=lambda n: not n)
    # The marks of earlier code that it keeps, for jobs that have not taken up a published version.
    kept: Annotated[tuple[Label, ...], Field(max_length=MOST_KEPT)] = Field(
        (), exclude_if=lambda kept: not kept
    )
    validates: bool = Field(True, exclude_if=bool)  # False if it has no validation_dataset

    @property
    def mark(self) -> str:
        return self.digest or "built-in"


class CodeOffer(Message):
    """Published code, and the job whose settings the device is to try a step with."""

    publication: Publication
    trial: Label  # names that job, for the verdict
    recipe: Recipe | None = None  # None if the task has had no job
    statistics: Statistics = Field(default_factory=dict)
    layout_sha256: Sha256 | None = None  # of the job's model, if it has one

    @property
    def id(self) -> str:
        return f"{self.publication.signature[-16:]} {self.trial}"


class TrialVerdict(Message):
    task: Name
    version: Version
    trial: Annotated[str, Field(pattern=r"^[A-Za-z0-9._-]{0,63}@[0-9a-f]{0,16}$")]
    error: Open[ErrorKind] | None = None
    fits: bool = False  # Its tensors are those of the job's model.


class RemoteCheckpoint(Message):
    step: Count
    sha256: Sha256


class Assignment(Message):
    id: Name
    kind: AssignmentKind
    job: Name
    round: int
    rounds: int | None = None  # that were planned when this one opened
    attempt: int
    recipe: Recipe
    plan: Plan
    seconds_left: float
    # These five are unknown until the job's first model exists, unless the job names a version.
    task_version: str | None = None
    task_digest: str | None = None
    layout_sha256: Sha256 | None = None
    model: Sha256 | None = None  # the changing tensors
    frozen: Sha256 | None = None  # also None when nothing is frozen
    local_start: Sha256 | None = None  # the local tensors, as every device begins them
    bases: list[Sha256] = Field(default_factory=list)  # `model` can come as a difference from these
    provided: list[str] = Field(default_factory=list)  # tensors that `initialize` need not send
    evaluation_samples: int | None = 0  # score `model` on at most so many; None is all
    label_check_samples: int = 0  # and classify at most so many training samples with it
    checkpoint: RemoteCheckpoint | None = None
    frozen_stays: bool = False  # `initialize` may send the frozen tensors' hash in their place.
    terms: Terms | None = None  # of its masks, under secure aggregation
    statistics: Statistics = Field(default_factory=dict, exclude_if=lambda pooled: not pooled)
    turns: int | None = None  # under epsilon: the rounds that each device is planned to train in
    rounds_before: int = 0  # this run of a repeating job
    run_began_at: float = 0  # It only names the run, as each has a privacy budget of its own.
    starts_from: int | None = None  # the round that made `model`, if not the one before
    rival: Rival | None = None  # `evaluate` scores it too, on the same samples
    rival_local: AcceptedUpdate | None = None  # whose local tensors go with it here
    # Those of `model`, `local_start` and `bases` that the task's `model()` made from the seed.
    seeded: list[Sha256] = Field(default_factory=list, exclude_if=lambda seeded: not seeded)
    handover: Handover | None = None  # in split training: for the helper, or back from it


class Progress(Message):
    """How far an assignment has come, and what the planner needs to know about it."""

    assignment: Name
    step: Count = 0
    saved_step: Count = 0
    start: Name | None = None  # new each time that training starts or resumes
    started_from: Count = 0
    step_seconds: Amount | None = None
    checkpoint_bytes: Count | None = None
    save_seconds: Amount | None = None  # for which a save holds training up
    joules_per_step: Amount | None = None  # above what the device draws at rest
    steps: Count | None = None  # in all, if the job is in epochs
    on_course: bool = False  # A site's round is waiting for its devices, by its own rules.


class FaultCounters(Message):
    """Totals over the device's life, so that a repeated message counts nothing twice."""

    power_cuts: Count = 0
    crashes: Count = 0
    working_seconds: Amount = 0
    restarts: Count = 0  # of training, after a fault
    restart_seconds: Amount = 0
    spools_kept: Count = 0  # restarts from a local checkpoint
    spools_lost: Count = 0  # and those that needed the aggregator's copy


class Telemetry(FaultCounters):
    battery_percent: Annotated[float, Field(ge=0, le=100)] | None = None
    on_mains: bool | None = None
    bandwidth: Amount | None = None  # bytes a second, upwards
    spool_in_memory: bool = False
    celsius: Annotated[int, Field(ge=-100, le=200)] | None = None
    under_voltage: bool = False
    joules_per_byte: Amount | None = None  # sent
    processor: Open[Processor] | None = None  # what it trains on, once it knows


class Promotion(Message):
    """A whole model for the devices' own applications, as a safetensors file."""

    job: Name  # the model's name, which is its job's unless it was given another
    round: Count
    sha256: Sha256
    size: Count
    in_parts: bool = False  # `sha256` and `size` are then of the changing tensors alone.


class InstalledModels(Message):
    """A device's promoted models."""

    held: list[Promotion] = Field(default_factory=list)
    awaited: list[Promotion] = Field(default_factory=list)  # It knows of these, and lacks them.
    error: Open[ShelfTrouble] | None = None


class BaseRequest(Message):
    """The aggregator lacks these frozen tensors, and the device is to upload them."""

    assignment: Name  # under which it does
    sha256: Sha256


class CheckIn(Message):
    run: Name  # new each time the agent starts
    tasks: TaskNames
    capabilities: Capabilities | None = None  # at a start, after a change, and when asked for
    capabilities_digest: Name | None = None  # always; an agent that sends neither is one of 0.1.0
    task_codes: Annotated[dict[Name, TaskCode], Field(max_length=100)] = Field(default_factory=dict)
    telemetry: Telemetry
    progress: Progress | None = None
    error: Open[ErrorKind] | None = None  # why the device is backing off
    pause: Open[PauseKind] | None = None  # why it will not work for now
    shelf: InstalledModels | None = None  # at a start, after a change, and while a model is awaited
    wait_seconds: Amount = 0  # the reply may be held this long if there is no news
    sending_base: BaseRequest | None = None  # the request that it knows of
    trying: Label | None = None  # the id of the offer of code that it knows of
    split: SplitRoles | None = None


class Orders(Message):
    """The reply to a check-in."""

    assignment: Assignment | None
    keep: list[Name]  # every assignment that may still count; other work is to be dropped
    addresses: list[str]
    job_running: bool  # for one of the device's tasks, so its trainer is worth keeping warm
    heartbeat_seconds: float  # the time between check-ins while working
    idle_seconds: float  # and otherwise
    promotions: list[Promotion] = Field(default_factory=list)  # those that the device lacks
    send_capabilities: bool = False  # The aggregator lacks those that the digest stands for.
    send_base: BaseRequest | None = None
    sets: list[Name] = Field(default_factory=list)  # that await this key holder's answer
    jobs_deleted: int = 0  # so far; when it changes, a device looks for what it can free
    code: CodeOffer | None = None
    spent_codes: dict[Name, list[Label]] = Field(default_factory=dict)  # marks, by task, to drop
    withdrawn: list[Name] = Field(default_factory=list)  # promoted models to remove
    # By device, the jobs whose front's outputs are worth keeping.
    splits: dict[Name, list[Name]] = Field(default_factory=dict)


class ProgressNote(Message):
    """Asks for a fresh plan."""

    progress: Progress
    telemetry: Telemetry


class CheckpointNote(ProgressNote):
    """Says that a finished upload is a checkpoint."""

    checkpoint: RemoteCheckpoint


class Result(Message):
    sha256: Sha256 | None = None  # the upload holding the tensors; `evaluate` has none
    samples: int = 0
    devices: Annotated[int, Field(ge=1, le=10**6)] = 1  # that a site's update is the mean of
    skipped_samples: Count = 0
    steps: Count | None = None  # if the job is in epochs
    loss: float | None = None  # mean over the training steps
    evaluation: Evaluation | None = None  # of the model that the device was given
    rival: Evaluation | None = None
    label_check: Confusion | None = None  # of the same model, on training samples
    step_seconds: Amount | None = None
    concerns: Concerns = Concerns()
    report: DataReport | None = None  # of `describe`
    site: SiteShare | None = None  # the devices that a site's report rests on
    spent: Spent | None = None  # under epsilon
    envelope: Envelope | None = None  # under secure aggregation
    # Sent by `initialize` alone.
    frozen: Sha256 | None = None  # in place of the frozen tensors
    classes_of: Label | None = None  # the statistic whose classes are the head's rows
    task_version: Label | None = None
    task_digest: Label | None = None
    layout: Annotated[dict[str, TensorSpec], Field(max_length=MAX_TENSORS)] | None = None


class Failure(Message):
    """The device gives this attempt up."""

    error: Open[ErrorKind]
    data: DataTrouble | None = None  # why it has no samples, or too few
