"""Selection and averaging rules from installed packages. A job names one; no code travels."""

from collections.abc import Mapping
from functools import cache
from importlib.metadata import EntryPoints, entry_points
from typing import Literal, TypeVar

from emberfl_shared.errors import EmberError
from emberfl_shared.settings_file import suggest

RuleT = TypeVar("RuleT")


def named(
    kind: Literal["selection", "averaging"], name: str, built_in: Mapping[str, RuleT]
) -> RuleT:
    if name in built_in:
        return built_in[name]
    installed = _installed(kind)
    if name not in installed.names:
        known = sorted({*built_in, *installed.names})
        raise EmberError(
            f"{kind}: there is no rule {name!r}{suggest(name, known)}; "
            f"choose from {', '.join(known)}"
        )
    try:
        rule: RuleT = installed[name].load()
    except Exception as error:
        raise EmberError(f"{kind}: the plug-in {name!r} cannot be loaded: {error!r}") from error
    return rule


@cache
def _installed(kind: str) -> EntryPoints:
    return entry_points(group=f"emberfl.{kind}")
