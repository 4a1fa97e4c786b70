"""What protects a job, as the operator's API gives it."""

from pydantic import Field

from emberfl_shared.fields import Message


class PrivacyView(Message):
    secure_aggregation: bool
    least_count: int | None = None  # of the devices in any sum that is unmasked
    key_holders: list[str] = Field(default_factory=list)
    awaited_key_holders: list[str] = Field(default_factory=list)  # for the round to close
    epsilon: float | None = None  # each device's budget
    epsilon_spent: float | None = None  # the most that any device has spent on the job
    epsilon_spent_in_run: float | None = None  # of a repeating job, whose budget is for one run
    delta: float | None = None
    accuracy_noise: float | None = None  # the standard deviation of that in the latest score
    switched_off: list[str] = Field(default_factory=list)  # defaults that need one device's figures
