"""Each sample's gradient of one parameter, kept in whichever form is cheapest.

The gradient of a linear layer's weight is a sum of outer products, so its norm and a weighted sum
over samples follow from the layer's inputs and the gradients of its outputs, without forming it
(Z. Bu et al., Differentially Private Optimization on Large Model at Small Cost, arXiv:2210.00038).
The first dimension of every tensor here counts the samples.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.grad import conv2d_weight

# Gradients that cancel leave a square so small that rounding could hide all of it.
_ROUNDING = 1e-6
_CACHED_VALUES = 1 << 19

Pair = tuple[int, int]


class SampleGradients(ABC):
    @abstractmethod
    def whole(self) -> Tensor:
        """They are formed."""

    def squared_norms(self) -> Tensor:
        whole = _as_stored(self.whole())[0]
        norms: Tensor = torch.linalg.vector_norm(whole.reshape(len(whole), -1), dim=1)
        return norms.square()

    def add_weighted(self, total: Tensor, weights: Tensor) -> None:
        whole, order = _as_stored(self.whole())
        summed = weights @ whole.reshape(len(whole), -1)
        ordered = total.view(self.whole().shape[1:]).permute(order)
        ordered += summed.view(ordered.shape)

    def cheapest(self) -> "SampleGradients":
        return self


@dataclass
class Formed(SampleGradients):
    gradients: Tensor

    def whole(self) -> Tensor:
        return self.gradients


@dataclass
class OfLinear(SampleGradients):
    inputs: Tensor  # samples x places x input features
    outputs: Tensor  # their gradients: samples x places x output features

    def whole(self) -> Tensor:
        return self.outputs.mT @ self.inputs

    def squared_norms(self) -> Tensor:
        products = (self.inputs @ self.inputs.mT) * (self.outputs @ self.outputs.mT)
        return products.sum((1, 2)) + _ROUNDING * products.abs().sum((1, 2))

    def add_weighted(self, total: Tensor, weights: Tensor) -> None:
        outputs = self.outputs * weights[:, None, None]
        total.view(len(total), -1).addmm_(outputs.flatten(0, 1).T, self.inputs.flatten(0, 1))

    def cheapest(self) -> SampleGradients:
        _, places, inputs = self.inputs.shape
        return self if _is_wide(places, inputs, self.outputs.shape[2]) else Formed(self.whole())


@dataclass
class OfConvolution(SampleGradients):
    """In two dimensions. A sample may hold several pictures, as a video does."""

    inputs: Tensor  # samples x pictures x channels x height x width
    outputs: Tensor  # their gradients
    shape: torch.Size  # of the weight
    stride: Pair
    padding: Pair
    dilation: Pair
    groups: int

    def whole(self) -> Tensor:
        if self.groups > 1:
            return self._as_one_convolution()
        outputs, channels, height, width = self.shape
        whole = self.inputs.new_empty(len(self.inputs), outputs, height * width * channels)
        size = max(_CACHED_VALUES // (self._places * whole.shape[2]), 1)
        for start in range(0, len(whole), size):
            some = slice(start, start + size)
            patches = self._patches(some).movedim(-3, -1)  # Whole pixels are copied faster.
            patches = patches.reshape(len(patches), self._places, -1)
            torch.matmul(self._by_place(some).mT, patches, out=whole[some])
        return torch.unflatten(whole, 2, (height, width, channels)).movedim(-1, 2)

    def cheapest(self) -> SampleGradients:
        if self.groups > 1 or not _is_wide(self._places, self.shape[1:].numel(), self.shape[0]):
            return Formed(self.whole())
        patches = self._patches(slice(None)).reshape(len(self.inputs), self._places, -1)
        return OfLinear(patches, self._by_place(slice(None)))

    @property
    def _places(self) -> int:
        return self.outputs[0, :, 0].numel()

    def _by_place(self, samples: slice) -> Tensor:
        return self.outputs[samples].movedim(2, -1).flatten(1, 3)

    def _patches(self, samples: slice) -> Tensor:
        """What the kernel sees at each place, with the kernel's three dimensions last."""
        rows, columns = self.padding
        patches = F.pad(self.inputs[samples], (columns, columns, rows, rows))
        for n in (0, 1):
            span = (self.shape[2 + n] - 1) * self.dilation[n] + 1
            patches = patches.unfold(3 + n, span, self.stride[n])[..., :: self.dilation[n]]
        return patches.movedim(2, 4)

    def _as_one_convolution(self) -> Tensor:
        """In which each sample has groups of its own."""
        count = len(self.inputs)
        inputs, outputs = (t.transpose(0, 1).flatten(1, 2) for t in (self.inputs, self.outputs))
        shape = (count * self.shape[0], *self.shape[1:])
        gradients: Tensor = conv2d_weight(  # type: ignore[no-untyped-call]
            inputs, shape, outputs, self.stride, self.padding, self.dilation, count * self.groups
        )
        return torch.unflatten(gradients, 0, (count, -1))


@dataclass
class OfEmbedding(SampleGradients):
    rows: Tensor  # samples x places
    outputs: Tensor  # their gradients: samples x places x features
    size: int  # of the table

    def whole(self) -> Tensor:
        count, _, width = self.outputs.shape
        rows = self.rows + self.size * torch.arange(count, device=self.rows.device)[:, None]
        table = self.outputs.new_zeros(count * self.size, width)
        return table.index_add_(0, rows.flatten(), self.outputs.flatten(0, 1)).view(
            count, -1, width
        )

    def squared_norms(self) -> Tensor:
        products = (self.rows[:, :, None] == self.rows[:, None]) * (self.outputs @ self.outputs.mT)
        return products.sum((1, 2)) + _ROUNDING * products.abs().sum((1, 2))

    def add_weighted(self, total: Tensor, weights: Tensor) -> None:
        outputs = self.outputs * weights[:, None, None]
        total.index_add_(0, self.rows.flatten(), outputs.flatten(0, 1))

    def cheapest(self) -> SampleGradients:
        return self if self.rows.shape[1] < self.size else Formed(self.whole())


def combined(uses: Sequence[SampleGradients]) -> SampleGradients:
    """Of a parameter that is used several times. The norm of a sum is not the sum of the norms."""
    if len(uses) == 1:
        return uses[0].cheapest()
    if len(linear := [use for use in uses if isinstance(use, OfLinear)]) == len(uses):
        inputs = torch.cat([use.inputs for use in linear], 1)
        return OfLinear(inputs, torch.cat([use.outputs for use in linear], 1)).cheapest()
    total = uses[0].whole()
    for use in uses[1:]:
        total = total + use.whole().reshape(total.shape)
    return Formed(total)


def _is_wide(places: int, inputs: int, outputs: int) -> bool:
    """Whether comparing a sample's places with each other costs less than forming its gradient."""
    return places * (inputs + outputs) < inputs * outputs


def _as_stored(gradients: Tensor) -> tuple[Tensor, list[int]]:
    """With the parameter's dimensions in the order that flattens without a copy, and that order."""
    order = sorted(range(gradients.ndim - 1), key=lambda dim: -gradients.stride(dim + 1))
    return gradients.permute(0, *(dim + 1 for dim in order)), order
