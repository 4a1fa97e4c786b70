"""The kinds of round that this agent can do. Importing this brings no torch.

Each is done by `run` in the module of its name in `trainer/kinds/`.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class RoundKind:
    """What the daemon needs to know of it."""

    uses_gpu: bool = False
    trains: bool = False  # So its result is worth holding on to, and tells of the training data.


KINDS = {
    "describe": RoundKind(),
    "initialize": RoundKind(),
    "train": RoundKind(uses_gpu=True, trains=True),
    "evaluate": RoundKind(uses_gpu=True),
}
