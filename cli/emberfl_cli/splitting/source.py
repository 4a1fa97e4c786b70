"""What `emberfl split` needs from each kind of data set."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from emberfl_agent.tasks.params import folded
from emberfl_shared.errors import EmberError
from emberfl_shared.settings_file import suggest
from emberfl_shared.tensors import Array


@dataclass(frozen=True)
class Choices:
    classes: Sequence[str] = ()
    other: str | None = None
    label: str | None = None
    drop: Sequence[str] = ()


class Source(Protocol):
    job: dict[str, Any]  # the keys of job.toml that suit it
    labels: Array  # a class number for each sample
    held_out: Array  # True for each sample of a test set that came with the data
    groups: Array  # the same number for samples that belong together

    def write(self, owners: Array, folders: Sequence[Path]) -> None:
        """Put each sample into the folder whose position `owners` gives."""


def class_params(labels: Iterable[str], choices: Choices) -> dict[str, Any]:
    found = sorted(set(labels))
    known = set(map(folded, found))
    for name in choices.classes:
        if folded(name) not in known and name != choices.other:
            raise EmberError(f"no sample has the class {name!r}{suggest(name, found)}")
    classes = list(choices.classes) or found
    if choices.other and choices.other not in classes:
        classes.append(choices.other)
    if len(classes) < 2:
        raise EmberError(f"a job needs two classes or more, and the data has only {classes}")
    return {"classes": classes} | ({"other": choices.other} if choices.other else {})


def usual_spellings(counts: Counter[str]) -> dict[str, str]:
    """Maps each text to the commonest of those that differ from it only in case or spacing."""
    usual: dict[str, str] = {}
    return {text: usual.setdefault(folded(text), text) for text, _ in counts.most_common()}
