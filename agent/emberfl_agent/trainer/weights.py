"""Between a torch model and the named arrays that travel."""

from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import nn

from emberfl_agent.trainer.failures import WorkError
from emberfl_agent.trainer.local_patterns import with_local
from emberfl_shared.errors import EmberError
from emberfl_shared.tensors import Array, Tensors, dtype_named, is_bfloat16
from emberfl_shared.wire.layout import Layout, Role, TensorSpec


def to_array(tensor: torch.Tensor) -> Array:
    """Shares the tensor's memory and strides."""
    if tensor.dtype == torch.bfloat16:
        return tensor.detach().view(torch.int16).numpy(force=True).view(dtype_named("bfloat16"))
    return tensor.numpy(force=True)


def to_tensor(array: Array) -> torch.Tensor:
    """May share the array's memory."""
    array = np.require(array, requirements="W")  # torch has no read-only tensors.
    if is_bfloat16(array.dtype):
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def layout_of(model: nn.Module, local_tensors: Iterable[str] = ()) -> dict[str, TensorSpec]:
    frozen = {id(buffer) for module in frozen_modules(model) for buffer in module.buffers(False)}
    first_names: dict[object, str] = {}
    layout: dict[str, TensorSpec] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided:
            raise EmberError(f"{name} in the model's state_dict is not a dense tensor")
        memory = (tensor.data_ptr() or id(tensor), tensor.dtype, tensor.shape, tensor.stride())
        first = first_names.setdefault(memory, name)
        layout[name] = TensorSpec(
            dtype=dtype_named(str(tensor.dtype).removeprefix("torch.")).name,
            shape=tuple(tensor.shape),
            role=_role(tensor, frozen) if first == name else layout[first].role,
            tied_to=None if first == name else first,
        )
    return with_local(layout, local_tensors)


def frozen_modules(module: nn.Module, inside_frozen: bool = False) -> Iterator[nn.Module]:
    """Those whose parameters are all frozen. One that has none goes with its parent."""
    trained = [parameter.requires_grad for parameter in module.parameters()]
    is_frozen = not any(trained) if trained else inside_frozen
    if is_frozen:
        yield module
    for child in module.children():
        yield from frozen_modules(child, is_frozen)


def enter_training_mode(model: nn.Module) -> None:
    model.train()
    for module in frozen_modules(model):
        if list(module.buffers(recurse=False)):
            module.training = False  # Or a frozen BatchNorm would go on gathering statistics.


def read_weights(model: nn.Module, names: Iterable[str]) -> dict[str, Array]:
    """Views, which the next step overwrites."""
    state = model.state_dict()
    return {name: to_array(state[name]) for name in names}


def load_weights(model: nn.Module, layout: Layout, weights: Tensors) -> None:
    """Copies in place, so that ties and memory formats hold."""
    state = model.state_dict()
    for name, spec in layout.items():
        if (source := spec.tied_to or name) in weights:
            state[name] = to_tensor(weights[source])
    model.load_state_dict(state)


def require_fit(specs: Layout, weights: Tensors, what: str) -> None:
    ours = {name: f"{spec.dtype} {list(spec.shape)}" for name, spec in specs.items()}
    theirs = {name: f"{array.dtype.name} {list(array.shape)}" for name, array in weights.items()}
    for name in sorted(ours.keys() | theirs.keys()):
        if ours.get(name) != theirs.get(name):
            raise WorkError(
                "model_mismatch",
                f"among the {what} tensors, {name} is {ours.get(name, 'absent')} in this "
                f"device's model and {theirs.get(name, 'absent')} in the job's",
            )


def _role(tensor: torch.Tensor, frozen_buffers: set[int]) -> Role:
    if isinstance(tensor, nn.Parameter):
        return "parameter" if tensor.requires_grad else "frozen"
    return "frozen" if id(tensor) in frozen_buffers else "buffer"
