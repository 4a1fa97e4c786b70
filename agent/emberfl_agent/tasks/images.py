"""Classifies pictures that lie in a folder for each class."""

import functools
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageOps
from PIL.TiffImagePlugin import BITSPERSAMPLE, PLANAR_CONFIGURATION
from torch import Tensor, nn

from emberfl_agent.task_params import BadParamsError
from emberfl_agent.tasks.class_folders import IMAGE_SUFFIXES
from emberfl_agent.tasks.classifier import inherits, params_of
from emberfl_agent.tasks.folder_classifier import FolderClassifier
from emberfl_agent.tasks.image_nets import NETS
from emberfl_agent.tasks.params import ImageParams
from emberfl_shared.errors import EmberError

MAX_PIXELS = 50_000_000  # once a JPEG has been scaled down
_FORMATS = ("JPEG", "PNG", "BMP", "DIB", "GIF", "WEBP", "TIFF", "PPM")
# Bits. A depth between these could not be told from a dark picture of the next.
_DEPTHS = range(8, 33, 4)
_LEAST_SPANS = (1 / 8, 1 / 4)  # of the greys: where black or white is near, and elsewhere
Levels = tuple[float, float]  # the values of black and of white
# ImageNet's, which pretrained weights expect.
_MEAN = torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1) * 255
_DEVIATION = torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1) * 255


class Images(FolderClassifier):
    name = "images"
    suffixes = IMAGE_SUFFIXES

    @functools.cached_property
    def settings(self) -> ImageParams:
        return ImageParams.read(params_of(self, "images"))

    @functools.cached_property
    def fixed_inputs(self) -> bool:  # type: ignore[override]
        """A subclass that has a hand in the pictures may augment them, so it must say so itself."""
        return inherits(self, Images, "dataset", "read", "expand", "collate", "loss", "train_step")

    def model(self) -> nn.Module:
        model = NETS[self.settings.model](len(self.settings.classes), self.settings.side)
        if first := "fc" if self.settings.head_only else self.settings.train_from:
            _freeze_before(model, first)
        # A CPU convolves and pools faster in this layout.
        model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        return model

    def read(self, path: Path, window: int) -> Tensor:
        try:
            pixels = _middle_square(path, self.settings.side, self.settings.levels)
        except MemoryError:
            raise
        except Exception as error:  # Pillow's decoders raise errors of many kinds.
            raise EmberError(str(error)) from error
        return torch.from_numpy(np.array(pixels)).permute(2, 0, 1).contiguous()

    def measure(self, path: Path) -> dict[str, float]:
        try:
            with Image.open(path, formats=_FORMATS) as opened:
                return {"width": opened.width, "height": opened.height}
        except MemoryError:
            raise
        except Exception as error:
            raise EmberError(str(error)) from error

    def expand(self, features: Tensor) -> Tensor:
        return features.float().sub_(_MEAN).div_(_DEVIATION)


def _freeze_before(model: nn.Module, first: str) -> None:
    layers = {name: layer for name, layer in model.named_children() if list(layer.parameters())}
    if first not in layers:
        raise BadParamsError(f"train_from is {first!r}; choose from {', '.join(layers)}")
    for name in list(layers)[: list(layers).index(first)]:
        layers[name].requires_grad_(False)


def _middle_square(path: Path, side: int, levels: Levels | None) -> Image.Image:
    with Image.open(path, formats=_FORMATS) as opened:
        opened.draft("RGB", (2 * side, 2 * side))  # A JPEG decodes much faster at a small scale.
        if opened.width * opened.height > MAX_PIXELS:
            raise EmberError(f"it has over {MAX_PIXELS:,} pixels")
        tags = getattr(opened, "tag_v2", {})
        if tags.get(PLANAR_CONFIGURATION) == 2 and tags.get(BITSPERSAMPLE, ())[1:2] > (8,):
            raise EmberError("its 16-bit colours lie in separate planes; save them interleaved")
        stored = str(opened.tile[:1])  # how the file has its pixels, which decoding forgets
        image = ImageOps.exif_transpose(opened) or opened
        if image.mode == "F" and not levels:
            raise EmberError("its pixels are floating-point numbers; give their range as `levels`")
        if "I;32N" in stored:  # Unsigned, which Pillow holds as signed.
            image = _eight_bits(np.asarray(image).view(np.uint32), levels)
        elif image.mode.startswith(("I", "F")):  # `convert` would clip them.
            image = _eight_bits(np.asarray(image), levels)
        elif "RGB;16" in stored or "RGBA;16" in stored:
            colours = (np.asarray(image).astype(np.uint16) << 8 | _low_bytes(path))[..., :3]
            alpha = image.split()[3:]
            image = Image.merge(image.mode, (*_eight_bits(colours, levels).split(), *alpha))
        if "A" in image.mode or "transparency" in image.info:
            grey = Image.new("RGBA", image.size, "grey")  # Black and white drawings both show.
            image = Image.alpha_composite(grey, image.convert("RGBA"))
        return ImageOps.fit(image.convert("RGB"), (side, side), Image.Resampling.BICUBIC)


def _low_bytes(path: Path) -> NDArray[np.uint8]:
    """Of 16-bit colour Pillow keeps the high bytes, and so the low ones if told the wrong order."""
    with Image.open(path, formats=_FORMATS) as opened:
        for number, tile in enumerate(opened.tile):
            mode, *rest = tile.args if isinstance(tile.args, tuple) else [tile.args]
            swapped = str(mode)[:-1] + ("L" if str(mode).endswith("B") else "B")
            opened.tile[number] = tile._replace(args=(swapped, *rest) if rest else swapped)
        return np.asarray(ImageOps.exif_transpose(opened) or opened)


def _eight_bits(pixels: NDArray[Any], levels: Levels | None) -> Image.Image:
    black, white = levels or _levels_of(pixels)
    scaled = (pixels.astype(np.float32) - black) * (256 / (white - black))
    return Image.fromarray(np.nan_to_num(scaled).clip(0, 255).astype(np.uint8))


def _levels_of(pixels: NDArray[Any]) -> Levels:
    """The range of the camera's depth. A picture that would fade in it gains contrast."""
    if not (pixels % 257).any():  # Widened from 8 bits.
        return 0, 1 << 16
    low, high = np.percentile(pixels, [0.1, 99.9]).tolist()  # A sensor has some stuck pixels.
    if low < min(0, high):  # Signed values have no black.
        return low, high
    white = next(1 << bits for bits in _DEPTHS if high < 1 << bits)
    if white == 256 or low == high or high - low >= white * max(_LEAST_SPANS):
        return 0, white
    mean = float(pixels.clip(low, high).mean())
    grey = mean / white  # It stays, so that brightness compares between pictures.
    room = (high - low) * min(grey / (mean - low), (1 - grey) / (high - mean))
    width = (high - low) / float(np.clip(room, *_LEAST_SPANS))
    black = float(np.clip(mean - grey * width, high - width, low))
    return black, black + width
