"""Classifies pictures that lie in a folder for each class."""

import functools
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor, nn

from emberfl_agent.tasks.class_folders import IMAGE_SUFFIXES
from emberfl_agent.tasks.folder_classifier import FolderClassifier
from emberfl_agent.tasks.image_nets import NETS
from emberfl_agent.tasks.params import ImageParams
from emberfl_shared.errors import EmberError

MAX_PIXELS = 50_000_000  # once a JPEG has been scaled down
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP", "TIFF", "PPM")
# ImageNet's, which pretrained weights expect.
_MEAN = torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1) * 255
_DEVIATION = torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1) * 255


class Images(FolderClassifier):
    name = "images"
    suffixes = IMAGE_SUFFIXES

    @functools.cached_property
    def settings(self) -> ImageParams:
        return ImageParams.read(self.params)

    def model(self) -> nn.Module:
        model = NETS[self.settings.model](len(self.settings.classes), self.settings.side)
        if self.settings.head_only:
            model.requires_grad_(False).get_submodule("fc").requires_grad_(True)
        # A CPU convolves and pools faster in this layout.
        model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        return model

    def read(self, path: Path, window: int) -> Tensor:
        try:
            pixels = _middle_square(path, self.settings.side)
        except MemoryError:
            raise
        except Exception as error:  # Pillow's decoders raise errors of many kinds.
            raise EmberError(str(error)) from error
        return torch.from_numpy(np.array(pixels)).permute(2, 0, 1).contiguous()

    def expand(self, features: Tensor) -> Tensor:
        return features.float().sub_(_MEAN).div_(_DEVIATION)


def _middle_square(path: Path, side: int) -> Image.Image:
    with Image.open(path, formats=_FORMATS) as opened:
        opened.draft("RGB", (2 * side, 2 * side))  # A JPEG decodes much faster at a small scale.
        if opened.width * opened.height > MAX_PIXELS:
            raise EmberError(f"it has over {MAX_PIXELS:,} pixels")
        image = ImageOps.exif_transpose(opened) or opened
        if image.mode == "F":
            raise EmberError("its pixels are floating-point numbers, whose range is not known")
        if image.mode.startswith("I"):  # 16 bits of grey, which `convert` would clip.
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        elif "A" in image.mode or "transparency" in image.info:
            grey = Image.new("RGBA", image.size, "grey")  # Black and white drawings both show.
            image = Image.alpha_composite(grey, image.convert("RGBA"))
        return ImageOps.fit(image.convert("RGB"), (side, side), Image.Resampling.BICUBIC)
