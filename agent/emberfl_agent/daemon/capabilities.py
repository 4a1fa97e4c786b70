"""What this agent can do, and when to tell the aggregator."""

from collections.abc import Mapping
from importlib import metadata
from importlib.util import find_spec

from emberfl_agent.round_kinds import KINDS
from emberfl_agent.storage.home import TaskSettings
from emberfl_shared.updates.catalog import COMPRESSIONS
from emberfl_shared.wire.capabilities import (
    FIRST_RECIPE_KEYS,
    LATER_PARAMS,
    TASK_HOOKS,
    Capabilities,
)
from emberfl_shared.wire.protocol import Recipe

CAN = sorted(
    {f"kind.{kind}" for kind in KINDS}
    | {f"compression.{name}" for name in COMPRESSIONS}
    | {f"recipe.{key}" for key in Recipe.model_fields.keys() - FIRST_RECIPE_KEYS}
    | {f"task.{hook}" for hook in TASK_HOOKS}
    | LATER_PARAMS
)
_MODULES_OF_EXTRAS = {"train": ["torch"], "audio": ["soundfile", "torchaudio"], "images": ["PIL"]}
_EXTRAS_OF_BUILT_IN = {"speech": ["audio"], "images": ["images"]}  # Every task needs `train`.


def missing_extras(source: str) -> list[str]:
    """Nothing is imported to find out. What a task of one's own imports shows when it runs."""
    built_in = source.removeprefix("emberfl_agent.tasks.").partition(":")[0]
    is_built_in = source == built_in or source.startswith("emberfl_agent.")
    needed = ["train", *(_EXTRAS_OF_BUILT_IN.get(built_in, ()) if is_built_in else ())]
    return [extra for extra in needed if not all(map(find_spec, _MODULES_OF_EXTRAS[extra]))]


class Reporter:
    def __init__(self, tasks: Mapping[str, TaskSettings]) -> None:
        self._tasks, self._version = tasks, metadata.version("emberfl")
        self._told: Capabilities | None = None

    def current(self) -> Capabilities:
        """An extra may be installed while the agent runs."""
        missing = {name: missing_extras(task.source) for name, task in self._tasks.items()}
        lacking = {name: extras for name, extras in missing.items() if extras}
        return Capabilities(version=self._version, can=CAN, missing_extras=lacking)

    def is_news(self, capabilities: Capabilities) -> bool:
        return capabilities != self._told

    def hear(self, told: Capabilities, *, asked_again: bool) -> None:
        """The aggregator has answered a check-in that carried these, or their digest."""
        self._told = None if asked_again else told
