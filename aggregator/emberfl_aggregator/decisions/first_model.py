"""A job's first model: the operator's initial weights, and a device's seeded ones for the rest."""

from collections.abc import Collection, Iterable, Mapping
from fnmatch import fnmatchcase

from pydantic import Field

from emberfl_aggregator.decisions.merging.screening import fault_in_seeded
from emberfl_shared import class_rows
from emberfl_shared.errors import EmberError
from emberfl_shared.fields import Message
from emberfl_shared.lazy_tensors import LazyTensor, LazyTensors, lazy
from emberfl_shared.settings_file import suggest
from emberfl_shared.tensors import Array, Tensors, dtype_named, is_float, layout_bytes
from emberfl_shared.wire.layout import (
    MAX_MODEL_BYTES,
    Layout,
    TensorSpec,
    averaged,
    distinct,
    kept,
)

_ORIGIN = "origin"


class Origin(Message):
    """What a job's stored initial weights say of the model that they came from."""

    classes: list[str] | None = None
    frozen: dict[str, TensorSpec] = Field(default_factory=dict)  # They stay in that model's base.
    trained_on: str | None = None  # the hash of a base that their file left out

    def as_metadata(self) -> dict[str, str]:
        return {_ORIGIN: self.model_dump_json()}

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, str]) -> "Origin":
        return cls.model_validate_json(metadata.get(_ORIGIN, "{}"))


def fault_in_layout(layout: Layout) -> str | None:
    for name, spec in layout.items():
        if spec.tied_to is not None:
            first = layout.get(spec.tied_to)
            if first is None or first.tied_to is not None:
                return f"tensor {name!r} is tied to one that the model lacks"
    if layout_bytes(layout) > MAX_MODEL_BYTES:
        return f"the model is over the limit of {MAX_MODEL_BYTES >> 30} GiB"
    return None if averaged(layout) else "the model has no tensor to train"


def expected_from_device(
    layout: Layout, provided: Collection[str], *, frozen_stays: bool = False
) -> dict[str, TensorSpec]:
    unsent = {*provided, *(kept(layout) if frozen_stays else ())}
    return {name: spec for name, spec in distinct(layout).items() if name not in unsent}


def remaining(names: Iterable[str], patterns: list[str]) -> list[str]:
    """Without those that `reinitialize` names."""
    given, dropped = sorted(names), set()
    for pattern in patterns:
        matches = [name for name in given if fnmatchcase(name, pattern)]
        if not matches:
            hint = suggest(pattern, given)
            raise EmberError(
                f"reinitialize: {pattern!r} matches no tensor of initial_weights{hint}"
            )
        dropped.update(matches)
    return [name for name in given if name not in dropped]


def require_numbers(initial: LazyTensors) -> None:
    blocks = ((name, block) for name, tensor in initial.items() for block in tensor.blocks())
    if fault := fault_in_seeded(blocks):
        raise EmberError(f"initial_weights: {fault}")


def fitted(
    layout: Layout, initial: LazyTensors, before: class_rows.Names, after: class_rows.Names
) -> tuple[dict[str, LazyTensor], str | None]:
    """As the model with the classes `after` needs them, and what was done to its head.

    Raises EmberError if `initial` belongs to another model, as dropping it would go unseen.
    """
    shapes = {name: tensor.shape for name, tensor in initial.items()}
    rows, tensors = class_rows.row_map(shapes, layout, before, after), {}
    for name, given in initial.items():
        if name not in layout:
            raise EmberError(
                f"initial_weights has a tensor {name!r} that the task's model lacks"
                f"{suggest(name, layout)}; to leave it out, list it under reinitialize"
            )
        spec, wanted = layout[name], dtype_named(layout[name].dtype)
        tensor = lazy(rows.apply(name, given.load())) if name in rows.sources else given
        convertible = given.dtype == wanted or (is_float(given.dtype) and is_float(wanted))
        if tensor.shape != spec.shape or not convertible:
            raise EmberError(
                f"tensor {name!r} is {given.dtype} {list(given.shape)} in initial_weights but "
                f"{spec.dtype} {list(spec.shape)} in the task's model; "
                "to start it afresh, list it under reinitialize"
            )
        tensors[spec.tied_to or name] = tensor.astype(wanted)
    return tensors, rows.story


def without(initial: Tensors, patterns: list[str]) -> Tensors:
    """Leave out what `reinitialize` names."""
    tensors = {name: initial[name] for name in remaining(initial, patterns)}
    require_numbers({name: lazy(array) for name, array in tensors.items()})
    return tensors


def combine(
    layout: Layout,
    seeded: Tensors,
    initial: Mapping[str, Array],
    before: class_rows.Names = None,
    after: class_rows.Names = None,
) -> Tensors:
    """The whole first model, in memory."""
    given = {name: lazy(array) for name, array in initial.items()}
    tensors, _ = fitted(layout, given, before, after)
    return seeded | {name: tensor.load() for name, tensor in tensors.items()}
