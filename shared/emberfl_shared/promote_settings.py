"""The [promote] table of job.toml. docs/promoting.md explains each key."""

from typing import Annotated, Literal

from pydantic import Field, field_validator, model_validator

from emberfl_shared.fields import DeviceLabel, Label, Name
from emberfl_shared.settings_file import Settings, suggest

# The sign of a better value, for the metrics that emberfl works out itself.
SIGNS = dict.fromkeys(("accuracy", "f1", "precision", "recall", "auc", "r2"), 1)
SIGNS |= dict.fromkeys(("rmse", "mae", "loss"), -1)


class Promote(Settings):
    name: Name | None = None  # None is the job's
    first: Annotated[list[DeviceLabel], Field(max_length=20)] = Field(default_factory=list)
    if_better: Label | None = None
    better: Literal["higher", "lower"] | None = None  # for a metric of the task's own

    @field_validator("first", mode="before")
    @classmethod
    def _one_or_many(cls, labels: object) -> object:
        return [labels] if isinstance(labels, str) else labels

    @field_validator("first")
    @classmethod
    def _none_blank(cls, labels: list[str]) -> list[str]:
        if not all(label.replace(",", "").strip() for label in labels):
            raise ValueError("write a word or KEY=VALUE, such as site=north")
        return labels

    @model_validator(mode="after")
    def _knows_which_way(self) -> "Promote":
        metric = self.if_better
        if metric is None:
            if self.better:
                raise ValueError("better is about the metric of if_better, which is not set")
        elif metric not in SIGNS and not self.better:
            raise ValueError(
                f"if_better: {metric!r} is an unknown metric{suggest(metric, SIGNS)}; use one of "
                f'{", ".join(SIGNS)}, or for a metric of the task\'s own add better = "higher" '
                'or "lower"'
            )
        elif SIGNS.get(metric, self.sign) != self.sign:
            raise ValueError(f"a {self.better} {metric} is worse; leave better out")
        return self

    @property
    def sign(self) -> int:
        if self.better:
            return 1 if self.better == "higher" else -1
        return SIGNS[str(self.if_better)]
