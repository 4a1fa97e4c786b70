"""Finds the tensors that a task's `local_tensors` name."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

from emberfl_agent.trainer.failures import WorkError
from emberfl_shared.settings_file import suggest
from emberfl_shared.wire.layout import Layout, TensorSpec, trained


def with_local(layout: Layout, patterns: Iterable[str]) -> dict[str, TensorSpec]:
    """Tied tensors are one, so a match of either name counts. Frozen ones stay frozen."""
    first_names = {name for pattern in _listed(patterns) for name in _matches(layout, pattern)}
    marked = {
        name: spec.model_copy(update={"role": "local"})
        if (spec.tied_to or name) in first_names
        else spec
        for name, spec in layout.items()
    }
    if first_names and not trained(marked):
        raise _bad("matches every parameter that is trained, so the devices would share nothing")
    return marked


def _listed(patterns: object) -> list[str]:
    if isinstance(patterns, str):  # ("head.*") without its comma
        return [patterns]
    if isinstance(patterns, Iterable):
        listed = list(patterns)
        if all(isinstance(pattern, str) for pattern in listed):
            return listed
    raise _bad(f'must be patterns, such as ("head.*",), and not {patterns!r}')


def _matches(layout: Layout, pattern: str) -> set[str]:
    found = {name: spec for name, spec in layout.items() if fnmatchcase(name, pattern)}
    if not found:
        is_module = any(name.startswith(f"{pattern}.") for name in layout)
        hint = suggest(pattern, [f"{pattern}.*"] if is_module else layout)
        raise _bad(f"has {pattern!r}, which matches no tensor of the model{hint}")
    changing = {spec.tied_to or name for name, spec in found.items() if spec.traits.checkpointed}
    if not changing:
        raise _bad(f"has {pattern!r}, which matches only frozen tensors")
    return changing


def _bad(what: str) -> WorkError:
    return WorkError("bad_local_tensors", f"local_tensors {what}")
