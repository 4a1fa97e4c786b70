"""Which of the later hooks a task has. Older tasks may use their names for something else."""

import inspect
import re
from collections.abc import Iterable

from emberfl_agent.task import Task
from emberfl_shared.wire.capabilities import LASTING_STORAGE

METHODS = ("describe_data", "sample_weights", "train_step")
_READS_CONTEXT = re.compile(rb"(?m)self\.context(\.(rounds?|device|statistics)\b|\s*$)")
_SETS_CONTEXT = re.compile(rb"self\.context\s*(:[^=\n]+)?=(?!=)")


def uses(task_class: type[Task], hook: str) -> bool:
    """Whether it has its own method of that name, and that takes the hook's arguments."""
    default = getattr(Task, hook)
    if (own := getattr(task_class, hook, default)) is default:
        return False
    count = len(inspect.signature(default).parameters)
    is_bound = isinstance(inspect.getattr_static(task_class, hook), staticmethod | classmethod)
    return takes(own, count - is_bound)


def takes(function: object, arguments: int) -> bool:
    try:
        inspect.signature(function).bind(*[None] * arguments)  # type: ignore[arg-type]
    except TypeError:
        return False
    except ValueError:  # Compiled code may not say.
        pass
    return True


def declared(task_class: type[Task]) -> dict[str, bool]:
    """Its methods that have a hook's name, and whether each is called as one."""
    own = (hook for hook in METHODS if getattr(task_class, hook) is not getattr(Task, hook))
    return {hook: uses(task_class, hook) for hook in own if callable(getattr(task_class, hook))}


def has_fixed_inputs(task: Task) -> bool:
    return task.fixed_inputs is True  # A GAN may keep noise under that name.


def gets_context(task_class: type[Task]) -> bool:
    return task_class.context is Task.context


def needs(task_class: type[Task], sources: Iterable[bytes]) -> list[str]:
    """The capabilities without which an agent would run it wrongly, or fail.

    If the text hides a use of the context, an older agent still fails, for lack of that attribute.
    """
    text = b"\n".join(sources)
    reads_context = _READS_CONTEXT.search(text) and not _SETS_CONTEXT.search(text)
    used = {
        "context": gets_context(task_class) and reads_context,
        "local_tensors": task_class.local_tensors or b"self.local_tensors" in text,
        "sample_weights": uses(task_class, "sample_weights"),
        "train_step": uses(task_class, "train_step"),
    }
    storage = [LASTING_STORAGE] if used["local_tensors"] else []
    return [*storage, *(f"task.{hook}" for hook, is_used in used.items() if is_used)]
