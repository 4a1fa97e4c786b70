"""Finds every sample's gradient in one backward pass.

The loss runs under torch's `vmap`, where it sees a batch of one sample. So no model or loss can mix
samples: `vmap` computes what it would for each alone, or raises. Every use of a parameter is
intercepted. Linear layers, convolutions and embeddings note their inputs and the gradients of their
outputs. Any other use gets a view of the parameter for each sample, whose gradient torch finds.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from emberfl_agent.trainer.private.sample_gradients import (
    Formed,
    OfConvolution,
    OfEmbedding,
    OfLinear,
    SampleGradients,
    combined,
)

Note = Callable[[Tensor, Tensor], None]  # is given a layer's inputs and its outputs' gradients


class NotInOnePassError(Exception):
    pass


def gradients_of(
    loss: Callable[[Any], Tensor], batches: Sequence[Any], parameters: Sequence[Tensor]
) -> dict[int, SampleGradients]:
    """By the parameter's position, for those that are used. Each of `batches` holds one sample."""
    if any(parameter._backward_hooks for parameter in parameters):  # noqa: SLF001
        raise NotInOnePassError("a hook changes a parameter's gradient")
    count = len(batches)
    views = [p.detach().expand(count, *p.shape).requires_grad_() for p in parameters]
    layers = _Layers(parameters, count)

    def loss_of_one(own_views: list[Tensor], batch: Any) -> Tensor:
        layers.views = own_views
        with layers:
            return loss(batch).reshape(())

    losses = torch.vmap(loss_of_one, randomness="different")(views, _stacked(batches))
    wanted = [layers.anchor, *views, *parameters]
    found = torch.autograd.grad(losses.sum(), wanted, allow_unused=True)
    if any(gradient is not None for gradient in found[1 + len(views) :]):
        raise NotInOnePassError("a parameter is used where it cannot be intercepted")
    uses, layers.uses = layers.uses, defaultdict(list)  # The graph would keep them alive.
    for position, gradient in enumerate(found[1 : 1 + len(views)]):
        if gradient is not None:
            uses[position].append(Formed(_in_full_precision(gradient)))
    return {position: combined(uses.pop(position)) for position in sorted(uses)}


def _stacked(batches: Sequence[Any]) -> Any:
    first = batches[0]
    if isinstance(first, Tensor):
        return torch.stack(list(batches))
    if type(first) in (list, tuple):
        return type(first)(map(_stacked, zip(*batches, strict=True)))
    if type(first) is dict and all(batch.keys() == first.keys() for batch in batches):
        return {key: _stacked([batch[key] for batch in batches]) for key in first}
    raise NotInOnePassError(f"a batch holds a {type(first).__name__}")


