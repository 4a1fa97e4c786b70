"""What the planner is told about a device."""

import math
from dataclasses import dataclass

UNMEASURED_BANDWIDTH = 1e6
WRITE_LATENCY, WRITE_BYTES_PER_SECOND = 0.01, 20e6


def write_seconds(checkpoint_bytes: float) -> float:
    """A save is written while training goes on. Its energy and wear are priced as on an SD card."""
    return WRITE_LATENCY + checkpoint_bytes / WRITE_BYTES_PER_SECOND


@dataclass(frozen=True, slots=True)
class Risk:
    fault_rate: float  # per second of work
    downtimes: tuple[float, ...] = (0.0,)  # equally likely seconds from a fault to being back
    restart_seconds: float = 0.0  # from being back to training again
    spool_loss: float = 1.0  # the share of faults that take the local checkpoints with them
    learned: bool = False
    # The work that it rests on.
    own_seconds: float = math.inf
    fleet_seconds: float = math.inf

    @classmethod
    def known(
        cls,
        fault_rate: float,
        downtimes: tuple[float, ...] = (0.0,),
        restart_seconds: float = 0.0,
        spool_loss: float = 1.0,
    ) -> "Risk":
        """Given, not learned. The defaults are Kim & Lee's model."""
        return cls(fault_rate, tuple(downtimes), restart_seconds, spool_loss)


@dataclass(frozen=True, slots=True)
class Costs:
    step_seconds: float | None
    save_seconds: float = 0.0  # for which a save holds training up
    checkpoint_bytes: float = 0.0
    update_bytes: float = 0.0
    bandwidth: float | None = None  # bytes a second, upwards
    battery_percent: float | None = None
    on_mains: bool | None = None
    # Without both, a second of sending is taken to use the energy of a second of training.
    joules_per_step: float | None = None
    joules_per_byte: float | None = None
    write_seconds: float = 0.0  # of a save, behind training: it costs energy and wear, not time
    steps: int | None = None  # in a round, if the job is in epochs and so leaves them to the device

    def seconds_to_send(self, size: float) -> float:
        if self.bandwidth == 0:
            return math.inf
        return size / (self.bandwidth or UNMEASURED_BANDWIDTH)

    @property
    def charge(self) -> float:
        """The percent left, where the mains count as a full battery."""
        return 100.0 if self.on_mains or self.battery_percent is None else self.battery_percent


@dataclass(frozen=True, slots=True)
class Position:
    step: int
    saved_step: int
    uploaded_step: int
    seconds_left: float
    first_round: bool = False  # of its job
