"""Digests of all that a task can reach, under the names that its author knows."""

import hashlib
import inspect
import random
import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from pathlib import Path, PurePath
from types import ModuleType

import numpy as np
import torch
from torch import nn

from emberfl_agent.task import Dataset, Task
from emberfl_agent.trainer.weights import to_array
from emberfl_agent.trainer_messages import GENERATOR_MARK

MAX_DEPTH, MAX_ITEMS = 6, 10_000
_MODULE_PLUMBING = vars(nn.Module()).keys() - {"training"}
_PLAIN = (type(None), bool, int, float, complex, str, bytes, bytearray, PurePath, np.generic)


def fingerprints(task: Task, model: nn.Module, dataset: Dataset) -> dict[str, str]:
    # These have entries of their own, and are not to be blamed again on whatever refers to them.
    apart = {id(part) for part in (task, dataset, *model.modules(), *model.parameters())}
    return {
        name: GENERATOR_MARK * (_generator_state(value) is not None) + digest(value, apart)
        for name, value in _named_values(task, model, dataset)
        if not (inspect.isroutine(value) or isinstance(value, type | ModuleType))
    }


def digest(value: object, apart: set[int] | None = None) -> str:
    hasher = hashlib.blake2b(digest_size=8)
    _feed(value, hasher.update, set(apart or ()), MAX_DEPTH)
    return hasher.hexdigest()


def _named_values(task: Task, model: nn.Module, dataset: Dataset) -> Iterator[tuple[str, object]]:
    yield from _attributes("task", task)
    if not type(dataset).__module__.startswith("emberfl_agent."):  # Ours only cache what they read.
        yield from _attributes("dataset", dataset)
    for name, tensor in (*model.named_parameters("model"), *model.named_buffers("model")):
        yield name, tensor.detach()
    for prefix, module in model.named_modules(prefix="model"):
        yield from ((f"{prefix}.{k}", v) for k, v in own_attributes(module).items())
    kinds = {kind for part in (task, dataset, *model.modules()) for kind in type(part).__mro__}
    for kind in kinds:
        file = getattr(sys.modules.get(kind.__module__), "__file__", None)
        if file and kind.__module__.partition(".")[0] not in ("torch", *sys.stdlib_module_names):
            yield from _attributes(kind.__name__, kind)
            yield from _attributes(Path(file).stem, sys.modules[kind.__module__])


def own_attributes(module: nn.Module) -> dict[str, object]:
    return {name: value for name, value in vars(module).items() if name not in _MODULE_PLUMBING}


def _attributes(prefix: str, owner: object) -> Iterator[tuple[str, object]]:
    for name, value in list(getattr(owner, "__dict__", {}).items()):
        if not name.startswith("__"):
            yield f"{prefix}.{name}", value


def _generator_state(value: object) -> object:
    match value:
        case random.SystemRandom():
            return value.random()
        case random.Random():
            return value.getstate()
        case np.random.Generator():
            return value.bit_generator.state
        case np.random.RandomState() | torch.Generator():
            return value.get_state()
    return None


def _feed(value: object, feed: Callable[[bytes], None], entered: set[int], depth: int) -> None:
    if isinstance(value, _PLAIN):
        feed(repr(value).encode(errors="backslashreplace"))
    elif id(value) in entered or not depth:
        return
    elif isinstance(value, torch.Tensor):
        feed(to_array(value.detach().to_dense()).tobytes())
    elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
        feed(value.flat[: MAX_ITEMS * 100].tobytes())  # It may be a whole data set, on disk.
    else:
        entered.add(id(value))
        for part in islice(_parts(value), MAX_ITEMS):
            _feed(part, feed, entered, depth - 1)
            feed(b",")
        entered.remove(id(value))


def _parts(value: object) -> Iterator[object]:
    if (state := _generator_state(value)) is not None:
        yield state
    elif isinstance(value, Mapping):
        yield from (part for pair in value.items() for part in pair)
    elif isinstance(value, set | frozenset):
        yield from sorted(map(digest, value))
    elif isinstance(value, list | tuple | deque | np.ndarray):
        yield from value.flat if isinstance(value, np.ndarray) else value
    elif type(value).__module__ == "itertools":
        yield repr(value).partition(" at 0x")[0]  # A `count` shows where it stands.
    elif not isinstance(value, type | ModuleType) and type(value).__module__ != "logging":
        yield getattr(value, "__dict__", None)
