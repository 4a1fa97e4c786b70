"""Convolves one picture at a time about as fast as a batch, on an x86 CPU.

torch rearranges a convolution's weights at each call, which for one picture takes as long as the
arithmetic does. Frozen weights need that only once. These are the operators that torch's compiler
uses for the same purpose.
"""

import functools
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


def prepacked(weights: Iterable[Tensor]) -> AbstractContextManager[object]:
    """May be entered again and again, for as long as the weights stay as they are."""
    fit = [w for w in weights if w.ndim == 4 and w.dtype == torch.float32 and w.is_cpu]
    return _Prepacked(fit) if fit and is_available() else nullcontext()


@functools.cache
def is_available() -> bool:
    if not torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        return False
    weight, picture = torch.ones(1, 1, 2, 2), torch.ones(1, 1, 3, 3)
    try:
        found = _Prepacked([weight]).conv2d(picture, weight, None, (1, 1), (0, 0), (1, 1), 1)
    except (AttributeError, RuntimeError):  # They are not public, and a build may lack them.
        return False
    return torch.equal(found, torch.full((1, 1, 2, 2), 4.0))


def is_autocast() -> bool:
    return bool(torch._C._is_any_autocast_enabled())  # noqa: SLF001


class _Prepacked(TorchFunctionMode):
    def __init__(self, weights: list[Tensor]) -> None:
        super().__init__()
        self._weights = {id(weight): weight for weight in weights}
        self._packed: dict[object, Tensor] = {}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is torch.conv2d and len(args) == 7 and id(args[1]) in self._weights:
            picture, sizes = args[0], args[3:6]
            is_usual = all(isinstance(pair, tuple) and len(pair) == 2 for pair in sizes)
            fits = picture.ndim == 4 and picture.dtype == torch.float32
            if is_usual and fits and not is_autocast():
                return self.conv2d(*args)
        return func(*args, **kwargs or {})

    def conv2d(
        self, picture: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any
    ) -> Tensor:
        stride, padding, dilation, groups = settings
        how, mkldnn = (padding, stride, dilation, groups), torch.ops.mkldnn
        if (key := (id(weight), picture.shape, how)) not in self._packed:
            self._packed[key] = mkldnn._reorder_convolution_weight(weight, *how, picture.shape)  # noqa: SLF001
        convolve = mkldnn._convolution_pointwise  # noqa: SLF001
        output: Tensor = convolve(picture, self._packed[key], bias, *how, "none", [], "")
        # It has its channels last, which would fail a view() in a model that does not.
        return output.contiguous() if picture.is_contiguous() and weight.is_contiguous() else output
