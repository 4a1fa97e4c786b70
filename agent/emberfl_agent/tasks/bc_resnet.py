"""BC-ResNet: B. Kim et al., Broadcasted Residual Learning for Efficient Keyword Spotting,
arXiv:2106.04140. Inputs are (batch, 1, 40 mel bands, frames).
"""

from collections import OrderedDict

import torch
from torch import Tensor, nn

SUB_BANDS, DROPOUT = 5, 0.1
# The paper's Table 1: blocks, channels at width 1, stride in frequency, dilation in time.
_STAGES = ((2, 8, 1, 1), (2, 12, 2, 2), (4, 16, 2, 4), (4, 20, 1, 8))


class SubSpectralNorm(nn.BatchNorm2d):
    """Normalises each fifth of the frequency axis by itself."""

    def __init__(self, channels: int) -> None:
        super().__init__(channels * SUB_BANDS)

    def forward(self, x: Tensor) -> Tensor:
        bands = x.reshape(len(x), self.num_features, -1, x.shape[-1])
        return super().forward(bands).reshape(x.shape)


def _pointwise(inputs: int, outputs: int) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, 1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU())


def _depthwise(
    channels: int, kernel: tuple[int, int], stride: int = 1, dilation: int = 1, *, pad: bool = True
) -> nn.Conv2d:
    padding = (kernel[0] // 2 if pad else 0, kernel[1] // 2 * dilation)
    return nn.Conv2d(
        channels, channels, kernel, (stride, 1), padding, (1, dilation), channels, bias=False
    )


class Block(nn.Module):
    """Equation 2: y = x + f2(x) + broadcast(f1(mean over frequency of f2(x)))."""

    def __init__(self, inputs: int, channels: int, stride: int, dilation: int, first: bool) -> None:
        super().__init__()
        self.transition = _pointwise(inputs, channels) if first else None
        self.f2 = nn.Sequential(_depthwise(channels, (3, 1), stride), SubSpectralNorm(channels))
        self.f1 = nn.Sequential(
            _depthwise(channels, (1, 3), dilation=dilation),
            nn.BatchNorm2d(channels),
            nn.SiLU(),
            nn.Conv2d(channels, channels, 1, bias=False),
            nn.Dropout2d(DROPOUT),
        )

    def forward(self, x: Tensor) -> Tensor:
        spectral = self.f2(x if self.transition is None else self.transition(x))
        y = spectral + self.f1(spectral.mean(dim=2, keepdim=True))
        return torch.relu(y + x if self.transition is None else y)


def bc_resnet(classes: int, width: float) -> nn.Module:
    inputs, last = round(16 * width), round(32 * width)
    stem = nn.Conv2d(1, inputs, 5, stride=(2, 1), padding=2, bias=False)
    layers: OrderedDict[str, nn.Module] = OrderedDict(
        stem=nn.Sequential(stem, nn.BatchNorm2d(inputs), nn.ReLU())
    )
    for number, (blocks, base, stride, dilation) in enumerate(_STAGES, 1):
        channels = round(base * width)
        rest = (Block(channels, channels, 1, dilation, False) for _ in range(blocks - 1))
        first = Block(inputs, channels, stride, dilation, True)
        layers[f"stage{number}"], inputs = nn.Sequential(first, *rest), channels
    layers.update(
        depthwise=_depthwise(inputs, (5, 5), pad=False),
        pointwise=_pointwise(inputs, last),
        pool=nn.AdaptiveAvgPool2d(1),
        flatten=nn.Flatten(),
        fc=nn.Linear(last, classes),
    )
    return nn.Sequential(layers)
