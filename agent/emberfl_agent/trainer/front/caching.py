"""Serves a frozen front's outputs from a store, whenever the task calls its model.

An output is stored under a hash of the very input that the front was given, and of the front. So
no change to a file, or augmentation, can be served another's output. Each is computed alone, so it
has the same bits whether it is found or not, and losing the store never changes an update.
"""

import hashlib
import inspect
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from xxhash import xxh3_128_digest

from emberfl_agent.storage.front_store import FrontStore
from emberfl_agent.trainer.fingerprints import digest, own_attributes
from emberfl_agent.trainer.front.finding import find_front, is_opaque, raise_if_passing
from emberfl_agent.trainer.front.front import Front, around_calls
from emberfl_agent.trainer.front.prepacking import is_autocast, is_available, prepacked
from emberfl_agent.trainer.placement import each_tensor
from emberfl_agent.trainer.weights import to_array
from emberfl_shared.tensors import Array, raw_bytes

_MOST_FOUND = 16
_found: dict[tuple[str, str], list[str]] = {}  # fronts' layers, by all that decided them


class _Kind(NamedTuple):
    """Of the outputs of one front for inputs of one shape."""

    identity: bytes
    example: Tensor | None  # None if the front refuses a made-up sample
    settings: list[object]  # held, so that their ids stay theirs
    stamp: list[int]  # It changes when one of them is replaced, or a tensor is written to.


