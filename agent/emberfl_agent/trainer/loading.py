"""Finds a task's class and makes instances of it."""

import copy
import functools
import importlib
import importlib.util
import inspect
import re
import sys
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from types import ModuleType

from emberfl_agent.task import Context, PooledStatistics, Task
from emberfl_agent.task_sources import (
    Origin,
    Source,
    digest_on_disk,
    digest_sources,
    origin_by_path,
    read_sources,
)
from emberfl_agent.trainer import hooks
from emberfl_agent.trainer.pinned_modules import PINNED
from emberfl_agent.trainer_messages import Inspected
from emberfl_shared.errors import EmberError
from emberfl_shared.fields import NAME_PATTERN
from emberfl_shared.wire.protocol import Assignment, Recipe

ENTRY_POINT_GROUP = "emberfl.tasks"


@dataclass(frozen=True)
class _Loaded:
    task: type[Task]
    origin: Origin | None
    digest: str | None
    needs: list[str]


_loaded: dict[str, _Loaded] = {}  # by source


def load_task(source: str) -> type[Task]:
    """`source` is an installed task's name, `package.module:Class` or `file.py:Class`."""
    return _load(source).task


def digest_of(source: str) -> str | None:
    """Of the code that this process has loaded. The tasks that come with emberfl have none."""
    return _load(source).digest


def needs_of(source: str) -> list[str]:
    """The capabilities that the task asks of an agent, and of its aggregator."""
    return _load(source).needs


def inspected(source: str) -> Inspected:
    loaded = _load(source)
    task = loaded.task
    version = None if isinstance(task.version, property) else str(task.version)
    return Inspected(
        name=task.name,
        version=version,
        digest=loaded.digest,
        origin=loaded.origin,
        needs=loaded.needs,
        hooks=hooks.declared(task),
        validates=task.validation_dataset is not Task.validation_dataset,
    )


def is_outdated(source: str, wanted: str | None) -> bool:
    """Whether only a new process can run the task as it is on disk, or with the digest `wanted`."""
    if (loaded := _loaded.get(source)) and wanted and loaded.digest == wanted:
        return False
    if loaded:
        return loaded.origin is not None and digest_on_disk(loaded.origin) != loaded.digest
    with suppress(Exception):  # Loading it will say what is wrong.
        origin = _origin(source)
        # Another task may have brought in a module of the same name, or this one's older text.
        return origin is not None and PINNED.differs(_own_modules(read_sources(origin)))
    return False


def context_of(assignment: Assignment, device: str) -> Context:
    """Work before the first round and after the last counts as theirs. Each run counts from 1."""
    rounds = (assignment.rounds or max(assignment.round, 1)) - assignment.rounds_before
    number = min(max(assignment.round - assignment.rounds_before, 1), rounds)
    return Context(number, rounds, device, PooledStatistics(assignment.statistics))


def make_task(
    task_class: type[Task], recipe: Recipe, device: str = "cpu", context: Context = Task.context
) -> Task:
    """The settings are in place before `__init__` runs, whether or not it calls its base's."""
    settings = {"params": copy.deepcopy(recipe.params), "learning_rate": recipe.learning_rate}
    task = task_class.__new__(task_class)
    vars(task).update(settings, device=device)
    if hooks.gets_context(task_class):
        vars(task).update(context=context)
    accepted = inspect.signature(task_class.__init__).parameters
    arguments = {name: value for name, value in settings.items() if name in accepted}
    task.__init__(**arguments)  # type: ignore[misc]
    return task


def _load(source: str) -> _Loaded:
    if source not in _loaded:
        origin, digest, sources = _origin(source), None, {}
        if origin:
            if not origin.path.is_file():
                raise EmberError(f"the task file {origin.path} does not exist")
            sources = read_sources(origin)
            digest = digest_sources(sources)
            PINNED.add(_own_modules(sources))
        task = _checked(_import(source), source)
        needs = hooks.needs(task, (found.content for found in sources.values()))
        _loaded[source] = _Loaded(task, origin, digest, needs)
    return _loaded[source]


def _origin(source: str) -> Origin | None:
    """None for the tasks that come with emberfl, and for code that has no source file."""
    if origin := origin_by_path(source):
        return origin
    module = source.rpartition(":")[0] if ":" in source else _installed(source).module
    top = module.partition(".")[0]
    spec = None if top == "emberfl_agent" else importlib.util.find_spec(top)
    if spec is None:
        return None
    for folder in map(Path, spec.submodule_search_locations or ()):
        if path := Origin(path=folder, module=module, folder=folder).find(module):
            return Origin(path=path, module=module, folder=folder)
    if module == top and spec.origin and Path(spec.origin).is_file():
        return Origin(path=Path(spec.origin), module=module, folder=None)
    return None


def _own_modules(sources: dict[str, Source]) -> dict[str, Source]:
    return {name or _name_of_file(found.path): found for name, found in sources.items()}


def _import(source: str) -> object:
    where, colon, class_name = source.rpartition(":")
    if not colon:
        return _installed(source).load()
    origin = origin_by_path(source)
    if origin and origin.module:  # First, since an older release of the package may be installed.
        sys.path.insert(0, str(Path(where).parent))
        module = importlib.import_module(origin.module)
    else:
        module = _import_file(origin.path) if origin else importlib.import_module(where)
    if not hasattr(module, class_name):
        tasks = [name for name, value in vars(module).items() if _is_task(value)]
        raise EmberError(f"{where} has no {class_name!r}; its tasks: {', '.join(tasks) or 'none'}")
    return getattr(module, class_name)


def _installed(name: str) -> EntryPoint:
    if name.endswith(".py"):
        raise EmberError(f"name the task's class too, as in {name}:MyTask")
    installed = entry_points(group=ENTRY_POINT_GROUP)
    if name not in installed.names:
        raise EmberError(
            f"no task named {name!r} is installed; choose from {', '.join(sorted(installed.names))}"
            ", or give file.py:Class or package.module:Class"
        )
    return installed[name]


@functools.cache
def _import_file(path: Path) -> ModuleType:
    name = _name_of_file(path)
    spec = importlib.util.spec_from_file_location(name, path, loader=PINNED.loader(name))
    assert spec and spec.loader
    sys.path.append(str(path.parent))  # Last, so that its siblings cannot hide what torch imports.
    with suppress(OSError, ValueError):  # The agent may run beside another version of them.
        sys.path.append(sys.path.pop(sys.path.index(str(Path.cwd()))))
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _name_of_file(path: Path) -> str:
    """The file may be called `random.py`, so it does not get its own name in sys.modules."""
    return "emberfl_task" + re.sub(r"\W", "_", str(path))


def _is_task(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, Task) and value is not Task


def _checked(found: object, source: str) -> type[Task]:
    if not (isinstance(found, type) and issubclass(found, Task)):
        raise EmberError(f"{source} is not a subclass of emberfl_agent.Task")
    lacks_loss = found.loss is Task.loss and not hooks.uses(found, "train_step")
    if missing := sorted({*found.__abstractmethods__, *["loss"] * lacks_loss}):
        raise EmberError(f"{source} must define {' and '.join(missing)}")
    name = getattr(found, "name", None)
    if not (isinstance(name, str) and re.fullmatch(NAME_PATTERN, name)):
        raise EmberError(
            f"{source} needs a class attribute `name` of at most 63 letters, digits, '.', '_' "
            f"and '-', not {name!r}"
        )
    return found
