"""Runs a model's frozen front apart from the rest, and lets something else stand in for it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from emberfl_shared.errors import EmberError

Replacement = Callable[[Tensor], Tensor]


@dataclass
class _Skipped:
    """Passes from one layer of the front to the next. It is no tensor, so any other use fails."""

    outputs: Tensor  # of the last layer
    layers: int  # that it has been through


class Front:
    """Frozen modules that run one after another, each on what the one before returned."""

    def __init__(self, model: nn.Module, names: Sequence[str]) -> None:
        self.model, self.names = model, list(names)
        self.layers = [model.get_submodule(name) for name in names]
        self.modules = [module for layer in self.layers for module in layer.modules()]
        self.parameters = [parameter for layer in self.layers for parameter in layer.parameters()]

    def outputs(self, inputs: Tensor) -> Tensor:
        return torch.stack([self.output(row) for row in inputs])

    def output(self, row: Tensor) -> Tensor:
        """Alone and from a new copy, as a batch's size, order and layout all change rounding."""
        value = row[None].clone(memory_format=torch.contiguous_format)
        with torch.no_grad():
            for layer in self.layers:
                value = type(layer).forward(layer, value)
        return value[0].contiguous()

    def replace(self, by: Replacement) -> None:
        """From now on, whenever the model is called."""
        around_calls(self.model, lambda _args, _kwargs: self.skip(by), self.stop_skipping)

    def skip(self, by: Replacement) -> None:
        """The model's own forward() still runs. Only its next pass through the front is `by`."""
        unused = [by]

        def forward(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
            given = args[0] if len(args) == 1 and not kwargs else None
            if unused and layer is self.layers[0] and isinstance(given, Tensor):
                given = _Skipped(unused.pop()(given), 0)
            if not isinstance(given, _Skipped):
                return type(layer).forward(layer, *args, **kwargs)
            if layer is not self.layers[given.layers]:
                raise EmberError(
                    "the model does not always run its frozen layers in one order, so their "
                    "outputs cannot be cached. Set fixed_inputs = False"
                )
            is_last = given.layers + 1 == len(self.layers)
            return given.outputs if is_last else _Skipped(given.outputs, given.layers + 1)

        for layer in self.layers:
            vars(layer)["forward"] = partial(forward, layer)

    def stop_skipping(self) -> None:
        for layer in self.layers:
            vars(layer).pop("forward", None)


def around_calls(
    model: nn.Module,
    before: Callable[[tuple[Any, ...], dict[str, Any]], None],
    after: Callable[[], None],
) -> list[RemovableHandle]:
    """A deep copy of the model, such as a teacher, inherits the hooks but is left alone."""
    first = model.register_forward_pre_hook(
        lambda called, args, kwargs: before(args, kwargs) if called is model else None,
        with_kwargs=True,
    )
    last = model.register_forward_hook(
        lambda called, *_: after() if called is model else None, always_call=True
    )
    return [first, last]
