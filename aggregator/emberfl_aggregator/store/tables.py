"""Every table. Times are seconds since 1970 by the aggregator's clock.

A change here needs a migration in `migrations/versions`; a test compares the two.
"""

from typing import Any, ClassVar, Literal

from sqlalchemy import JSON, BigInteger, Index, String, UniqueConstraint, text
from sqlmodel import Field, SQLModel

from emberfl_aggregator.decisions.orchestration.records import AssignmentState, RoundState
from emberfl_shared.views import JobState, TokenKind
from emberfl_shared.views.models import VersionState
from emberfl_shared.wire.protocol import AssignmentKind
from emberfl_shared.wire.troubles import PauseKind

SessionKind = Literal["link", "browser"]
AlertSubject = Literal["job", "device"]

METADATA = SQLModel.metadata
METADATA.naming_convention = {
    "ix": "ix_%(table_name)s_%(column_0_N_name)s",
    "uq": "uq_%(table_name)s_%(column_0_N_name)s",
    "fk": "fk_%(table_name)s_%(column_0_name)s",
    "pk": "pk_%(table_name)s",
}


def _large() -> Any:
    return Field(default=0, sa_type=BigInteger)


class ConstantRow(SQLModel, table=True):
    """Made once for a fleet: its name for its stores, and its certificate authority."""

    __tablename__ = "constants"

    name: str = Field(primary_key=True)
    value: str


class TokenRow(SQLModel, table=True):
    __tablename__ = "tokens"

    sha256: str = Field(primary_key=True)
    kind: TokenKind = Field(sa_type=String)
    name: str = ""  # of an operator's or reader's token, for the audit trail
    labels: list[str] = Field(default_factory=list, sa_type=JSON)  # for the devices that join
    expires_at: float | None = None
    uses_left: int | None = None


class SessionRow(SQLModel, table=True):
    """A browser that is logged in to the dashboard, or a link that logs one in."""

    __tablename__ = "sessions"

    sha256: str = Field(primary_key=True)
    kind: SessionKind = Field(sa_type=String)
    token_sha256: str = Field(index=True)  # No foreign key: each start writes a token's row anew.
    expires_at: float


class DeviceRow(SQLModel, table=True):
    __tablename__ = "devices"

    name: str = Field(primary_key=True)
    credential_sha256: str = Field(unique=True)
    revoked: bool = False
    quarantined: bool = False  # by the operator; a job's own is in `participants`
    drained: bool = False
    run: str | None = None
    other_runs: dict[str, Any] = Field(default_factory=dict, sa_type=JSON)  # to tell clones by
    cloned_at: float | None = None  # when a second agent last used its identity
    last_seen: float
    expected_by: float  # It counts as offline from then on.
    battery_percent: float | None = None
    on_mains: bool | None = None
    bandwidth: float | None = None
    joules_per_byte: float | None = None
    celsius: int | None = None
    under_voltage: bool = False
    pause: PauseKind | None = Field(default=None, sa_type=String)
    shelf: dict[str, Any] = Field(default_factory=dict, sa_type=JSON)  # its promoted models
    power_cuts: int = _large()
    crashes: int = _large()
    working_seconds: float = 0
    spool_in_memory: bool = False
    history: dict[str, Any] = Field(default_factory=dict, sa_type=JSON)  # what the planner learned
    counted: dict[str, Any] = Field(default_factory=dict, sa_type=JSON)  # its counters, up to there
    # What its agent has said that it can do. `can` is None while that is not known.
    version: str | None = None
    can: str | None = None  # "(a)(b)", sorted, so that one LIKE finds any set of names
    missing_extras: dict[str, list[str]] = Field(default_factory=dict, sa_type=JSON)  # by task
    limited: bool = False  # It lacks an extra, or something that every release could do so far.
    capabilities_digest: str | None = None
    task_codes: dict[str, Any] = Field(default_factory=dict, sa_type=JSON)  # by task
    processor: str | None = None
    warnings: dict[str, str] = Field(default_factory=dict, sa_type=JSON)  # by what they are about
    error: str | None = None
    latest_assignment: str | None = None
    working_on: str | None = None  # the assignment that it last reported on
    holder_key: str | None = None  # its public key, if it is a key holder
    trials: dict[str, Any] = Field(default_factory=dict, sa_type=JSON)  # of published code, by task
    helper: str | None = Field(default=None, index=True)  # that its owner has named
    helps: list[str] = Field(default_factory=list, sa_type=JSON)  # whom its owner has admitted
    site: dict[str, Any] | None = Field(default=None, sa_type=JSON)  # its report, if it is a site
    peer: dict[str, Any] | None = Field(default=None, sa_type=JSON(none_as_null=True))  # likewise


