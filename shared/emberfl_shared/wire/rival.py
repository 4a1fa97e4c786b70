"""The promoted model, which a gate has devices score beside the job's new one."""

from pydantic import JsonValue

from emberfl_shared.fields import Message, Sha256
from emberfl_shared.wire.statistics import Statistics

SCORES_RIVAL = "evaluate.rival"  # the capability


class Rival(Message):
    """Another job may have made it, so it comes with that job's set-up of the task."""

    model: Sha256  # the changing tensors; the frozen ones are the assignment's
    layout_sha256: Sha256
    params: dict[str, JsonValue]
    statistics: Statistics
