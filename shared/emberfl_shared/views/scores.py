"""A model's scores, as the operator's API gives them."""

from pydantic import Field

from emberfl_shared.fields import Message
from emberfl_shared.wire.confusion import Confusion

MAX_DEVICES = 1000
MAX_SHOWN_CELLS = 2500
# What ranks devices, in order of choice, and the sign of a better value.
RANKING = {"accuracy": 1, "auc": 1, "rmse": -1, "mae": -1, "loss": -1}


class DeviceScore(Message):
    samples: int
    metrics: dict[str, float]
    devices: int = Field(1, exclude_if=lambda count: count == 1)  # that a site's score rests on


class WorstSite(Message):
    device: str
    metric: str  # by which the devices are ranked
    value: float


class Scores(Message):
    round: int  # whose model was scored
    samples: int
    metrics: dict[str, float]  # over all the samples of all the scored devices
    withheld: dict[str, str] = Field(default_factory=dict)  # why a metric has no such figure
    devices: dict[str, DeviceScore]  # of more than MAX_DEVICES, the worst
    device_count: int = 0
    worst: WorstSite | None = None
    missing: list[str]  # the job's other devices, up to MAX_DEVICES
    missing_count: int = 0
    confusion: Confusion | None = None  # of more than MAX_SHOWN_CELLS cells, the fullest
    confusion_cells: int = 0  # that are not empty
    classes: list[str] | None = None  # the names of its class numbers, if the job has them