class FleetRow(SQLModel, table=True):
    """What the planner has learned of all devices together."""

    __tablename__ = "fleet"
    ONLY: ClassVar[int] = 1

    id: int = Field(default=ONLY, primary_key=True)
    history: dict[str, Any] = Field(default_factory=dict, sa_type=JSON)
    jobs_deleted: int = 0


class OfferRow(SQLModel, table=True):
    """A device has this task and data for it."""

    __tablename__ = "offers"

    task: str = Field(primary_key=True)
    device: str = Field(primary_key=True, foreign_key="devices.name", index=True)
    last_turn_at: float = 0  # when any job last asked it to train on that data


class LabelRow(SQLModel, table=True):
    __tablename__ = "labels"

    label: str = Field(primary_key=True)
    device: str = Field(primary_key=True, foreign_key="devices.name", index=True)


class PublicationRow(SQLModel, table=True):
    """A signed version of a task's code. Its archive is a blob."""

    __tablename__ = "publications"

    task: str = Field(primary_key=True)
    key_id: str = Field(primary_key=True)
    version: str = Field(primary_key=True)
    sha256: str
    signed: dict[str, Any] = Field(sa_type=JSON)  # the `Publication`, as it was sent
    published_at: float
    published_by: str


class JobRow(SQLModel, table=True):
    __tablename__ = "jobs"

    name: str = Field(primary_key=True)
    task: str
    spec: dict[str, Any] = Field(sa_type=JSON)
    submitted_spec: dict[str, Any] = Field(sa_type=JSON)  # before any `job update`
    state: JobState = Field(default="running", sa_type=String)
    reason: str | None = None  # why it failed
    submitted_at: float
    roster: list[str] | None = Field(default=None, sa_type=JSON)  # of a reproducible job
    initial: str | None = None  # a model blob of the operator's weights, until round 0 closes
    provided: list[str] = Field(default_factory=list, sa_type=JSON)  # the tensors in it
    # Pinned when round 0 closes. The layout itself is a blob.
    task_version: str | None = None
    task_digest: str | None = None
    layout_sha256: str | None = None
    frozen: str | None = None
    changing_bytes: int = _large()
    # What the latest round's merge left for the next.
    optimizer: str | None = None  # a model blob
    typical_norm: float | None = None
    inexact: bool = False  # A device's GPU has had to use kernels that do not repeat.
    collected: bool = False  # It has ended, and all that it no longer needs is gone.
    left_out: dict[str, Any] | None = Field(default=None, sa_type=JSON)  # as it was at the finish
    grid: dict[str, Any] | None = Field(default=None, sa_type=JSON)  # for its next masked round
    task_needs: list[str] = Field(default_factory=list, sa_type=JSON)  # for the hooks that it uses
    local_start: str | None = None  # a model blob: the local tensors as every device begins them
    carried_from: dict[str, Any] | None = Field(default=None, sa_type=JSON)  # its job and round
    # None if nothing is frozen, or if the job has a copy of its own, as those of 0.2.0 do.
    base_state: Literal["awaited", "stored", "lost"] | None = Field(default=None, sa_type=String)
    base_sender: str | None = None  # the assignment whose device is asked to upload them
    initial_base: str | None = None  # those of the job that it starts from, until round 0 closes
    statistics: dict[str, Any] | None = Field(default=None, sa_type=JSON)  # that its task reads
    data_summary: dict[str, Any] | None = Field(default=None, sa_type=JSON)  # whose they are
    epsilon_spent: float = 0  # the most that any device has
    last_round: int | None = None  # of a repeating job's present run
    rounds_before: int = 0  # that run
    runs_done: int = 0
    run_began_at: float = 0  # 0 for the first
    resting: bool = False  # between runs
    next_run_at: float | None = None
    planned_at: float = 0  # when that was worked out
    restart_model: str | None = None  # the model blob that a run starts from, if not the latest
    restart_round: int | None = None  # which made it, until that run begins
    epsilon_spent_in_run: float = 0
    thinned_to: int = 0  # the last round of which only figures are left
    thinned_jumps: list[Any] = Field(default_factory=list, sa_type=JSON)  # rollbacks up to there
    predates_thinning: bool = False
    spent: dict[str, Any] | None = Field(default=None, sa_type=JSON)  # its rounds' totals
    deleted: bool = False  # It is hidden, and its rows and blobs are on their way out.
    gate: dict[str, Any] | None = Field(default=None, sa_type=JSON)  # from scoring to the next run
    seeded: list[str] = Field(default_factory=list, sa_type=JSON)  # models that the seed alone made
    upstream: dict[str, Any] | None = Field(default=None, sa_type=JSON)  # if it runs one from above
    peering: dict[str, Any] | None = Field(default=None, sa_type=JSON)  # models to and from peers


