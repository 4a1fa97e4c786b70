"""What a run gives. `emberfl simulate --json` prints these."""

from dataclasses import dataclass, fields

from pydantic import Field, JsonValue

from emberfl_shared.fields import Message
from emberfl_shared.views import Participation
from emberfl_shared.views.scores import Scores
from emberfl_shared.views.timeline import Timeline

CALIBRATION_BINS = 10


@dataclass(slots=True)
class Cost:
    steps: int = 0  # run, redone ones included
    wasted_steps: int = 0  # erased by faults
    faults: int = 0
    checkpoints: int = 0
    checkpoint_uploads: int = 0
    checkpoint_bytes: float = 0  # uploaded, and so a part of `bytes_up`
    bytes_up: float = 0
    bytes_down: float = 0
    joules: float = 0

    def add(self, other: "Cost") -> None:
        for name in _COST_FIELDS:
            setattr(self, name, getattr(self, name) + getattr(other, name))


_COST_FIELDS = [field.name for field in fields(Cost)]


@dataclass(slots=True)
class Forecasts:
    """The assignments whose first predicted miss probability fell in one tenth of the range."""

    count: int = 0
    predicted: float = 0  # misses, in all
    missed: int = 0


class RoundResult(Message):
    number: int
    start: float
    seconds: float
    delivered: list[str]
    failed: list[str]  # not in by its close
    late: dict[str, int] = Field(default_factory=dict)  # the round that each was made for
    empty_places: int = 0  # updates short of the cohort
    quarantined: dict[str, str] = Field(default_factory=dict)  # why
    cost: Cost
    loss: float | None = None
    metrics: dict[str, float] = Field(default_factory=dict)


class RunResult(Message):
    settings: dict[str, JsonValue] = Field(default_factory=dict)
    seed: int
    stalled: str | None  # why the job could not go on, if it could not
    seconds: float
    assignments: int
    failed: int
    late: int  # of the failed, those that counted in a later round
    empty_places: int
    participation: Participation
    reached_target: bool | None = None
    epsilon_spent: float | None = None  # on training, by the device that spent most
    cost: Cost
    metrics: dict[str, float] = Field(default_factory=dict)  # of the last model, on all test data
    evaluation: Scores | None = None  # the same in full, and for each data folder
    model_sha256: str | None = None  # of its changing tensors, as `emberfl job show` gives it
    rounds: list[RoundResult]
    calibration: list[Forecasts]
    timeline: Timeline | None
