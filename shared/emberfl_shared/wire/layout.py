"""What a job pins about its model: each tensor's name, type, shape and role."""

import hashlib
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field

from emberfl_shared.fields import Count, Label, Message

MAX_TENSORS = 20_000
MAX_MODEL_BYTES = 4 << 30

# A parameter is trained, a buffer changes without gradients, a frozen tensor never changes.
Role = Literal["parameter", "buffer", "frozen", "local"]


@dataclass(frozen=True)
class RoleTraits:
    checkpointed: bool = False  # Steps may change it.
    sent: bool = False  # in each update
    averaged: bool = False  # into each round's model
    kept: bool = False  # from round to round: the job stores it once, apart from the rounds' models
    trained: bool = False  # by gradients, so it may be quantised, and moved by a server optimizer
    local: bool = False  # Each device has its own, which never leaves it.


ROLES: dict[Role, RoleTraits] = {
    "parameter": RoleTraits(checkpointed=True, sent=True, averaged=True, trained=True),
    "buffer": RoleTraits(checkpointed=True, sent=True, averaged=True),
    "frozen": RoleTraits(kept=True),
    "local": RoleTraits(checkpointed=True, local=True),
}


class TensorSpec(Message):
    dtype: Label  # NumPy's name for it, such as float32 or bfloat16
    shape: Annotated[tuple[Count, ...], Field(max_length=16)]
    role: Role
    tied_to: str | None = None  # A second name for that tensor; only the first name travels.

    @property
    def traits(self) -> RoleTraits:
        return ROLES[self.role]


Layout = Mapping[str, TensorSpec]


def having(layout: Layout, wanted: Callable[[RoleTraits], bool]) -> dict[str, TensorSpec]:
    """The tensors whose role is wanted, each under its first name only."""
    roles = {role for role, traits in ROLES.items() if wanted(traits)}
    return {
        name: spec for name, spec in layout.items() if spec.role in roles and spec.tied_to is None
    }


def distinct(layout: Layout) -> dict[str, TensorSpec]:
    return having(layout, lambda _: True)


def checkpointed(layout: Layout) -> dict[str, TensorSpec]:
    return having(layout, lambda role: role.checkpointed)


def sent(layout: Layout) -> dict[str, TensorSpec]:
    return having(layout, lambda role: role.sent)


def averaged(layout: Layout) -> dict[str, TensorSpec]:
    return having(layout, lambda role: role.averaged)


def kept(layout: Layout) -> dict[str, TensorSpec]:
    return having(layout, lambda role: role.kept)


def trained(layout: Layout) -> dict[str, TensorSpec]:
    return having(layout, lambda role: role.trained)


def local(layout: Layout) -> dict[str, TensorSpec]:
    return having(layout, lambda role: role.local)


def layout_sha256(layout: Layout) -> str:
    rows = [
        (name, spec.dtype, spec.shape, spec.role, spec.tied_to)
        for name, spec in sorted(layout.items())
    ]
    return hashlib.sha256(json.dumps(rows).encode()).hexdigest()
