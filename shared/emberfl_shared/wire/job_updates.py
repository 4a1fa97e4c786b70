"""What has become of a device's updates in one job. Only a device that keeps state for it asks."""

from pydantic import Field

from emberfl_shared.fields import Message, Name, Sha256


class AcceptedUpdate(Message):
    job: Name
    assignment: Name
    sha256: Sha256


class JobStart(Message):
    """Which of a device's states goes with one round's model."""

    # Its latest update in that model. It may be of the job that this one began from.
    accepted: AcceptedUpdate | None = None
    reinitialize: list[str] = Field(default_factory=list)  # tensors that do not carry over from it
    classes: list[str] | None = None  # of that other job, whose rows follow their names
    personalised: bool = False  # The model was trained beside local tensors, so it needs some.


class JobUpdates(Message):
    """A job that is gone has none."""

    start: JobStart = JobStart()
    kept: list[AcceptedUpdate] = Field(default_factory=list)  # Their states may yet be asked for.
    undecided: list[Name] = Field(default_factory=list)  # assignments whose updates may yet count
    over: bool = False  # The job will never train again.
