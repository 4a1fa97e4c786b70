"""What orchestration needs of whoever keeps a job's state. No method here decides anything."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Literal, NamedTuple, Protocol, TypeVar

from emberfl_aggregator.decisions import candidates, rounds, stand_ins, waiting
from emberfl_aggregator.decisions.kinds.base import Kind
from emberfl_aggregator.decisions.planning import Costs, Risk
from emberfl_aggregator.decisions.selection import Turns
from emberfl_shared.job_spec import JobSpec

RoundState = Literal["open", "averaging", "closed", "dropped"]
AssignmentState = Literal["working", "silent", "delivered", "failed", "missed"]


class RoundRecord(Protocol):
    number: int
    state: RoundState
    reason: str
    cohort: int
    quorum: int
    deadline: float
    deadline_at: float
    overtime: bool
    typical_work: float | None
    due_from: int  # It waits for work made for this round or an earlier one.
    wanting: bool  # It has seats that no device was available for.
    opened_at: float

    @property
    def kind(self) -> str: ...


class AssignmentRecord(Protocol):
    device: str
    round: int
    state: AssignmentState
    scores_only: bool  # a quarantined device's, which holds no place in the round
    counted_in: int | None  # the round whose model its update goes into
    problem: str | None
    doubt: str | None  # why another device is to stand in for it
    remark: str | None  # why its update is not in the model after all

    @property
    def step(self) -> int: ...

    @property
    def saved_step(self) -> int: ...

    @property
    def work_left(self) -> float | None: ...


A = TypeVar("A", bound=AssignmentRecord)


class Measured(NamedTuple):
    name: str
    record: candidates.Record
    costs: Costs
    risk: Risk


class Fleet(Protocol):
    """The devices that one job may use, as its latest round sees them."""

    def size(self, kind: Kind) -> int: ...

    def work_seconds(self) -> Collection[float | None]:
        """For a whole assignment, by the devices that have been timed."""

    def roster(self) -> Sequence[str] | None:
        """The devices that a reproducible job draws from."""

    def assignable(self, names: Collection[str]) -> Collection[str]: ...

    def online(
        self, order: Callable[[Turns], list[str]], exclude: Collection[str]
    ) -> Iterable[str]:
        """Those that could begin now, or after other jobs' work. It need not be read to the end."""

    def busy(self) -> Mapping[str, float]:
        """Those that hold other jobs' work, each with the time by which that is over."""

    def absent(self, count: int, exclude: Collection[str]) -> Iterable[tuple[str, float]]:
        """Those that were heard last, each with that time."""

    def with_usual_code(self, names: Collection[str]) -> Collection[str]: ...

    def measured(self, names: Sequence[str]) -> Iterable[Measured]: ...

    def quarantined(self, last_asked_by: int) -> Collection[str]:
        """Those that are online, and have been asked for no round after that one."""


class Job(Protocol[A]):
    @property
    def spec(self) -> JobSpec: ...

    @property
    def now(self) -> float: ...

    @property
    def paused_at(self) -> float | None: ...

    @property
    def fleet(self) -> Fleet: ...

    @property
    def round(self) -> RoundRecord:
        """The latest."""

    def add_round(
        self,
        number: int,
        kind: Kind,
        state: rounds.Round,
        typical_work: float | None,
        due_from: int,
    ) -> None: ...

    def load(self) -> rounds.Round:
        """The open round, with any time for which the aggregator was down given back to it."""

    def save(self, state: rounds.Round) -> None: ...

    def shortest_deadline(self) -> float:
        """Of its rounds, apart from that of the first model."""

    def finish(self) -> None: ...

    def assign(self, reasons: Mapping[str, str], *, scores_only: bool = False) -> None:
        """Give these devices work in the latest round."""

    def unfinished(self) -> Sequence[A]:
        """Late work too, and that which only scores."""

    def counted_from(self, number: int) -> Sequence[A]:
        """The updates that are meant for that round's model or a later one."""

    def due(self) -> Iterable[waiting.Work]:
        """The unfinished work that was made for the latest round's `due_from` or earlier."""

    def gone_silent(self) -> Sequence[A]:
        """Work whose device is no longer heard, or no longer gets on."""

    def suspects(self, slower_than: float) -> Sequence[A]:
        """At least the latest round's work that is silent, or needs more seconds than this."""

    def prospect(self, assignment: A) -> stand_ins.Prospect: ...

    def replaced(self, assignment: A, why: str) -> None: ...

    def ended(self, assignment: A) -> None:
        """It may end twice: an update that is not yet part of a model can be withdrawn."""
