"""job.toml. docs/jobs.md explains each key."""

import json
from typing import Annotated, Literal

from pydantic import (
    Field,
    JsonValue,
    StrictInt,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    field_validator,
    model_validator,
)

from emberfl_shared.durations import Duration
from emberfl_shared.fields import Compression, Name
from emberfl_shared.protocol import Recipe
from emberfl_shared.settings_file import Settings

MAX_PARAMS_BYTES = 256 << 10

Positive = Annotated[int, Field(ge=1, le=10**6)]
Deadline = Annotated[Duration, Field(gt=0)]
Margin = Annotated[float, Field(gt=0, le=1)]
MissCost = Annotated[float, Field(ge=0, le=1e6)]  # in rounds' worth of work
DEFAULT_MARGIN, DEFAULT_MISS_COST = 0.94, 1.35


def _one_message(value: object, handler: ValidatorFunctionWrapHandler) -> object:
    try:
        return handler(value)
    except ValidationError:
        raise ValueError('use "adaptive", "paper", "never" or a number of steps') from None


CheckpointRule = Annotated[
    Literal["adaptive", "paper", "never"] | Annotated[StrictInt, Field(ge=1, le=10**6)],
    WrapValidator(_one_message),
]


class JobSpec(Settings):
    name: Name
    task: Name
    rounds: Positive = 10
    devices_per_round: Positive = 10
    quorum: Positive | None = None
    steps: Positive = 50
    batch_size: Positive = 20
    learning_rate: Annotated[float, Field(gt=0, le=1e6)] = 0.03
    proximal_mu: Annotated[float, Field(ge=0, le=1e6)] = 0.0
    deadline: Deadline = 600.0
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    reproducible: bool = False
    compression: Compression = "lossless"
    checkpoint: CheckpointRule = "adaptive"
    miss_cost: MissCost = DEFAULT_MISS_COST
    checkpoint_cost: Deadline | None = None  # in training time; None is what it measures
    margin: Margin = DEFAULT_MARGIN
    weighting: Literal["samples", "equal"] = "samples"
    evaluation_samples: Annotated[int, Field(ge=0, le=10**9)] = 200
    final_evaluation: bool = True
    keep_models: Annotated[int, Field(ge=2, le=10**6)] = 3
    initial_weights: Annotated[str, Field(min_length=1, max_length=4096)] | None = None
    reinitialize: Annotated[list[str], Field(max_length=100)] = Field(default_factory=list)
    params: dict[str, JsonValue] = Field(default_factory=dict)

    @field_validator("params")
    @classmethod
    def _small_enough(cls, params: dict[str, JsonValue]) -> dict[str, JsonValue]:
        if len(json.dumps(params, allow_nan=False)) > MAX_PARAMS_BYTES:
            raise ValueError("over 256 KiB; put large inputs in the devices' data folders")
        return params

    @model_validator(mode="after")
    def _consistent(self) -> "JobSpec":
        if self.quorum is not None and self.quorum > self.devices_per_round:
            raise ValueError(
                f"quorum ({self.quorum}) is above devices_per_round ({self.devices_per_round}), "
                "so no round could close"
            )
        if self.reproducible and self.quorum not in (None, self.devices_per_round):
            raise ValueError("a reproducible job waits for every device, so it takes no quorum")
        if self.reinitialize and not self.initial_weights:
            raise ValueError("reinitialize names tensors of initial_weights, which is not set")
        return self

    @model_validator(mode="after")
    def _nothing_fell_under_params(self) -> "JobSpec":
        # A line added to the end of the file lands in [params], where it would do nothing.
        for key in self.params.keys() & type(self).model_fields.keys() - self.model_fields_set:
            raise ValueError(
                f"{key!r} is under [params], which only the task reads; move it above that line "
                "(or set it in both places if the task has a parameter of that name)"
            )
        return self

    def recipe(self) -> Recipe:
        return Recipe(**{key: getattr(self, key) for key in Recipe.model_fields})


class JobChange(Settings):
    """What may change while a job runs. It takes effect from the next round."""

    rounds: Positive | None = None
    devices_per_round: Positive | None = None
    quorum: Positive | None = None
    deadline: Deadline | None = None
