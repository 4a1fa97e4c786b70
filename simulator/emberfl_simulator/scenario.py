"""The settings of one simulated run. docs/simulator.md explains each key."""

from typing import Annotated, Literal

from pydantic import Field, PlainValidator, TypeAdapter, model_validator

from emberfl_shared.fields import Name
from emberfl_shared.job_spec import JobSpec, Positive, count_of
from emberfl_shared.settings_file import Settings
from emberfl_simulator.quantities import (
    Amounts,
    Existing,
    LongTimes,
    Rates,
    Shares,
    Size,
    Times,
    same,
)

MAX_DEVICES = 10**6
GROUP_NAME = "device"
_POSITIVE: TypeAdapter[int] = TypeAdapter(Positive)
Count = Annotated[int, PlainValidator(lambda n: 0 if n == 0 else _POSITIVE.validate_python(n))]
Shape = Annotated[float, Field(ge=0.1, le=20)]


class Faults(Settings):
    """One of `probability`, `every` and `trace`, or none for a device that never fails."""

    probability: Shares | None = None
    every: LongTimes | None = None
    trace: Existing | None = None
    shape: Shape = 1.0
    downtime: Times = same(0)
    downtime_shape: Shape | None = None
    trace_clock: Literal["shared", "own"] = "shared"
    known: bool = False

    @model_validator(mode="after")
    def _one_law(self) -> "Faults":
        laws = [law for law in (self.probability, self.every, self.trace) if law is not None]
        if len(laws) > 1:
            raise ValueError("choose one of probability, every and trace")
        if self.trace and (self.known or self.downtime != same(0) or self.downtime_shape):
            raise ValueError("a trace brings its own downtimes, and its fault rates are learned")
        if self.shape != 1 and self.every is None:
            raise ValueError("shape is that of the law of `every`, which is not set")
        return self


class Battery(Settings):
    watt_hours: Amounts
    charge: Shares = same(1)
    charging_watts: Amounts = same(0)


class Bad(Settings):
    """Devices whose labels are swapped in pairs: the first class with the last, and so inwards."""

    from_round: Positive = 1
    pairs: Positive | None = None
    hides_loss: bool = False


class Group(Settings):
    """Devices that are described together."""

    name: Annotated[Name, Field(max_length=50)] = GROUP_NAME
    count: Count = 1
    step_time: LongTimes
    bandwidth: Rates = same(1.25e6)
    samples: Amounts | None = None
    builds_frozen: bool = False
    checkpoint_time: Times = same(0.2)
    restart_time: Times = same(0)
    spool_loss: Shares = same(0.1)
    watts: Amounts = same(5)
    joules_per_megabyte: Amounts = same(1)
    faults: Faults = Faults()
    battery: Battery | None = None
    bad: Bad | None = None


class Model(Settings):
    size: Size | None = None
    frozen_size: Size | None = None
    ratio: Annotated[float, Field(gt=0, le=10)] | None = None


class Training(Settings):
    data: Existing
    source: str | None = None
    split: Literal["iid", "shards", "dirichlet", "quantity", "folders"] = "iid"
    shards: Positive = 2
    alpha: Annotated[float, Field(ge=0.001, le=1e6)] = 0.5
    evaluation_samples: Annotated[int, Field(ge=0)] = 1000
    target_accuracy: Annotated[float, Field(gt=0, le=1)] | None = None


class Scenario(Settings):
    job: JobSpec
    devices: Annotated[list[Group], Field(min_length=1)]
    model: Model = Model()
    training: Training | None = None
    strict_deadline: bool = False
    drop_at_fault: bool = False
    profiled: bool = False
    timeline_round: Positive = 1

    @property
    def fleet_size(self) -> int:
        return sum(group.count for group in self.devices)

    @model_validator(mode="after")
    def _consistent(self) -> "Scenario":
        if self.fleet_size > MAX_DEVICES:
            raise ValueError(f"a fleet has at most {MAX_DEVICES:,} devices")
        if not self.fleet_size:
            raise ValueError("every group has a count of 0")
        cohort = count_of(self.job.devices_per_round, self.fleet_size)
        needed = cohort if self.job.reproducible else self.job.quorum or 1
        if needed > self.fleet_size:
            raise ValueError(f"a round needs {needed} devices, and there are {self.fleet_size}")
        if self.strict_deadline and (self.job.quorum or self.job.reproducible):
            raise ValueError("with strict_deadline a round never waits, so it has no quorum")
        if self.drop_at_fault and not self.strict_deadline:
            raise ValueError("drop_at_fault goes with strict_deadline")
        if self.training is None and any(group.bad for group in self.devices):
            raise ValueError("bad devices need [training]")
        if self.training and self.training.target_accuracy and not self.training.evaluation_samples:
            raise ValueError("target_accuracy needs evaluation_samples above 0")
        return self

    @model_validator(mode="after")
    def _can_play_its_job(self) -> "Scenario":
        if self.job.only:
            raise ValueError("job.only has no meaning here, as a scenario's job trains")
        if self.job.target:
            raise ValueError("job.target has no meaning here: list only the devices that it names")
        given = [group.samples is not None for group in self.devices if group.count]
        if self.training and any(given):
            raise ValueError("with [training], the split says how many samples each device has")
        if self.job.epochs and not (self.training or all(given)):
            raise ValueError("job.epochs needs `samples` in each group of devices, or [training]")
        return self
