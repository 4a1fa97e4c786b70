"""MNIST on fixed edge detectors and one trained layer.

Noise costs less the fewer parameters there are to learn, and features that are made by hand spend
no privacy (F. Tramèr and D. Boneh, arXiv:2011.11660).
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from emberfl_agent.tasks.mnist import Mnist

DIRECTIONS = 12


class Edges(nn.Module):
    """How strongly the strokes face each direction, in each of 9 x 9 cells."""

    def __init__(self) -> None:
        super().__init__()
        y, x = torch.meshgrid(torch.arange(-2.0, 3), torch.arange(-2.0, 3), indexing="ij")
        angles = torch.arange(DIRECTIONS).view(-1, 1, 1, 1) * 2 * math.pi / DIRECTIONS
        slopes = (x * angles.cos() + y * angles.sin()) * torch.exp(-(x**2 + y**2) / 2)
        self.slopes = nn.Parameter(slopes, requires_grad=False)

    def forward(self, images: Tensor) -> Tensor:
        edges = F.conv2d(images, self.slopes, padding=2).relu()
        strongest = (edges - edges.mean(1, keepdim=True)).relu()
        cells = F.avg_pool2d(strongest, 5, stride=3, padding=1).sqrt().flatten(1)
        return F.layer_norm(cells, cells.shape[1:])


class PrivateMnist(Mnist):
    name = "private-mnist"
    mean, deviation = 0, 1  # The background stays 0, as the padding is.

    def model(self) -> nn.Module:
        return nn.Sequential(Edges(), nn.Linear(DIRECTIONS * 9 * 9, 10))
