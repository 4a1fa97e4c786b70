"""Pictures or recordings in a folder for each class."""

import shutil
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from emberfl_agent.tasks import class_folders, files
from emberfl_agent.tasks.class_folders import SILENCE, UNKNOWN
from emberfl_agent.tasks.params import ImageParams, SpeechParams
from emberfl_agent.tasks.tally import Tally
from emberfl_cli.splitting.source import Choices, class_params
from emberfl_shared.errors import EmberError
from emberfl_shared.tensors import Array

COMMANDS = ("yes", "no", "up", "down", "left", "right", "on", "off", "stop", "go")


class FolderSource:
    def __init__(self, data: Path, task: str, choices: Choices) -> None:
        speech = task == "speech"
        suffixes = class_folders.SOUND_SUFFIXES if speech else class_folders.IMAGE_SUFFIXES
        found = class_folders.labelled(data, suffixes, None, Tally())
        if not found:
            raise EmberError(
                f"{data} needs a folder for each class, of {', '.join(suffixes)} files"
            )
        counts = Counter(sample.label for sample in found if not sample.set_aside)
        if (
            speech
            and not (choices.classes or choices.other)
            and counts.keys() > {*COMMANDS, SILENCE}
        ):
            params = _twelve_classes(counts)
        else:
            params = class_params(counts, choices)
        params |= {"width": 1} if speech else {"model": "lenet"}
        settings = (SpeechParams if speech else ImageParams).read(params)
        self.job = {"task": task, "params": params}
        self._data = data
        used = class_folders.classified(data, found, settings, Tally())
        self._samples, labels = zip(*used, strict=True)
        self.labels = np.array(labels)
        self.held_out = np.array([sample.set_aside for sample in self._samples])
        groups = [class_folders.group_of(s, settings) or s.file.name for s in self._samples]
        self.groups = np.unique(groups, return_inverse=True)[1]

    def write(self, owners: Array, folders: Sequence[Path]) -> None:
        training = "train" if self.held_out.any() else ""
        for sample, owner in zip(self._samples, owners.tolist(), strict=True):
            part = "test" if sample.set_aside else training
            copy = folders[owner] / part / sample.label / sample.name
            while copy.exists():  # `val` and `test` may hold the same name.
                copy = copy.with_name(f"_{copy.name}")
            copy.parent.mkdir(parents=True, exist_ok=True)
            try:
                shutil.copyfile(self._data / sample.file.name, copy)
            except (FileNotFoundError, PermissionError) as error:
                files.skipping(self._data / sample.file.name, "it cannot be read", error.strerror)


def _twelve_classes(counts: Counter[str]) -> dict[str, Any]:
    """The usual task on Speech Commands, with the other words thinned to one class's worth."""
    classes = [*COMMANDS, SILENCE, UNKNOWN]
    others = sum(count for label, count in counts.items() if label not in classes)
    if not others:
        return {"classes": classes}
    share = min(1, sum(counts[word] for word in COMMANDS) / len(COMMANDS) / others)
    return {"classes": classes, "other": UNKNOWN, "other_share": float(f"{share:.2g}")}
