"""The [privacy] table of job.toml. Devices get it whole, and refuse one with an unknown key."""

from typing import Annotated

from pydantic import Field, model_validator

from emberfl_shared.fields import Amount, Message
from emberfl_shared.settings_file import Settings

LEAST_COUNT = 3  # With two, either device could take its own update out of the sum.


class Privacy(Settings):
    secure_aggregation: bool = False
    least_count: Annotated[int, Field(ge=2, le=1000)] = LEAST_COUNT  # of updates in any sum
    epsilon: Annotated[float, Field(gt=0, le=1000)] | None = None  # for each device's samples
    delta: Annotated[float, Field(gt=0, le=0.01)] = 1e-5
    clipping_norm: Annotated[float, Field(gt=0, le=1e6)] = 1.0  # of each sample's gradient

    @model_validator(mode="after")
    def _each_key_is_used(self) -> "Privacy":
        for key, owner in (
            ("least_count", "secure_aggregation"),
            ("delta", "epsilon"),
            ("clipping_norm", "epsilon"),
        ):
            is_changed = getattr(self, key) != type(self).model_fields[key].default
            if is_changed and not getattr(self, owner):
                raise ValueError(f"{key} is that of {owner}, which is not set")
        return self


NO_PRIVACY = Privacy()


def protects_nothing(privacy: Privacy) -> bool:
    return privacy == NO_PRIVACY


class Spent(Message):
    epsilon: Amount  # by one device, on this job so far
    exhausted: bool = False  # It can train no more for it.
    in_run: Amount | None = None  # of that, in this run, if it is not the first
