"""job.toml. docs/jobs.md explains each key."""

import json
import re
from typing import Annotated, Any, Literal

from pydantic import (
    BeforeValidator,
    Field,
    JsonValue,
    SerializerFunctionWrapHandler,
    StrictInt,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    field_validator,
    model_serializer,
    model_validator,
)

from emberfl_shared.cron import Every
from emberfl_shared.durations import Duration
from emberfl_shared.fields import Compression, DeviceLabel, Name
from emberfl_shared.promote_settings import Promote
from emberfl_shared.settings_file import Settings
from emberfl_shared.wire.privacy import NO_PRIVACY, Privacy, protects_nothing
from emberfl_shared.wire.protocol import Recipe

MAX_PARAMS_BYTES = 256 << 10

Deadline = Annotated[Duration, Field(gt=0)]
Margin = Annotated[float, Field(gt=0, le=1)]
MissCost = Annotated[float, Field(ge=0, le=1e6)]  # in rounds' worth of work
DEFAULT_MARGIN, DEFAULT_MISS_COST = 0.94, 1.35
UNMEASURED_DEADLINE = 600.0  # of "auto", until a device has been timed
DEFAULT_LATE_ROUNDS = 8
MOST_SPARSE_MOMENTUM = 0.5


def _or_say(advice: str) -> WrapValidator:
    """One message in place of one for each member of a union."""

    def validate(value: object, handler: ValidatorFunctionWrapHandler) -> object:
        try:
            return handler(value)
        except ValidationError as error:
            own = [e["msg"] for e in error.errors() if e["type"] == "value_error"]
            raise ValueError(own[0].removeprefix("Value error, ") if own else advice) from None

    return WrapValidator(validate)


def _ungroup(value: object) -> object:
    """1,000 and 1 000 are a thousand. So is 1.000 to some, which must not be read as one."""
    if not isinstance(value, str) or not re.fullmatch(r"\d{1,3}([,.\s']\d{3})+", value.strip()):
        return value
    if "." in value:
        raise ValueError(f"write {value.strip()} without the point")
    return re.sub(r"\D", "", value)


_ANY_CASE = BeforeValidator(lambda word: word.strip().lower() if isinstance(word, str) else word)
_Positive = Annotated[int, Field(ge=1, le=10**6), BeforeValidator(_ungroup)]
Positive = Annotated[_Positive, _or_say("use a whole number from 1 to a million")]
CheckpointRule = Annotated[
    Literal["adaptive", "paper", "never"] | Annotated[StrictInt, Field(ge=1, le=10**6)],
    _ANY_CASE,
    _or_say('use "adaptive", "paper", "never" or a number of steps'),
]
CountOrShare = Annotated[
    _Positive | Annotated[str, Field(pattern=r"^(100|[1-9][0-9]?(\.[0-9]+)?|0\.[0-9]*[1-9]) ?%$")],
    _or_say('use a number of devices from 1 to a million, or a share such as "60%"'),
]
Spares = Annotated[
    Literal[0] | CountOrShare,
    _or_say('use a number of devices from 0 to a million, or a share such as "30%"'),
]
RoundDeadline = Annotated[
    Literal["auto"] | Deadline,
    _ANY_CASE,
    _or_say('use "auto", or a length of time above 0 such as "10m"'),
]


def count_of(amount: int | str, whole: int) -> int:
    """A share is rounded to the nearest device, and is at least one."""
    if isinstance(amount, int):
        return amount
    return max(1, int(float(amount.removesuffix("%")) * whole / 100 + 0.5))


def _later(default: object) -> Any:
    """Left out unless set, as a client of 0.1.0 cannot read a job with a key that is new to it."""
    return Field(default, exclude_if=lambda value: value == default)