class _Layers(TorchFunctionMode):
    def __init__(self, parameters: Sequence[Tensor], count: int) -> None:
        super().__init__()
        self.views: list[Tensor] = []
        self.uses: dict[int, list[SampleGradients]] = defaultdict(list)
        self.anchor = torch.zeros(
            (), requires_grad=True
        )  # Backward passes reach every layer by it.
        self._positions = {id(parameter): n for n, parameter in enumerate(parameters)}
        self._count = count
        self._known: dict[object, Callable[..., Tensor | None]] = {
            F.linear: self._linear,
            F.conv1d: self._conv1d,
            F.conv2d: self._conv2d,
            F.embedding: self._embedding,
        }

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in self._known and len(args) > 1 and id(args[1]) in self._positions:
            inputs = self._own(args[0])
            if (outputs := self._known[func](inputs, *args[1:], **kwargs)) is not None:
                return outputs
        return func(*self._own(args), **{key: self._own(value) for key, value in kwargs.items()})

    def _own(self, value: Any) -> Any:
        """With the sample's own view in place of each parameter."""
        if type(value) in (list, tuple):
            return type(value)(map(self._own, value))
        position = self._positions.get(id(value))
        return value if position is None else self.views[position]

    def _linear(self, inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
        def note(inputs: Tensor, outputs: Tensor) -> None:
            inputs, outputs = self._by_sample(inputs), self._by_sample(outputs)
            self._add(weight, OfLinear(inputs, outputs))
            if bias is not None:
                self._add(bias, Formed(outputs.sum(1)))

        if weight.ndim != 2 or not self._is_plain(bias, weight):
            return None
        layer = partial(F.linear, weight=weight.detach(), bias=_detached(bias))
        return self._run(layer, note, inputs, 1)

    def _conv1d(
        self,
        inputs: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> Tensor | None:
        """As a convolution of pictures with one row."""
        if isinstance(padding, str):
            return None
        stride, padding, dilation = (
            (1, _pair(stride)[0]),
            (0, _pair(padding)[0]),
            (1, _pair(dilation)[0]),
        )
        outputs = self._conv2d(
            inputs.unsqueeze(-2), weight, bias, stride, padding, dilation, groups
        )
        return None if outputs is None else outputs.squeeze(-2)

    def _conv2d(
        self,
        inputs: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> Tensor | None:
        kernel = weight.detach() if weight.ndim == 4 else weight.detach().unsqueeze(2)
        if isinstance(padding, str) or not self._is_plain(bias, weight):
            return None
        settings = (_pair(stride), _pair(padding), _pair(dilation), groups)

        def layer(pictures: Tensor) -> Tensor:
            return F.conv2d(pictures, kernel, _detached(bias), *settings)

        def note(inputs: Tensor, outputs: Tensor) -> None:
            inputs, outputs = self._by_sample(inputs), self._by_sample(outputs)
            self._add(weight, OfConvolution(inputs, outputs, kernel.shape, *settings))
            if bias is not None:
                self._add(bias, Formed(outputs.sum((1, 3, 4))))

        return self._run(layer, note, inputs, 3)

    def _embedding(
        self,
        rows: Tensor,
        weight: Tensor,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
    ) -> Tensor:
        def note(rows: Tensor, outputs: Tensor) -> None:
            if padding_idx is not None:
                outputs = outputs * (rows != padding_idx % len(weight))[:, None]
            used = OfEmbedding(self._by_sample(rows), self._by_sample(outputs), len(weight))
            self._add(weight, used)

        if max_norm is not None or scale_grad_by_freq:
            raise NotInOnePassError("an embedding depends on all the rows of its batch")
        return self._run(partial(F.embedding, weight=weight.detach()), note, rows, 0)

    def _is_plain(self, bias: Tensor | None, weight: Tensor) -> bool:
        """A bias that is computed needs its gradient from torch."""
        if bias is None:
            return True
        is_leaf = id(bias) in self._positions or isinstance(bias, torch.nn.Parameter)
        return is_leaf and bias.shape == weight.shape[:1]

    def _run(
        self, layer: Callable[[Tensor], Tensor], note: Note, inputs: Tensor, dims: int
    ) -> Tensor:
        """`dims` of the inputs' last dimensions are the layer's own."""

        def on_all(stacked: Tensor) -> Tensor:
            lead = stacked.shape[: stacked.ndim - dims]
            folded = stacked.flatten(0, len(lead) - 1)
            outputs = _Tap.apply(layer(folded), folded.detach(), self.anchor, note)  # type: ignore[no-untyped-call]
            unfolded: Tensor = outputs.unflatten(0, lead)
            return unfolded

        # Inputs may be the same for all samples, as positions are, and each needs its own gradient.
        outputs: Tensor = _Unbatched.apply(inputs, self.views[0], on_all)  # type: ignore[no-untyped-call]
        return outputs

    def _by_sample(self, folded: Tensor) -> Tensor:
        return _in_full_precision(torch.unflatten(folded, 0, (self._count, -1)))

    def _add(self, parameter: Tensor, use: SampleGradients) -> None:
        if id(parameter) in self._positions:
            self.uses[self._positions[id(parameter)]].append(use)


def _pair(sizes: int | Sequence[int]) -> tuple[int, int]:
    return (sizes, sizes) if isinstance(sizes, int) else (sizes[0], sizes[-1])


def _in_full_precision(values: Tensor) -> Tensor:
    return values.float() if values.is_floating_point() and values.element_size() < 4 else values


def _detached(bias: Tensor | None) -> Tensor | None:
    return None if bias is None else bias.detach()


class _Unbatched(torch.autograd.Function):
    """Steps out of `vmap`, to call a function with all the samples' inputs, stacked."""

    @staticmethod
    def forward(inputs: Tensor, batched: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
        raise NotInOnePassError("the model applies transforms of its own")

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def vmap(
        info: Any, in_dims: Any, inputs: Tensor, _: Tensor, function: Callable[[Tensor], Tensor]
    ) -> tuple[Tensor, int]:
        if in_dims[0] is None:
            return function(inputs.expand(info.batch_size, *inputs.shape)), 0
        return function(inputs.movedim(in_dims[0], 0)), 0


class _Tap(torch.autograd.Function):
    """Notes the gradient of a layer's outputs, even if they are later changed in place."""

    @staticmethod
    def forward(ctx: Any, outputs: Tensor, inputs: Tensor, anchor: Tensor, note: Note) -> Tensor:
        ctx.mark_dirty(outputs)
        ctx.save_for_backward(inputs)
        ctx.note = note
        return outputs

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None, None]:
        if torch.is_grad_enabled():  # The loss is taking a gradient, as for a penalty on it.
            raise NotInOnePassError("the loss has a backward pass of its own")
        ctx.note(*ctx.saved_tensors, gradients[0])
        return gradients[0], None, None, None
