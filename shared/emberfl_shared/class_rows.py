"""Carries what a head has learned over to a model with other classes. A class is a row."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from emberfl_shared.errors import EmberError
from emberfl_shared.statistics import fleet_params
from emberfl_shared.tensors import Array
from emberfl_shared.wire.layout import Layout
from emberfl_shared.wire.statistics import Column

CLASSES = "classes"  # the key in a job's [params]
BUILT_IN_HEAD = "fc"
_MOST_NAMED = 10

Names = Sequence[str] | None
Shapes = Mapping[str, tuple[int, ...]]


@dataclass(frozen=True)
class RowMap:
    sources: Mapping[str, Sequence[int | None]]  # by tensor, the earlier row behind each new one
    story: str | None = None  # for the operator

    def apply(self, name: str, tensor: Array) -> Array:
        """A new row is the mean of those kept, so its class wins nothing until it is trained."""
        if name not in self.sources:
            return tensor
        kept = tensor[[row for row in self.sources[name] if row is not None]]
        mean = kept.astype(np.float64).mean(axis=0, keepdims=True).astype(tensor.dtype)
        rows = [len(tensor) if row is None else row for row in self.sources[name]]
        return np.concatenate([tensor, mean])[rows]


def names_in(
    task: str, params: Mapping[str, Any], statistics: Mapping[str, Any] | None
) -> list[str] | None:
    """A job's classes, in the order of its head's rows, if it names them."""
    columns = {name: Column.model_validate(column) for name, column in (statistics or {}).items()}
    of_head = next((column.classes for column in columns.values() if column.of_head), None)
    filled = params if CLASSES in params else fleet_params.completed(task, params, columns)
    listed = filled.get(CLASSES, of_head)
    if not isinstance(listed, list) or not all(isinstance(name, str | int) for name in listed):
        return None
    names = [str(name) for name in listed]
    return names if names and len(set(names)) == len(names) else None


def with_head(statistics: Mapping[str, Any], name: str | None) -> dict[str, Any]:
    """Marks the one whose classes are the head's rows. Another job may have marked another."""
    return {
        key: {field: value for field, value in column.items() if field != "of_head"}
        | ({"of_head": True} if key == name else {})
        for key, column in statistics.items()
    }


def row_map(earlier: Shapes, layout: Layout, before: Names, after: Names) -> RowMap:
    """For the tensors of these shapes, whose classes were `before`. Others are left as they are."""
    rows = {
        name: (shape[0], spec.shape[0])
        for name, shape in earlier.items()
        if (spec := layout.get(name)) and "float" in spec.dtype
        if shape and spec.shape and shape[0] and shape[1:] == spec.shape[1:]
    }
    if before and after:
        heads = [name for name, counts in rows.items() if counts == (len(before), len(after))]
        return _by_name(heads, before, after)
    grown = {name: (old, new) for name, (old, new) in rows.items() if old < new}
    if not grown:
        return RowMap({})
    if after:
        raise EmberError(
            f"tensor {min(grown)!r} has fewer rows in initial_weights, which does not say what "
            'their classes are; use initial_weights = "job:NAME" or a new export of that job, '
            "or list the tensor under reinitialize to start it afresh"
        )
    return RowMap(
        {name: [*range(old), *[None] * (new - old)] for name, (old, new) in grown.items()},
        f"new rows were added after those of initial_weights in {_listed(list(grown))}; "
        f"to match rows by name, list the {CLASSES} under [params]",
    )


def _by_name(heads: list[str], before: Sequence[str], after: Sequence[str]) -> RowMap:
    old_row = {name: row for row, name in enumerate(before)}
    if list(before) == list(after):
        return RowMap({})
    if not heads:
        return RowMap({}, "initial_weights has other classes, and no tensor with a row for each")
    if old_row.keys().isdisjoint(after):
        if len(before) == len(after):
            return RowMap({}, "every class has a new name, so the head's rows keep their order")
        raise EmberError(
            f"none of the classes of initial_weights ({_listed(before)}) is among the job's; "
            f"to start afresh, list {_listed(heads)} under reinitialize"
        )
    if len(before) == len(after):
        heads = _only_head(heads)
    story = f"the rows of {_listed(heads)} follow their classes' names"
    if added := [name for name in after if name not in old_row]:
        story += f"; new: {_listed(added)}"
    if dropped := sorted(old_row.keys() - set(after)):
        story += f"; dropped: {_listed(dropped)}"
    return RowMap(dict.fromkeys(heads, tuple(map(old_row.get, after))), story)


def _only_head(names: list[str]) -> list[str]:
    """While the count of classes stays, a hidden layer of that width looks just like the head."""
    modules: dict[str, list[str]] = {}
    for name in names:
        modules.setdefault(name.rpartition(".")[0], []).append(name)
    if len(modules) > 1 and BUILT_IN_HEAD not in modules:
        raise EmberError(
            f"the classes differ from those of initial_weights, and any of {_listed(names)} could "
            "be the head; keep the earlier order, or list all but the head under reinitialize"
        )
    return modules.get(BUILT_IN_HEAD, names)


def _listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(map(repr, names[:_MOST_NAMED])) + more
