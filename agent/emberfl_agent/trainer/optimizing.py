"""A task's optimizer and scheduler, driven and saved as one."""

from collections.abc import Mapping
from functools import partial
from typing import Any, Protocol

import torch
from torch import nn

from emberfl_agent.task import Task
from emberfl_agent.trainer import unsupported
from emberfl_agent.trainer.placement import moved
from emberfl_shared.wire.protocol import Recipe


class Resumable(Protocol):
    def outside(self) -> list[torch.Tensor]:
        """What it trains that is no part of the model."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


class Proximal:
    """FedProx: pulls the parameters towards the values that they have when this is made."""

    def __init__(self, model: nn.Module, mu: float) -> None:
        self._mu = mu
        self._anchors = [(p, p.detach().clone()) for p in model.parameters() if p.requires_grad]
        tables = [m for m in model.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag)]
        self._sparse = {id(table.weight) for table in tables if table.sparse}

    def add_to_gradients(self, *, keep_sparse: bool) -> None:
        for parameter, anchor in self._anchors:
            pull, gradient = (parameter.detach() - anchor).mul_(self._mu), parameter.grad
            sparse = id(parameter) in self._sparse if gradient is None else gradient.is_sparse
            if keep_sparse and sparse:  # Rows that have not moved are not pulled.
                pull = pull.to_sparse(1 if gradient is None else gradient.sparse_dim())
            parameter.grad = pull if gradient is None else pull.add_(gradient)


class TaskOptimizer:
    def __init__(
        self, task: Task, model: nn.Module, steps: int, proximal: Proximal | None = None
    ) -> None:
        self._optimizer: Any = task.optimizer(model)
        unsupported.check_optimizer(self._optimizer)
        self._scheduler: Any = task.scheduler(self._optimizer, steps)
        if isinstance(self._scheduler, list | tuple | Mapping):
            self._scheduler = _Schedulers(self._scheduler)
        elif self._scheduler is not None:
            unsupported.check_scheduler(self._scheduler)
        self._model = model
        # Opacus's optimizer replaces the gradients with private ones, and then steps this one.
        self._inner: Any = getattr(self._optimizer, "original_optimizer", self._optimizer)
        self._proximal = proximal
        if proximal is not None and self._inner is not self._optimizer:
            self._inner.register_step_pre_hook(lambda *_: self._pull())
        self._takes_dense = not isinstance(self._inner, torch.optim.SparseAdam) and any(
            kind.__module__.startswith("torch.optim") and kind is not torch.optim.Optimizer
            for kind in type(self._inner).__mro__
        )

    def outside(self) -> list[torch.Tensor]:
        return _outside(self._model, _parameters_of(self._optimizer))

    def zero_grad(self) -> None:
        if hasattr(self._optimizer, "zero_grad"):
            self._optimizer.zero_grad()

    def _pull(self) -> None:
        if self._proximal is not None:
            self._proximal.add_to_gradients(keep_sparse=not self._takes_dense)

    def step(self) -> None:
        if self._inner is self._optimizer:
            self._pull()
        self._optimizer.step()
        if self._scheduler is not None:
            self._scheduler.step()

    def state_dict(self) -> dict[str, Any]:
        scheduler = None if self._scheduler is None else self._scheduler.state_dict()
        return {"optimizer": self._optimizer.state_dict(), "scheduler": scheduler}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        _load(self._optimizer, state["optimizer"])
        if self._scheduler is not None:
            self._scheduler.load_state_dict(state["scheduler"])


class OwnOptimizers:
    """Those that a task steps itself. Their gradients last until they step, also through a cut."""

    def __init__(self, task: Task, model: nn.Module, steps: int) -> None:
        self.given = task.optimizer(model)
        self._each = _listed(self.given)
        for optimizer in self._each:
            unsupported.check_resumable(optimizer, "optimizer")
        self._schedulers = _Schedulers(task.scheduler(self.given, steps))
        self._held = [set(map(id, _parameters_of(optimizer))) for optimizer in self._each]
        trained = {id(p): p for optimizer in self._each for p in _parameters_of(optimizer)}
        self._outside = _outside(model, list(trained.values()))
        self._parameters = [*model.parameters(), *self._outside]
        self._watched: set[int] = set()
        self._stepped: set[int] = set()
        for index, optimizer in enumerate(self._each):
            inner = getattr(optimizer, "original_optimizer", optimizer)
            if isinstance(inner, torch.optim.Optimizer):
                inner.register_step_post_hook(partial(_note, self._stepped, index))
                self._watched.add(index)
        self._clear(but=set())

    def outside(self) -> list[torch.Tensor]:
        return self._outside

    def end_step(self) -> None:
        self._clear(but={p for index in self._watched - self._stepped for p in self._held[index]})
        self._stepped.clear()
        self._schedulers.step()

    def _clear(self, but: set[int]) -> None:
        for parameter in self._parameters:
            if id(parameter) not in but:
                parameter.grad = None

    def state_dict(self) -> dict[str, Any]:
        return {
            "optimizers": [optimizer.state_dict() for optimizer in self._each],
            "schedulers": self._schedulers.state_dict(),
            "gradients": [parameter.grad for parameter in self._parameters],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for optimizer, saved in zip(self._each, state["optimizers"], strict=True):
            _load(optimizer, saved)
        self._schedulers.load_state_dict(state["schedulers"])
        for parameter, gradient in zip(self._parameters, state["gradients"], strict=True):
            parameter.grad = moved(gradient, parameter.device)


class _Schedulers:
    def __init__(self, given: object) -> None:
        self._each = _listed(given)
        for scheduler in self._each:
            unsupported.check_scheduler(scheduler)

    def step(self) -> None:
        for scheduler in self._each:
            scheduler.step()

    def state_dict(self) -> list[Any]:
        return [scheduler.state_dict() for scheduler in self._each]

    def load_state_dict(self, state: list[Any]) -> None:
        for scheduler, saved in zip(self._each, state, strict=True):
            scheduler.load_state_dict(saved)


class PlainSgd:
    """`Task.optimizer`'s default, bit for bit.

    Any torch optimizer imports torch._dynamo, which nearly doubles the time to restart.
    """

    def __init__(
        self, model: nn.Module, learning_rate: float, proximal: Proximal | None = None
    ) -> None:
        self._parameters = list(model.parameters())
        self._learning_rate, self._proximal = learning_rate, proximal

    def outside(self) -> list[torch.Tensor]:
        return []

    def zero_grad(self) -> None:
        pass  # It has only the model's gradients.

    def step(self) -> None:
        if self._proximal is not None:
            self._proximal.add_to_gradients(keep_sparse=False)
        with torch.no_grad():
            for parameter in self._parameters:
                if parameter.grad is not None:
                    parameter.add_(parameter.grad, alpha=-self._learning_rate)

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


def optimizer_for(
    task: Task, model: nn.Module, recipe: Recipe, steps: int
) -> TaskOptimizer | PlainSgd:
    proximal = Proximal(model, recipe.proximal_mu) if recipe.proximal_mu else None
    if type(task).optimizer is Task.optimizer and type(task).scheduler is Task.scheduler:
        return PlainSgd(model, task.learning_rate, proximal)
    return TaskOptimizer(task, model, steps, proximal)


def _listed(given: object) -> list[Any]:
    if isinstance(given, Mapping):
        return list(given.values())
    return [] if given is None else list(given) if isinstance(given, list | tuple) else [given]


def _parameters_of(optimizer: object) -> list[torch.Tensor]:
    return [p for group in getattr(optimizer, "param_groups", ()) for p in group["params"]]


def _outside(model: nn.Module, parameters: list[torch.Tensor]) -> list[torch.Tensor]:
    inside = set(map(id, (*model.parameters(), *model.buffers())))
    return [parameter for parameter in parameters if id(parameter) not in inside]


def _note(stepped: set[int], index: int, *_: object) -> None:
    stepped.add(index)


def _load(optimizer: Any, state: dict[str, Any]) -> None:
    optimizer.load_state_dict(state)
    # torch casts state to its parameter's dtype, which rounds float32 state of bf16 weights.
    parameters = _parameters_of(optimizer)
    for index, saved in state.get("state", {}).items():
        if isinstance(index, int):
            parameter = parameters[index]
            loaded = optimizer.state[parameter]
            for key, value in saved.items():
                # torch's choice of device stands: it leaves some step counters on the CPU.
                device = getattr(loaded.get(key), "device", parameter.device)
                loaded[key] = moved(value, device)
