"""What is sent to a training process, and comes back. Importing this brings no torch."""

from dataclasses import dataclass, field

from pydantic import Field

from emberfl_aggregator.decisions.labels import Check
from emberfl_aggregator.decisions.merging.summary import Summary
from emberfl_shared.fields import Message
from emberfl_shared.job_spec import JobSpec
from emberfl_shared.privacy_budget import Account
from emberfl_shared.tensors import Tensors
from emberfl_shared.wire.layout import Layout
from emberfl_shared.wire.statistics import Statistics
from emberfl_simulator.scenario import Bad, Training


class Setup(Message):
    job: JobSpec
    training: Training
    fleet_size: int
    statistics: Statistics = Field(default_factory=dict)

    @property
    def source(self) -> str:
        return self.training.source or self.job.task

    def __hash__(self) -> int:
        return hash(self.model_dump_json())


@dataclass(frozen=True)
class First:
    layout: Layout
    model: Tensors  # what rounds average
    builds_frozen: bool  # The task's own frozen tensors are the job's, so no device fetches them.


@dataclass(frozen=True)
class Budgeted:
    """What a device plans its noise from."""

    account: Account
    turns: int


@dataclass(frozen=True)
class Work:
    index: int
    device: str
    number: int
    base: Tensors  # with the device's local tensors, once it has trained them
    bad: Bad | None = None
    budgeted: Budgeted | None = None
    of_steps: Tensors = field(default_factory=dict)  # what its last update left out


@dataclass(frozen=True)
class Trained:
    content: bytes  # safetensors
    summary: Summary
    samples: int
    loss: float | None
    check: Check | None
    local: Tensors
    account: Account | None  # with this work charged
    of_steps: Tensors
    sent_bytes: int | None  # if it was encoded