class FrontCache:
    def __init__(self, model: nn.Module, store: FrontStore, provenance: Sequence[object]) -> None:
        """`provenance` names the frozen tensors, and the code and settings that built the model."""
        self._model, self._store, self._provenance = model, store, provenance
        self._modules = list(model.modules())
        # A task may freeze these for a while, but `provenance` does not vouch for them.
        self._trained = [p for p in model.parameters() if p.requires_grad]
        self._fronts: dict[tuple[bool, ...], Front | None] = {}  # by the modules' modes
        self._kinds: dict[object, _Kind] = {}
        self._kernels: dict[bytes, AbstractContextManager[object]] = {}
        self._samples = 0
        self._skipping: Front | None = None
        self.names: list[str] = []  # of the layers that were served last
        self.seen: set[bytes] | None = None  # A check sets this, to learn the keys in use.
        self._hooks = around_calls(model, self._begin_call, self._end_call)

    def close(self) -> None:
        """The hooks form a cycle, which would keep each round's model until a full collection."""
        for hook in self._hooks:
            hook.remove()

    def serve(self, samples: int) -> None:
        """From now on, if the store has room for so many. No cut may change that number."""
        self._samples = samples

    def _begin_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not self._samples or is_autocast():
            return
        modes = tuple(module.training for module in self._modules)
        if modes not in self._fronts:
            self._fronts[modes] = self._find(args, kwargs)
        if front := self._fronts[modes]:
            self._skipping = front
            front.skip(lambda inputs: self._outputs(front, inputs))

    def _find(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Front | None:
        """Finding it takes about as long as six samples do, so the next round is spared that."""
        if is_opaque(self._model):
            return None
        described = [(type(module).__name__, own_attributes(module)) for module in self._modules]
        trained = [parameter.requires_grad for parameter in self._model.parameters()]
        given = each_tensor((args, kwargs), lambda tensor: tensor.new_empty(0, *tensor.shape[1:]))
        key = (repr((self._provenance, given, trained)), digest(described))
        if key not in _found:
            if len(_found) >= _MOST_FOUND:
                _found.clear()
            front = find_front(self._model, args, kwargs, self._trained)
            _found[key] = front.names if front else []
        return Front(self._model, _found[key]) if _found[key] else None

    def _end_call(self) -> None:
        if self._skipping:
            self._skipping.stop_skipping()
        self._skipping = None

    def _outputs(self, front: Front, inputs: Tensor) -> Tensor:
        trains = (parameter.requires_grad for parameter in front.parameters)
        if inputs.requires_grad or not len(inputs) or is_autocast() or any(trains):
            return _plainly(front, inputs)
        outputs: Tensor = _ByRow.apply(inputs, lambda rows: self._look_up(front, rows))  # type: ignore[no-untyped-call]
        return outputs

    def _look_up(self, front: Front, inputs: Tensor) -> Tensor:
        identity, example, *_ = self._kind_of(front, inputs[0])
        if example is None or not self._store.has_room(self._samples, example.nbytes):
            return _plainly(front, inputs)
        self.names = front.names
        keys = [_key(identity, row) for row in to_array(inputs.cpu())[:, None]]
        found, new = self._store.get(keys), {}
        for key, row in zip(keys, inputs, strict=True):
            if key not in found:
                with self._kernels_for(identity, front):
                    output = front.output(row)
                if output.shape != example.shape:  # It depends on the values, so rows do not stack.
                    return _plainly(front, inputs)
                found[key] = new[key] = bytes(raw_bytes(to_array(output)))
        self._store.put(new)
        if self.seen is not None:
            self.seen.update(keys)
        joined = torch.frombuffer(bytearray().join(map(found.__getitem__, keys)), dtype=torch.uint8)
        # The copy is aligned as torch's own tensors are, on which rounding may depend.
        return joined.view(example.dtype).view(-1, *example.shape).to(inputs.device, copy=True)

    def _kernels_for(self, identity: bytes, front: Front) -> AbstractContextManager[object]:
        """They hold a copy of the weights, so only the latest are kept."""
        if identity not in self._kernels:
            self._kernels = {identity: prepacked(front.parameters)}
        return self._kernels[identity]

    def _kind_of(self, front: Front, row: Tensor) -> _Kind:
        """A made-up sample's output stands for what no name shows, such as the kernels in use."""
        kind, settings = (front, row.dtype, row.shape), _settings_of(front)
        tensors = (*front.parameters, *(value for value in settings if isinstance(value, Tensor)))
        stamp = [*map(id, settings), *(tensor._version for tensor in tensors)]  # noqa: SLF001
        if (known := self._kinds.get(kind)) and known.stamp == stamp:
            return known
        heeding = set(filter(_heeds_mode, set(map(type, front.modules))))
        modes = [module.training for module in front.modules if type(module) in heeding]
        facts = (*self._provenance, *_processor(row.device), front.names, modes, *kind[1:])
        identity = hashlib.sha256(f"{facts} {digest(settings)}".encode())
        if (example := _example(front, row)) is not None:
            identity.update(raw_bytes(to_array(example)))
        self._kinds[kind] = _Kind(identity.digest()[:16], example, settings, stamp)
        return self._kinds[kind]


class _ByRow(torch.autograd.Function):
    """Under `vmap`, as in a private step, only such a function sees the samples' values."""

    @staticmethod
    def forward(inputs: Tensor, look_up: Callable[[Tensor], Tensor]) -> Tensor:
        return look_up(inputs)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        """There is no gradient to prepare for."""

    @staticmethod
    def vmap(_info: Any, dims: Any, inputs: Tensor, look_up: Any) -> tuple[Tensor, int]:
        inputs = inputs.movedim(dims[0], 0)
        return look_up(inputs.flatten(0, 1)).unflatten(0, inputs.shape[:2]), 0


def _example(front: Front, like: Tensor) -> Tensor | None:
    noise = torch.rand(like.shape, generator=torch.Generator().manual_seed(0))
    try:
        return front.output((noise if like.is_floating_point() else noise * 2).to(like))
    except Exception as error:
        raise_if_passing(error)
        return None


def _heeds_mode(kind: type) -> bool:
    """Whether its methods read `training`. If none does, scoring shares training's outputs."""
    members = (m for base in kind.__mro__ if base is not nn.Module for m in vars(base).values())
    functions = filter(inspect.isfunction, (getattr(m, "fget", m) for m in members))
    codes = (getattr(inspect.unwrap(function), "__code__", None) for function in functions)
    return any(code is None or "training" in code.co_names for code in codes)


def _settings_of(front: Front) -> list[object]:
    """All but its parameters and mode."""
    return [
        value
        for module in front.modules
        for name, value in (*own_attributes(module).items(), *module._buffers.items())  # noqa: SLF001
        if name not in ("training", "forward")
    ]


def _plainly(front: Front, value: Tensor) -> Tensor:
    for layer in front.layers:
        value = type(layer).forward(layer, value)
    return value


def _key(identity: bytes, row: Array) -> bytes:
    """SHA-256 would take a third of a cached step, and the inputs are the device's own."""
    return identity + xxh3_128_digest(raw_bytes(row))


def _processor(device: torch.device) -> tuple[object, ...]:
    if device.type == "cuda":
        return torch.__version__, torch.cuda.get_device_name(device)
    capability = torch.backends.cpu.get_cpu_capability()
    return torch.__version__, capability, is_available(), torch.get_num_threads()