class JobSpec(Settings):
    name: Name
    task: Name
    task_version: Annotated[DeviceLabel, Field(coerce_numbers_to_str=True)] | None = _later(None)
    rounds: Positive = 10
    every: Every | None = _later(None)  # train `rounds` more each time
    devices_per_round: CountOrShare = 10
    quorum: Positive | None = None
    steps: Positive = 50
    epochs: Positive | None = _later(None)
    batch_size: Positive = 20
    accumulate: Positive = _later(1)  # batches to each step
    max_grad_norm: Annotated[float, Field(gt=0, le=1e6)] | None = _later(None)
    learning_rate: Annotated[float, Field(gt=0, le=1e6)] = 0.03
    proximal_mu: Annotated[float, Field(ge=0, le=1e6)] = 0.0
    deadline: RoundDeadline = "auto"
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    reproducible: bool = False
    compression: Compression = "lossless"
    checkpoint: CheckpointRule = "adaptive"
    miss_cost: MissCost = DEFAULT_MISS_COST
    checkpoint_cost: Deadline | None = None  # in training time; None is what it measures
    margin: Margin = DEFAULT_MARGIN
    target: Annotated[list[DeviceLabel], Field(max_length=20)] = Field(default_factory=list)
    # Where these are None the default depends on `reproducible`; the properties below give it.
    selection: Name | None = None
    replacement: Literal["early", "fedfm", "none"] | None = None
    late_rounds: Annotated[int, Field(ge=0, le=100)] | None = None
    quarantine: bool | None = None
    over_select: Spares | None = None  # None leaves it to the fleet's measured speeds
    close_at: CountOrShare | None = None
    weighting: Literal["samples", "equal"] = "samples"
    guard: bool = True
    averaging: Name = "mean"
    trim: Annotated[float, Field(gt=0, lt=0.5)] = 0.2
    bad_devices: Positive = 1
    server_optimizer: Literal["none", "fedavgm", "fedadam", "fedyogi"] = "none"
    server_learning_rate: Annotated[float, Field(gt=0, le=100)] | None = None
    server_momentum: Annotated[float, Field(ge=0, lt=1)] = 0.9
    evaluation_samples: Annotated[int, Field(ge=0, le=10**9)] = 200
    final_evaluation: bool = True
    keep_models: Annotated[int, Field(ge=2, le=10**6)] = 3
    initial_weights: Annotated[str, Field(min_length=1, max_length=4096)] | None = None
    reinitialize: Annotated[list[str], Field(max_length=100)] = Field(default_factory=list)
    statistics: bool | Literal["afresh"] = _later(False)
    only: Literal["describe", "evaluate"] | None = _later(None)  # `emberfl data` and `evaluate`
    local_rounds: Annotated[int, Field(ge=1, le=100)] = _later(1)  # at a site, for each round
    offline_rounds: Annotated[int, Field(ge=0, le=1000)] = _later(10)  # at a site that is cut off
    privacy: Privacy = _later(NO_PRIVACY)
    promote: Promote | None = _later(None)
    params: dict[str, JsonValue] = Field(default_factory=dict)

    @field_validator("target", mode="before")
    @classmethod
    def _one_or_many(cls, target: object) -> object:
        return [target] if isinstance(target, str) else target

    @field_validator("params")
    @classmethod
    def _small_enough(cls, params: dict[str, JsonValue]) -> dict[str, JsonValue]:
        if len(json.dumps(params, allow_nan=False)) > MAX_PARAMS_BYTES:
            raise ValueError("over 256 KiB; put large inputs in the devices' data folders")
        return params

    @property
    def selection_rule(self) -> str:
        return self.selection or ("random" if self.reproducible else "balanced")

    @property
    def replacement_rule(self) -> str:
        return self.replacement or ("none" if self.reproducible else "early")

    @property
    def most_staleness(self) -> int:
        if self.late_rounds is not None:
            return self.late_rounds
        is_prompt = self.reproducible or self.masked or self.replacement == "fedfm"
        return 0 if is_prompt else DEFAULT_LATE_ROUNDS

    @property
    def masked(self) -> bool:
        return self.privacy.secure_aggregation

    @property
    def dense_updates(self) -> bool:
        """The median of a value that most updates leave out is no change at all."""
        return self.compression == "sparse" and self.averaging not in ("mean", "multi_krum")

    @property
    def why_not_sparse(self) -> str | None:
        """These would cost several points of accuracy."""
        if self.privacy.epsilon:
            return "it would send the noise of epsilon, and hold back what was learned"
        if self.server_optimizer == "fedavgm" and self.server_momentum > MOST_SPARSE_MOMENTUM:
            return f"fedavgm would overshoot with a server_momentum above {MOST_SPARSE_MOMENTUM}"
        return None

    @property
    def is_gated(self) -> bool:
        return bool(self.promote and self.promote.if_better)

    @property
    def quarantines(self) -> bool:
        if self.quarantine is not None:
            return self.quarantine
        return not self.reproducible and protects_nothing(self.privacy)

    @property
    def switched_off(self) -> list[str]:
        """The defaults that need one device's figures, which [privacy] hides."""
        if protects_nothing(self.privacy):
            return []
        guard = ["the guard"] * self.masked  # It can judge a noised update.
        return [*guard, "quarantine", "scores by device", "selection by loss"]

    @property
    def least_updates(self) -> int:
        if self.masked:
            return self.privacy.least_count
        # Krum withstands f bad updates only among more than 2f + 2.
        return 2 * self.bad_devices + 3 if self.averaging == "multi_krum" else 1

    @property
    def why_least_updates(self) -> str:
        need = f"needs {self.least_updates} updates a round"
        if self.masked:
            return f"secure_aggregation {need} to hide each in their sum (least_count)"
        return f"multi_krum {need} to withstand {self.bad_devices} bad"

    @property
    def deadline_seconds(self) -> float:
        return UNMEASURED_DEADLINE if self.deadline == "auto" else self.deadline

    def with_deadline(self, seconds: float) -> "JobSpec":
        return self.model_copy(update={"deadline": seconds})

    def fault_with_cohort(self, cohort: int) -> str | None:
        close_at = count_of(self.close_at or cohort, cohort)
        if max(self.quorum or 0, close_at) > cohort:
            key, value = ("close_at", close_at) if close_at > cohort else ("quorum", self.quorum)
            return f"{key} ({value}) is above devices_per_round ({cohort}), so no round reaches it"
        if self.quorum and self.quorum > close_at:
            return f"quorum ({self.quorum}) is above close_at ({close_at})"
        if (fewest := self.quorum or close_at) < self.least_updates:
            return f"{self.why_least_updates}, and a round could close with {fewest}"
        if self.averaging == "trimmed_mean" and self.trim * close_at < 1:
            return (
                f"trim ({self.trim}) cuts nothing from {close_at} updates; raise it, or use median"
            )
        if self.reproducible and self.quorum not in (None, cohort):
            return "a reproducible job waits for every device, so it takes no quorum"
        return None

    @model_validator(mode="after")
    def _fits_its_privacy(self) -> "JobSpec":
        if self.quarantine and not protects_nothing(self.privacy):
            raise ValueError("quarantine needs each device's label checks, which [privacy] hides")
        inherits = self.statistics is True and self.initial_weights
        pools = self.only == "describe" or (self.statistics and not inherits)
        if self.privacy.epsilon and pools:
            raise ValueError(
                "pooled statistics are not noised, so epsilon cannot cover them; put the figures "
                "that the task needs under [params], as `emberfl job init --from-fleet` does"
            )
        if not self.masked:
            return self
        if "guard" not in self.model_fields_set:
            object.__setattr__(self, "guard", False)
        for setting, is_set, needs in (
            ("guard", self.guard, "update"),
            (f'averaging = "{self.averaging}"', self.averaging != "mean", "update"),
            (f'compression = "{self.compression}"', self.compression != "lossless", "update"),
            ("late_rounds", self.late_rounds, "update"),
            ('selection = "fedfm"', self.selection == "fedfm", "number of samples"),
        ):
            if is_set:
                raise ValueError(
                    f"{setting} needs each device's {needs}, which secure_aggregation hides; "
                    "leave one of them out"
                )
        return self

    @model_validator(mode="after")
    def _consistent(self) -> "JobSpec":
        cohort = self.devices_per_round
        if isinstance(cohort, int) and (fault := self.fault_with_cohort(cohort)):
            raise ValueError(fault)
        timed = {
            "selection": self.selection_rule != "random",
            "replacement": self.replacement_rule != "none",
            "late_rounds": self.most_staleness,
            "quarantine": self.quarantines,
            "close_at": self.close_at,
            "over_select": self.over_select,
        }
        if self.reproducible and (keys := [key for key, is_set in timed.items() if is_set]):
            raise ValueError(f"a reproducible job has a fixed cohort, so leave out {keys[0]}")
        for key, owner, is_unused in (
            ("server_learning_rate", "a server_optimizer", self.server_optimizer == "none"),
            ("server_momentum", "a server_optimizer", self.server_optimizer == "none"),
            ("trim", "trimmed_mean", self.averaging in ("mean", "median", "multi_krum")),
            ("bad_devices", "multi_krum", self.averaging in ("mean", "median", "trimmed_mean")),
        ):
            if is_unused and getattr(self, key) != type(self).model_fields[key].default:
                raise ValueError(f"{key} is that of {owner}, which is not set")
        if self.compression == "sparse" and (why := self.why_not_sparse):
            raise ValueError(f'compression = "sparse" cannot work here, as {why}; use "int8"')
        if self.reinitialize and not self.initial_weights:
            raise ValueError("reinitialize names tensors of initial_weights, which is not set")
        return self

    @model_validator(mode="after")
    def _has_one_program(self) -> "JobSpec":
        if self.epochs and "steps" in self.model_fields_set:
            raise ValueError(
                "steps and epochs both say how long a device trains in a round; leave one out"
            )
        if self.every and self.only:
            raise ValueError("every repeats training, which a job with `only` does none of")
        return self

    @model_validator(mode="after")
    def _can_promote(self) -> "JobSpec":
        if self.promote and self.only:
            raise ValueError("a job with `only` trains no model, so it has none to promote")
        if self.is_gated and not self.final_evaluation:
            raise ValueError("if_better goes by the final_evaluation, which is switched off")
        if self.is_gated and self.privacy.epsilon:
            raise ValueError(
                "if_better needs exact scores of two models, and under epsilon a device gives one "
                "noised score; leave if_better out, and every run is promoted"
            )
        return self

    @model_validator(mode="after")
    def _nothing_fell_under_params(self) -> "JobSpec":
        # A line added to the end of the file lands in [params], where it would do nothing.
        # A task that was written before a key was added may have a parameter of that name.
        first = {key for key, field in type(self).model_fields.items() if not field.exclude_if}
        if self.params.get("secure_aggregation") is True and not self.masked:
            raise ValueError("'secure_aggregation' is under [params]; move it under [privacy]")
        for key in self.params.keys() & first - self.model_fields_set:
            raise ValueError(
                f"{key!r} is under [params], which only the task reads; move it above that line "
                "(or set it in both places if the task has a parameter of that name)"
            )
        return self

    def strays_in_params(self) -> list[str]:
        """They cannot be refused, as a task may have a parameter of that name."""
        unset = {
            "epsilon": not self.privacy.epsilon
            and "adds no privacy; for that, put it under [privacy]",
            "every": not self.every and "repeats nothing; for that, move it above [params]",
        }
        return [
            f"{key!r} is under [params], which only the task reads. It {effect}."
            for key, effect in unset.items()
            if effect and key in self.params
        ]

    # With a return type, the API's description would lose the job's keys.
    @model_serializer(mode="wrap")
    def _steps_or_epochs(self, dump: SerializerFunctionWrapHandler):  # type: ignore[no-untyped-def]
        return {
            key: value for key, value in dump(self).items() if key != "steps" or not self.epochs
        }

    def recipe(self) -> Recipe:
        return Recipe(**{key: getattr(self, key) for key in Recipe.model_fields})


class JobChange(Settings):
    """What may change while a job runs. It takes effect from the next round."""

    rounds: Positive | None = None
    devices_per_round: CountOrShare | None = None
    quorum: Positive | None = None
    deadline: RoundDeadline | None = None
    every: Every | None = _later(None)