class ScoresRow(SQLModel, table=True):
    """Of a job's latest scored model."""

    __tablename__ = "scores"

    job: str = Field(primary_key=True, foreign_key="jobs.name")
    scores: dict[str, Any] = Field(sa_type=JSON)


class LabelCheckRow(SQLModel, table=True):
    """How the job's model last classified a device's samples."""

    __tablename__ = "label_checks"

    job: str = Field(primary_key=True, foreign_key="jobs.name")
    device: str = Field(primary_key=True, foreign_key="devices.name")
    round: int
    check: dict[str, Any] = Field(sa_type=JSON)


class PromotionRow(SQLModel, table=True):
    """One version of a named model, or one that the gate has rejected. It outlives its job."""

    __tablename__ = "model_versions"
    __table_args__ = (Index(None, "job", "state"), Index(None, "job", "version"))

    name: str = Field(primary_key=True)
    version: int = Field(default=0, primary_key=True)
    state: VersionState = Field(default="rejected", sa_type=String, index=True)
    job: str
    job_deleted: bool = False
    round: int
    task: str
    target: list[str] = Field(default_factory=list, sa_type=JSON)
    first: list[str] = Field(default_factory=list, sa_type=JSON)  # the labels of its trial
    at: float | None = None
    actor: str | None = None
    sha256: str = ""
    size: int = _large()
    in_parts: bool = False  # The blob lacks the frozen, tied and local tensors.
    whole_sha256: str | None = None  # of the whole file, for older agents
    whole_size: int = _large()
    frozen: str | None = None
    making: dict[str, Any] | None = Field(default=None, sa_type=JSON)  # while it is kept
    metrics: dict[str, float] = Field(default_factory=dict, sa_type=JSON)
    scored_samples: int | None = Field(default=None, sa_type=BigInteger)
    verdict: dict[str, Any] | None = Field(default=None, sa_type=JSON)
    trouble: str | None = None


class PromotedLocalRow(SQLModel, table=True):
    """The update with which a device trained the local tensors of a kept version."""

    __tablename__ = "promoted_locals"

    device: str = Field(primary_key=True)
    name: str = Field(primary_key=True)
    version: int = Field(primary_key=True)
    job: str
    assignment: str
    sha256: str


