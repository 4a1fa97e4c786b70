"""What `images` and `speech` share: samples from a folder of files for each class."""

import functools
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from torch import Tensor

from emberfl_agent.tasks import class_folders, files
from emberfl_agent.tasks.classifier import Classifier
from emberfl_agent.tasks.file_samples import FileSamples, Sample, cache_for
from emberfl_agent.tasks.params import FolderParams
from emberfl_agent.tasks.surveys import Survey, Surveyor, Tick
from emberfl_agent.tasks.tally import Tally
from emberfl_shared.errors import EmberError
from emberfl_shared.statistics.fleet_params import LABEL


class FolderClassifier(Classifier, Surveyor):
    suffixes: tuple[str, ...]

    @functools.cached_property
    @abstractmethod
    def settings(self) -> FolderParams: ...

    @abstractmethod
    def read(self, path: Path, window: int) -> Tensor:
        """Features in a compact form, for the cache. Raises EmberError if the file is bad."""

    @abstractmethod
    def expand(self, features: Tensor) -> Tensor:
        """The model's input, from what `read` gave."""

    def measure(self, path: Path) -> dict[str, float]:
        """For statistics, from the file's header. Raises EmberError if the file is bad."""
        return {}

    def samples_in(self, path: Path) -> int:
        """As many as `windows` gives, but without the job's classes."""
        return 1

    def windows(self, folder: Path, file: files.File) -> range:
        return range(1)

    def encode(self, path: Path, window: int = 0) -> Tensor:
        """The model's input for a file."""
        return self.expand(self.read(path, window))

    def dataset(self, data_dir: Path) -> FileSamples:
        self._listed.clear()
        return self._samples(Path(data_dir), validation=False)

    def validation_dataset(self, data_dir: Path) -> FileSamples:
        return self._samples(Path(data_dir), validation=True)

    def sample_ids(self, dataset: FileSamples) -> Iterator[str]:
        return dataset.ids()

    def survey_files(self, data_dir: Path, tick: Tick) -> Survey:
        _require_folder(data_dir)
        values: defaultdict[str, list[object]] = defaultdict(list)
        for sample in class_folders.labelled(data_dir, self.suffixes, None, Tally()):
            tick()
            path = data_dir / sample.file.name
            if sample.set_aside:
                continue
            try:
                found, count = self.measure(path), self.samples_in(path)
            except EmberError as error:
                files.skipping(path, "it cannot be read", error)
                continue
            values[LABEL] += [sample.label] * count
            for name, value in found.items():
                values[name].append(value)
        return Survey(len(values[LABEL]), values)

    @functools.cached_property
    def _listed(self) -> dict[Path, tuple[class_folders.Sides, Tally]]:
        """Validation uses the listing that was made for training."""
        return {}

    def _samples(self, folder: Path, *, validation: bool) -> FileSamples:
        _require_folder(folder)
        if folder not in self._listed:
            self._listed[folder] = class_folders.divided(folder, self.suffixes, self.settings)
        (sides, listed), samples, tally = self._listed[folder], [], Tally()
        tally.add(listed)
        tally.used.update(label for _, label in sides[False] + sides[True])
        for file, label in sides[validation]:
            windows = self.windows(folder, file)
            samples += [Sample(file, label, window) for window in windows]
            if not windows:
                tally.used[label] -= 1
                tally.skip("unreadable_files", label)
        kind = (type(self), self.settings.model_dump_json())
        cache = cache_for(self.settings.cache_megabytes, kind)
        classes = self.settings.classes
        return FileSamples(folder, samples, cache, self.read, self.expand, tally, classes)


def _require_folder(folder: Path) -> None:
    if not folder.is_dir():
        raise EmberError(f"{folder} must be a folder, with a folder in it for each class")
