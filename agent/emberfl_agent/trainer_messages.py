"""What the daemon and its trainer say to each other: one JSON object a line.

The daemon starts `python -m emberfl_agent.trainer FD`, FD being its end of a socket pair. A
task may print, so standard output is not used. The trainer exits at once when the socket closes.
Each `Work` is answered by exactly one `Finished`, `Stopped`, `Outdated` or `Failed`, each
`Inspect` by one `Inspected` or `Failed`, and each `Probe` by one `Stopped` or `Failed`.
"""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, TypeAdapter

from emberfl_agent.task_sources import Origin
from emberfl_shared.fields import Label, Message
from emberfl_shared.privacy_budget import Budget
from emberfl_shared.wire.conditions import Processor
from emberfl_shared.wire.data_trouble import DataTrouble
from emberfl_shared.wire.job_updates import JobStart
from emberfl_shared.wire.protocol import Assignment, CodeOffer, Plan, Result, TaskCode
from emberfl_shared.wire.troubles import ErrorKind

Accelerator = Literal["auto", "cpu", "cuda"]
ModelPart = Literal["frozen", "changing", "local"]
MIN_SAMPLES = 10  # distinct ones behind an update, unless the owner says otherwise
GENERATOR_MARK = "generator:"  # begins the digest of a random generator's state


class TaskSource(Message):
    task: str  # an installed task's name, `package.module:Class` or `/path/file.py:Class`
    data: Path


class Packed(Message):
    """A download waiting at `Spool.packed_path`."""

    sha256: str
    base: str | None


class Watch(Message):
    """Asks for an `Observed` at every step."""

    cut_step: int
    await_kill: bool = False  # one step after that one


class Work(Message):
    type: Literal["work"] = "work"
    assignment: Assignment
    device: str
    source: TaskSource
    spool: Path
    job_state: Path  # the folder of a `JobState`
    start: JobStart = JobStart()
    sealing_secret: str = Field(repr=False)  # hex
    packed: list[Packed]
    threads: int | None
    accelerator: Accelerator = "cpu"
    may_be_inexact: bool = False  # if the GPU has no deterministic kernel for an operation
    min_samples: Annotated[int, Field(ge=1)] = MIN_SAMPLES
    front_megabytes: int = 0  # of disk, for the outputs of a frozen front; 0 computes them anew
    ledger: Path | None = None  # of the device's `PrivacyLedger`; None if it cannot keep one
    life_budget: Budget | None = None
    watch: Watch | None = None
    # Only put these in the spool, if `model()` makes tensors with these hashes.
    build: dict[ModelPart, str] = Field(default_factory=dict)
    seal_to: str | None = None  # Only write the front's outputs, for the helper with this key.


class Inspect(Message):
    """Import a task to learn its name and version."""

    type: Literal["inspect"] = "inspect"
    task: str


class Probe(Message):
    """Take the test step on the GPU, if there is one."""

    type: Literal["probe"] = "probe"


class Try(Message):
    """For `commands/code_trial.py`, which answers with `Tried` or `Failed`."""

    type: Literal["try"] = "try"
    offer: CodeOffer
    archive: Path | None  # None if `folder` holds its files already
    folder: Path
    source: TaskSource
    scratch: Path
    threads: int | None
    accelerator: Accelerator


class Tried(Message):
    type: Literal["tried"] = "tried"
    code: TaskCode
    layout_sha256: str


class Replan(Message):
    type: Literal["replan"] = "replan"
    plan: Plan


class Stop(Message):
    """End the work after the current step. Ignored when there is none."""

    type: Literal["stop"] = "stop"
    save: bool


class Inspected(Message):
    type: Literal["inspected"] = "inspected"
    name: str
    version: Label | None  # None if only an instance has one
    digest: str | None
    origin: Origin | None
    needs: list[str] = Field(default_factory=list)  # of an agent, for the hooks that it uses
    # The later methods that it has, and whether each takes the hook's arguments.
    hooks: dict[str, bool] = Field(default_factory=dict)
    validates: bool = True  # It has a validation_dataset.


class Outdated(Message):
    """The task's files have changed since this trainer read them. It has done nothing."""

    type: Literal["outdated"] = "outdated"


class Alive(Message):
    """Work other than steps, such as scoring, has moved on."""

    type: Literal["alive"] = "alive"


class Placed(Message):
    """Sent before CUDA is touched, and again, with `processor`, once the GPU has been tried."""

    type: Literal["placed"] = "placed"
    on: Literal["cpu", "cuda"]
    processor: Processor | None = None
    detail: str = ""


class Observed(Message):
    type: Literal["observed"] = "observed"
    step: int
    samples: str  # a digest of the step's samples
    loss: float | None  # the mean so far
    state: dict[str, str]  # digests by name, at the run's start and at `Watch.cut_step`
    rereads_differ: bool  # At the end: the same samples, read twice with the same seed.
    front: list[str] = Field(default_factory=list)  # At the end: the modules that were cached,
    unfixed: str | None = None  # and what belies the task's `fixed_inputs`.


class Started(Message):
    """The step loop begins."""

    type: Literal["started"] = "started"
    step: int
    restored: Path | None  # the checkpoint that it goes on from
    steps: int | None = None  # in all, if the job is in epochs


class Stepped(Message):
    """Sent after the first step, and then a few times a second at most."""

    type: Literal["stepped"] = "stepped"
    step: int
    step_seconds: float


class Saved(Message):
    type: Literal["saved"] = "saved"
    step: int
    step_seconds: float | None
    upload: Path  # the copy meant for the aggregator
    upload_bytes: int
    stall_seconds: float  # how long training stood still for it


class SaveFailed(Message):
    """Training goes on, and the older checkpoints stand."""

    type: Literal["save_failed"] = "save_failed"
    error: ErrorKind
    detail: str


class Finished(Message):
    """The result and its update are in the spool."""

    type: Literal["finished"] = "finished"
    result: Result


class Stopped(Message):
    type: Literal["stopped"] = "stopped"


class Failed(Message):
    """With `damaged_spool` the trainer has deleted the bad files, to be fetched again."""

    type: Literal["failed"] = "failed"
    error: ErrorKind
    detail: str  # for the device's own log
    lacked_key: bool = False  # A KeyError, as a task raises when a job has no [params] for it.
    data: DataTrouble | None = None


Command = Work | Inspect | Probe | Replan | Stop | Try
FinalReport = Inspected | Finished | Stopped | Outdated | Tried | Failed
Report = Alive | Placed | Observed | Started | Stepped | Saved | SaveFailed | FinalReport
COMMANDS: TypeAdapter[Command] = TypeAdapter(Annotated[Command, Field(discriminator="type")])
REPORTS: TypeAdapter[Report] = TypeAdapter(Annotated[Report, Field(discriminator="type")])


def to_line(message: Command | Report) -> bytes:
    return message.model_dump_json().encode() + b"\n"
