"""What this agent can do, and when to tell the aggregator."""

from collections.abc import Mapping
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from emberfl_agent.round_kinds import KINDS
from emberfl_agent.storage.home import TaskSettings
from emberfl_agent.storage.mounts import is_lasting
from emberfl_agent.storage.published_tasks import PublishedTasks
from emberfl_shared.updates.catalog import COMPRESSIONS
from emberfl_shared.wire.capabilities import (
    EXTRA_DP,
    FIRST_RECIPE_KEYS,
    LASTING_STORAGE,
    LATER_PARAMS,
    TASK_HOOKS,
    Capabilities,
)
from emberfl_shared.wire.promotion_parts import PROMOTION_PARTS, PROMOTION_REMOVAL
from emberfl_shared.wire.protocol import Recipe
from emberfl_shared.wire.publications import TRUSTS, key_id
from emberfl_shared.wire.rival import SCORES_RIVAL

CAN = sorted(
    {f"kind.{kind}" for kind in KINDS}
    | {f"compression.{name}" for name in COMPRESSIONS}
    | {f"recipe.{key}" for key in Recipe.model_fields.keys() - FIRST_RECIPE_KEYS}
    | {f"task.{hook}" for hook in TASK_HOOKS}
    | LATER_PARAMS
    | {"base.send", PROMOTION_PARTS, PROMOTION_REMOVAL, SCORES_RIVAL}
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
    def __init__(
        self, tasks: Mapping[str, TaskSettings], job_states: Path, published: PublishedTasks
    ) -> None:
        self._tasks, self._version = tasks, metadata.version("emberfl")
        self._job_states, self._published = job_states, published
        self._told: Capabilities | None = None

    def current(self) -> Capabilities:
        """An extra may be installed while the agent runs, and a card may turn read-only."""
        missing = {name: missing_extras(task.source) for name, task in self._tasks.items()}
        lacking = {name: extras for name, extras in missing.items() if extras}
        present = {
            EXTRA_DP: find_spec("opacus"),
            LASTING_STORAGE: is_lasting(self._job_states),
        }
        # A device that forgot its versions at a cut could be given older code.
        keys = self._published.trusted if is_lasting(self._published.path) else ()
        can = sorted([*CAN, *(TRUSTS + key_id(key) for key in keys), *filter(present.get, present)])
        return Capabilities(version=self._version, can=can, missing_extras=lacking)

    def is_news(self, capabilities: Capabilities) -> bool:
        return capabilities != self._told

    def hear(self, told: Capabilities, *, asked_again: bool) -> None:
        """The aggregator has answered a check-in that carried these, or their digest."""
        self._told = None if asked_again else told
