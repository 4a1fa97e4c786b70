"""What `mnist` and `digits` share: classifying small grey images from IDX files."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from emberfl_agent.tasks.classifier import Classifier
from emberfl_agent.tasks.idx import Bytes, Split, read_split
from emberfl_agent.tasks.surveys import Survey, Surveyor, Tick
from emberfl_shared.errors import EmberError
from emberfl_shared.statistics.fleet_params import LABEL

CLASSES = 10


class Images:
    """Samples are (float32 image of shape (1, side, side), label). It stays bytes in memory."""

    trouble = None  # A file is read whole, or the work fails.

    def __init__(self, images: Bytes, labels: Bytes, mean: float, deviation: float) -> None:
        self._images, self._labels = images[:, None], labels
        self._levels = ((np.arange(256) / 255 - mean) / deviation).astype(np.float32)

    def __len__(self) -> int:
        return len(self._labels)

    def __getitem__(self, position: int) -> tuple[Tensor, int]:
        image = self._levels.take(self._images[position])
        return torch.from_numpy(image), int(self._labels[position])

    def survey(self) -> Survey:
        brightness = self._images.mean(axis=(1, 2, 3)) / 255
        return Survey(len(self), {LABEL: self._labels.astype(str), "brightness": brightness})


class IdxClassifier(Classifier, Surveyor):
    side: int
    mean: float  # of pixels scaled to 0..1
    deviation: float

    def dataset(self, data_dir: Path) -> Images:
        images = self._read(Path(data_dir), "train")
        if images is None:
            raise EmberError(
                f"found no train-images-idx3-ubyte and train-labels-idx1-ubyte (gzipped or not) "
                f"in {data_dir} or its MNIST/raw"
            )
        return images

    def validation_dataset(self, data_dir: Path) -> Images | None:
        return self._read(Path(data_dir), "t10k")

    def survey_files(self, data_dir: Path, tick: Tick) -> Survey:
        return self.dataset(data_dir).survey()

    def _read(self, folder: Path, split: Split) -> Images | None:
        found = read_split(folder, split)
        if found is None:
            return None
        images, labels = found
        _, height, width = images.shape
        if (height, width) != (self.side, self.side):
            raise EmberError(
                f"the {split} images in {folder} are {width}x{height} pixels; "
                f"the {self.name} task needs {self.side}x{self.side}"
            )
        if (highest := labels.max(initial=0)) >= CLASSES:
            raise EmberError(f"the {split} labels in {folder} must be 0 to 9, and one is {highest}")
        return Images(images, labels, self.mean, self.deviation)