class ParticipantRow(SQLModel, table=True):
    """What is known of one device in one job."""

    __tablename__ = "participants"

    job: str = Field(primary_key=True, foreign_key="jobs.name")
    device: str = Field(primary_key=True, foreign_key="devices.name", index=True)
    step_seconds: float | None = None
    save_seconds: float | None = None
    joules_per_step: float | None = None
    checkpoint_bytes: int | None = Field(default=None, sa_type=BigInteger)
    failures_in_a_row: int = 0
    rests_until: float = 0
    work_seconds: float | None = None  # for a whole assignment
    last_round: int = 0  # that it was asked for
    asked: int = 0
    counted: int = 0  # its updates that went into a model
    samples: int | None = None
    loss: float | None = None
    standing: dict[str, Any] = Field(default_factory=dict, sa_type=JSON)
    barred: bool = False  # `standing` says that it is quarantined.
    steps: int | None = Field(default=None, sa_type=BigInteger)  # in a round, with `epochs`
    budget_spent: bool = False
    thinned_updates: list[Any] = Field(default_factory=list, sa_type=JSON)  # that a model rests on


class RoundRow(SQLModel, table=True):
    __tablename__ = "rounds"
    __table_args__ = (
        Index(None, "job", "deadline"),
        Index(None, "job", "rolled_back_to"),
        Index(None, "job", "started_from"),
    )

    job: str = Field(primary_key=True, foreign_key="jobs.name")
    number: int = Field(primary_key=True)
    kind: AssignmentKind = Field(sa_type=String)
    state: RoundState = Field(default="open", sa_type=String, index=True)
    reason: str = ""
    trouble: str | None = None  # a fault of the aggregator's own that holds it up
    cohort: int
    quorum: int
    deadline: float
    spares: int = 0
    close_at: int | None = None
    second_call: bool = False
    typical_work: float | None = None
    deadline_at: float
    overtime: bool = False
    wanting: bool = False  # It has seats that no device was available for.
    awaited: list[Any] = Field(default_factory=list, sa_type=JSON)  # for those seats
    due_from: int = 0  # It waits for work made for this round or an earlier one.
    closer: str | None = None  # the replica that is averaging it
    opened_at: float
    watched_at: float  # The aggregator was up and the job running until about then.
    stood_still: float = 0  # seconds of pauses and outages, which are not its time
    closed_at: float | None = None
    rolled_back_to: int | None = None  # the round whose model the operator gave it
    base_model: str | None = None
    model: str | None = None
    loss: float | None = None
    metrics: dict[str, float] = Field(default_factory=dict, sa_type=JSON)
    scored_samples: int | None = Field(default=None, sa_type=BigInteger)
    scored_devices: int | None = None
    updates: int = 0  # that its model was made from
    missed: int = 0  # devices asked that were not in by its close
    # Totals over its assignments that have ended.
    bytes_up: int = _large()
    bytes_down: int = _large()
    joules: float | None = None
    rescued_steps: int = _large()
    rescued_seconds: float = 0
    # Under secure aggregation: its terms, the frozen set and the key holders' answers.
    masking: dict[str, Any] | None = Field(default=None, sa_type=JSON)
    rounds_planned: int | None = None  # by the job, when this one opened
    task_version: str | None = None  # of the code that it runs
    task_digest: str | None = None
    started_from: int | None = None  # the round whose model it began with, if not the one before
    upstream: dict[str, Any] | None = Field(default=None, sa_type=JSON)  # of the round above


