"""What a kind of round has to say: what is asked, what is accepted, and how it closes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol

from emberfl_aggregator.decisions.merging.averaging import Update
from emberfl_aggregator.decisions.merging.merge import Merged, Scratch
from emberfl_aggregator.decisions.merging.summary import Summary
from emberfl_aggregator.decisions.rounds import Rules
from emberfl_shared.job_spec import JobSpec
from emberfl_shared.lazy_tensors import LazyTensors
from emberfl_shared.privacy.masked_sum import Totals
from emberfl_shared.tensors import Tensors
from emberfl_shared.wire.layout import Layout
from emberfl_shared.wire.protocol import AssignmentKind, Result

Decode = Callable[[Iterable[bytes]], Update]


@dataclass(frozen=True)
class FleetFacts:
    size: int  # the devices that the job may use, whether online or not
    typical_work: float | None = None
    late_work: int = 0  # updates that are expected from earlier rounds
    uneven: bool = False


@dataclass(frozen=True)
class Request:
    """The fields of an assignment that depend on the kind of its round."""

    evaluation_samples: int | None = 0
    label_check_samples: int = 0


class Differences(Protocol):
    def save(self, job: str, model: str, base: str, content: bytes) -> None: ...


class Models(Protocol):
    """Immutable models, by job and hash."""

    @property
    def differences(self) -> Differences: ...

    @property
    def layout(self) -> Callable[[str, str], Layout]: ...

    def load(self, job: str, sha256: str) -> Tensors: ...

    def read(self, job: str, sha256: str) -> Tensors: ...

    def save(self, job: str, tensors: Tensors) -> str: ...

    def save_next(self, job: str, tensors: Tensors, base: str | None) -> str: ...

    def open(self, job: str, sha256: str) -> tuple[LazyTensors, dict[str, str]]: ...

    def open_base(self, sha256: str) -> LazyTensors: ...

    def save_base(self, tensors: LazyTensors) -> str: ...

    def save_lazily(self, job: str, tensors: LazyTensors) -> str: ...

    def save_layout(self, job: str, layout: Layout) -> str: ...


class JobRecord(Protocol):
    name: str
    initial: str | None
    initial_base: str | None
    statistics: dict[str, Any] | None
    provided: list[str]
    layout_sha256: str | None
    optimizer: str | None
    typical_norm: float | None


@dataclass(frozen=True)
class Inputs:
    """What a round starts from."""

    spec: JobSpec
    job: JobRecord
    base_model: str | None
    models: Models
    scratch: Scratch
    hold: Callable[[Update], Update] = iter  # may keep a screened update for `close`
    # Given a round's own mean and its samples. It may raise, to be asked again later.
    with_peers: Callable[[Merged, int], Merged] = lambda merged, _: merged


@dataclass(frozen=True)
class Delivery:
    result: Result
    staleness: int  # rounds since the one that it was made for
    base_model: str | None  # of that round
    summary: Summary | None
    read: Callable[[Decode], Update]  # its upload
    device: str = ""


@dataclass(frozen=True)
class Outcome:
    model: str | None = None
    job_fields: Mapping[str, object] = field(default_factory=dict)  # to be set with it
    merged: Merged | None = None
    notice: str | None = None  # for the operator


class Kind(ABC):
    name: ClassVar[AssignmentKind]
    title: ClassVar[str | None] = None  # what people are shown in place of its number
    # Its devices take steps, so that there are turns, stand-ins, late work and energy to count.
    trains: ClassVar[bool] = False
    sends_tensors: ClassVar[bool] = False
    asks_everyone: ClassVar[bool] = False  # quarantined devices too, and those that keep failing
    pins_code: ClassVar[bool] = False  # Its device's version of the task becomes the job's.

    @abstractmethod
    def rules(self, spec: JobSpec, fleet: FleetFacts) -> Rules: ...

    def is_masked(self, spec: JobSpec) -> bool:
        """The round that pins the code makes the first model, from the seed and not from data."""
        return spec.masked and not self.pins_code

    def request(self, spec: JobSpec) -> Request:
        return Request()

    def least_results(self, spec: JobSpec) -> int:
        """With fewer it cannot close, even at the operator's word."""
        return 0

    def screen(
        self, inputs: Inputs, result: Result, upload: Iterable[bytes]
    ) -> Summary | str | None:
        """The fault in a device's tensors, in words, or else what `close` needs to know of them."""
        return None

    def close(self, inputs: Inputs, deliveries: Sequence[Delivery]) -> Outcome:
        """It may run again after a crash, and must then give the same outcome."""
        return Outcome()

    def close_sum(self, inputs: Inputs, totals: Totals) -> Outcome:
        """In place of `close`, in a masked round. It may raise SpoiledSumError."""
        return Outcome()
