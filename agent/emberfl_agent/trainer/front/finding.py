"""Finds a model's frozen front by watching it run on two samples, and then tries it out."""

import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from emberfl_agent.trainer.failures import kind_of
from emberfl_agent.trainer.front.front import Front
from emberfl_agent.trainer.placement import each_tensor
from emberfl_agent.trainer.seeding import draws, gpus_in_use


class _Call(NamedTuple):
    name: str
    inputs: Tensor  # copies, as a later layer may work in place
    outputs: Tensor
    follows: bool  # It took what the call before it returned, untouched.


def find_front(
    model: nn.Module,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any] | None = None,
    trained: Iterable[Tensor] = (),
) -> Front | None:
    """For `model(*args, **kwargs)` in its present mode. The model and the generators stay as is.

    The `trained` parameters stay out of it, even if they are frozen just now.
    """
    changing = {*map(id, trained), *(id(p) for p in model.parameters() if p.requires_grad)}
    layers = dict(_frozen_layers(model, changing))
    if not any(map(_has_parameters, layers.values())) or is_opaque(model):
        return None

    def run() -> Any:
        with _leaving_no_trace(model), torch.enable_grad():
            some, named = each_tensor((args, kwargs or {}), _two_rows)
            return model.forward(*some, **named)

    try:
        with _watching(layers) as calls:
            expected = run()
        chain = _first_chain(calls, layers)
        while any(_has_parameters(layers[call.name]) for call in chain):
            front = Front(model, [call.name for call in chain])
            if _can_be_skipped(front, chain[-1].outputs, run, expected) and _is_by_row(
                front, chain[0].inputs, chain[-1].outputs
            ):
                return front
            chain.pop()
    except Exception as error:  # If the model is at fault, the real batch will show it.
        raise_if_passing(error)
    return None


@contextmanager
def _leaving_no_trace(model: nn.Module) -> Iterator[None]:
    """Puts back the generators and the buffers, without a change that autograd would count."""
    of_python, of_numpy = random.getstate(), np.random.get_state()
    buffers = [
        (module, name, buffer, buffer.clone())
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False)
    ]
    try:
        with torch.random.fork_rng(gpus_in_use()):
            yield
    finally:
        random.setstate(of_python)
        np.random.set_state(of_numpy)
        for module, name, buffer, values in buffers:
            if not torch.equal(buffer, values):
                buffer.data.copy_(values)
            if getattr(module, name) is not buffer:
                setattr(module, name, buffer)


def _frozen_layers(
    module: nn.Module, changing: set[int], prefix: str = ""
) -> Iterator[tuple[str, nn.Module]]:
    """The largest that are wholly frozen, except that a front may end within a Sequential."""
    for name, child in module.named_children():
        is_list = type(child).forward in (nn.Sequential.forward, nn.Module.forward)
        if is_list or not changing.isdisjoint(map(id, child.parameters())):
            yield from _frozen_layers(child, changing, f"{prefix}{name}.")
        else:
            yield prefix + name, child


def _has_parameters(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def is_opaque(model: nn.Module) -> bool:
    """Whether it is compiled, or has a hook that might miss a layer's call or see a stand-in."""
    return any(
        type(module).__module__.startswith(("torch.jit", "torch._dynamo"))
        or vars(module).get("_compiled_call_impl")
        or "forward" in vars(module)
        or (module is not model and (module._forward_hooks or module._forward_pre_hooks))  # noqa: SLF001
        for module in model.modules()
    )


def _two_rows(batch: Tensor) -> Tensor:
    """They differ even in a batch of one, and in their range, by which a layer might scale."""
    if not batch.ndim:
        return batch
    other = batch[-1:].flip(list(range(1, batch.ndim)))
    return torch.cat([batch[:1], other / 2 + 0.25 if other.is_floating_point() else other]).detach()


@contextmanager
def _watching(layers: Mapping[str, nn.Module]) -> Iterator[list[_Call]]:
    """Notes the calls, up to the first random draw, that only turn one tensor into another."""
    calls: list[_Call] = []
    at_start = draws()
    latest: Tensor | None = None

    def forward(name: str, *args: Any, **kwargs: Any) -> Any:
        nonlocal latest
        layer, given = layers[name], args[0] if len(args) == 1 and not kwargs else None
        inputs = given.clone() if type(given) is Tensor and _is_batch(given) else None
        follows = inputs is not None and given is latest and torch.equal(inputs, calls[-1].outputs)
        before = _state_of(layer)
        outputs = type(layer).forward(layer, *args, **kwargs)
        is_pure = _state_of(layer) == before and draws() == at_start
        latest = None
        if inputs is not None and _is_batch(outputs) and is_pure:
            calls.append(_Call(name, inputs, outputs.clone(), follows))
            latest = outputs
        return outputs

    for name, layer in layers.items():
        vars(layer)["forward"] = partial(forward, name)
    try:
        yield calls
    finally:
        for layer in layers.values():
            vars(layer).pop("forward", None)


def _is_batch(value: object) -> bool:
    if type(value) is not Tensor or value.layout != torch.strided:
        return False
    return value.shape[:1] == (2,) and not value.requires_grad


def _state_of(layer: nn.Module) -> list[object]:
    """A BatchNorm that gathers statistics changes it, as does a layer that keeps what it saw."""
    attributes = [id(value) for module in layer.modules() for value in vars(module).values()]
    return [*attributes, *((id(buffer), buffer._version) for buffer in layer.buffers())]  # noqa: SLF001


def _first_chain(calls: list[_Call], layers: Mapping[str, nn.Module]) -> list[_Call]:
    starts = [number for number, call in enumerate(calls) if not call.follows]
    for start, end in pairwise([*starts, len(calls)]):
        if any(_has_parameters(layers[call.name]) for call in calls[start:end]):
            return calls[start:end]
    return []


def _can_be_skipped(front: Front, outputs: Tensor, run: Callable[[], Any], expected: Any) -> bool:
    """Not if the model also uses what lies between its layers, as a skip connection does."""
    front.skip(lambda _: outputs.clone())
    try:
        found, wanted = _tensors_in(run()), _tensors_in(expected)
    except Exception as error:
        raise_if_passing(error)
        return False
    finally:
        front.stop_skipping()
    return 0 < len(found) == len(wanted) and all(map(torch.equal, found, wanted))


def _tensors_in(value: Any) -> list[Tensor]:
    found: list[Tensor] = []
    each_tensor(value, lambda tensor: found.append(tensor) or tensor)  # type: ignore[func-returns-value]
    return found


def _is_by_row(front: Front, inputs: Tensor, outputs: Tensor) -> bool:
    """Not if it mixes a batch's samples, or they do not lie along the first dimension."""
    try:
        alone = front.outputs(inputs)
    except Exception as error:
        raise_if_passing(error)
        return False
    tolerance = 1e-2 if outputs.is_cuda or outputs.element_size() < 4 else 1e-4
    return alone.shape == outputs.shape and bool(
        (alone.float() - outputs.float()).norm() <= tolerance * outputs.float().norm()
    )


def raise_if_passing(error: Exception) -> None:
    """Another try at the work would find a front, and so round differently."""
    if kind_of(error) in ("out_of_memory", "nondeterministic"):
        raise error