class AssignmentRow(SQLModel, table=True):
    __tablename__ = "assignments"
    __table_args__ = (
        UniqueConstraint("job", "round", "device", "attempt"),
        Index(None, "device", "assigned_at"),
        Index(None, "device", "state"),
        Index(None, "helper", "state"),
        # Partial, or SQLite would go through all of a device's past to find its open work.
        Index(None, "device", "job", "counted_in", sqlite_where=text("counted_in IS NOT NULL")),
        Index(None, "job", "counted_in"),
        Index(None, "job", "state"),
    )

    id: str = Field(primary_key=True)
    job: str = Field(foreign_key="jobs.name")
    round: int
    device: str = Field(foreign_key="devices.name")
    attempt: int
    of_namesake: bool = False  # A revoked device did it, whose name another has taken.
    scores_only: bool = False  # a quarantined device's, which holds no place in the round
    state: AssignmentState = Field(default="working", sa_type=String, index=True)
    problem: str | None = None
    chosen_because: str = ""
    doubt: str | None = None  # why another device is to stand in for it
    counted_in: int | None = None  # the round whose model its update goes into
    remark: str | None = None  # why its update is not in the model after all
    work_left: float | None = None
    assigned_at: float
    moved_at: float  # when its step or an upload last advanced
    ended_at: float | None = None
    plan: dict[str, Any] = Field(default_factory=dict, sa_type=JSON)
    step: int = _large()
    saved_step: int = _large()
    checkpoint: str | None = None  # the SHA-256 of an upload
    checkpoint_step: int = _large()
    result: dict[str, Any] | None = Field(default=None, sa_type=JSON)
    summary: dict[str, Any] | None = Field(default=None, sa_type=JSON)  # until it is counted
    bytes_up: int = _large()
    bytes_down: int = _large()
    start: str | None = None  # of the device's latest start of training
    rescued_steps: int = _large()
    redone_steps: int = _large()
    marks: list[Any] = Field(default_factory=list, sa_type=JSON)  # what, when, at which step
    steps: int | None = Field(default=None, sa_type=BigInteger)  # in all, if the job is in epochs
    lacks_base: bool = False  # Its device was asked for the frozen tensors, and cannot send them.
    turns: int | None = None  # that its noise is planned for, under epsilon
    helper: str | None = None  # while that device has it in hand
    handover: dict[str, Any] | None = Field(default=None, sa_type=JSON)

    @property
    def holder(self) -> str:
        return self.helper or self.device


class ArchiveRow(SQLModel, table=True):
    """The figures of some thinned rounds, which `round_archive` packs."""

    __tablename__ = "archives"

    job: str = Field(primary_key=True, foreign_key="jobs.name")
    block: int = Field(primary_key=True)
    packed: bytes


class InheritanceRow(SQLModel, table=True):
    """A device's local tensors for the start of a job, from an earlier job that was deleted."""

    __tablename__ = "inheritances"

    job: str = Field(primary_key=True, foreign_key="jobs.name")
    device: str = Field(primary_key=True, foreign_key="devices.name", index=True)
    start: dict[str, Any] = Field(sa_type=JSON)


class EventRow(SQLModel, table=True):
    """Those with an actor are the audit trail, and stay for ever."""

    __tablename__ = "events"

    id: int | None = Field(default=None, primary_key=True)
    at: float
    kind: str
    message: str
    actor: str | None = Field(default=None, index=True)
    arguments: str | None = None  # of its action, by which a repeat is known
    job: str | None = Field(default=None, index=True)
    round: int | None = None
    device: str | None = Field(default=None, index=True)


class AlertRow(SQLModel, table=True):
    """A job is stalled, or a device is in trouble. Kept only while there is a webhook."""

    __tablename__ = "alerts"

    subject: AlertSubject = Field(primary_key=True, sa_type=String)
    name: str = Field(primary_key=True)
    since: float
    told: bool = False


class WebhookRow(SQLModel, table=True):
    __tablename__ = "webhook"
    ONLY: ClassVar[int] = 1

    id: int = Field(default=ONLY, primary_key=True)
    url_sha256: str = ""
    sent_to: int  # the id of an event
    next_try_at: float = 0
    failures: int = 0  # in a row


class UploadRow(SQLModel, table=True):
    __tablename__ = "uploads"

    assignment: str = Field(primary_key=True, foreign_key="assignments.id")
    sha256: str = Field(primary_key=True)
    length: int = _large()
    offset: int = _large()
    is_checkpoint: bool = False
    segments: int = 0
    created_at: float


class SegmentRow(SQLModel, table=True):
    """An immutable piece of an upload, held in one blob."""

    __tablename__ = "segments"

    assignment: str = Field(primary_key=True, foreign_key="assignments.id")
    sha256: str = Field(primary_key=True)
    offset: int = Field(primary_key=True, sa_type=BigInteger)
    length: int
    store: str
    key: str
