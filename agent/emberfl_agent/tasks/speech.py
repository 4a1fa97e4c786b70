"""Spots keywords, or classifies other short sounds, that lie in a folder for each class."""

import functools
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn
from torchaudio import transforms

from emberfl_agent.tasks import files, sounds
from emberfl_agent.tasks.bc_resnet import bc_resnet
from emberfl_agent.tasks.class_folders import SOUND_SUFFIXES
from emberfl_agent.tasks.classifier import Batch, params_of
from emberfl_agent.tasks.folder_classifier import FolderClassifier
from emberfl_agent.tasks.params import SpeechParams
from emberfl_shared.errors import EmberError

RATE = 16_000
MAX_SHIFT = 10  # frames of 10 ms
Transform = Callable[[Tensor], Tensor]

_mel: Transform = transforms.MelSpectrogram(
    RATE, n_fft=512, win_length=480, hop_length=160, n_mels=40
)


class Speech(FolderClassifier):
    name = "speech"
    suffixes = SOUND_SUFFIXES

    @functools.cached_property
    def settings(self) -> SpeechParams:
        return SpeechParams.read(params_of(self, "speech"))

    def model(self) -> nn.Module:
        return bc_resnet(len(self.settings.classes), self.settings.width)

    def windows(self, folder: Path, file: files.File) -> range:
        return range(_count_windows(folder, file, self.settings.seconds))

    def read(self, path: Path, window: int) -> Tensor:
        samples, rate = sounds.read_window(path, window, self.settings.seconds)
        wave = _resampler(rate)(torch.from_numpy(samples))
        # Resampling rounds the length, and a batch needs one.
        wave = nn.functional.pad(wave, (0, round(self.settings.seconds * RATE) - len(wave)))
        features = _mel(wave).add_(1e-6).log_().half()
        if not features.isfinite().all():
            raise EmberError("it holds samples that are NaN or infinite")
        return features[None]

    def measure(self, path: Path) -> dict[str, float]:
        frames, rate = sounds.length_of(path)
        return {"seconds": frames / rate, "rate": rate}

    def samples_in(self, path: Path) -> int:
        return sounds.count_windows(path, self._seconds)

    @functools.cached_property
    def _seconds(self) -> float:
        given = {key: value for key, value in self.params.items() if key == "seconds"}
        return SpeechParams.read({"classes": ["not", "known"], **given}).seconds

    def expand(self, features: Tensor) -> Tensor:
        return features.float()

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        clips, labels = batch
        shifts = torch.randint(-MAX_SHIFT, MAX_SHIFT + 1, [len(clips)]).to(clips.device)
        length = clips.shape[-1]
        frames = (torch.arange(length, device=clips.device) - shifts[:, None]) % length
        shifted = clips.gather(-1, frames[:, None, None].expand(clips.shape))
        return super().loss(model, (shifted, labels))


@functools.lru_cache(maxsize=1 << 17)
def _count_windows(folder: Path, file: files.File, seconds: float) -> int:
    """A header is read once, until its file changes."""
    try:
        return sounds.count_windows(folder / file.name, seconds)
    except EmberError as error:
        files.skipping(folder / file.name, "it cannot be read", error)
        return 0


@functools.lru_cache(maxsize=8)
def _resampler(rate: int) -> Transform:
    # The filter grows with rate / gcd(rate, RATE), to gigabytes for a rate such as 44,101.
    resample: Transform = transforms.Resample(round(rate / 25) * 25, RATE)
    return resample
