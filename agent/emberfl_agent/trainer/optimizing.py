"""A task's optimizer and scheduler, driven and saved as one."""

from typing import Any

import torch
from torch import nn

from emberfl_agent.task import Task
from emberfl_agent.trainer.placement import moved


class TaskOptimizer:
    def __init__(self, task: Task, model: nn.Module, steps: int) -> None:
        self._optimizer = task.optimizer(model)
        self._scheduler = task.scheduler(self._optimizer, steps)

    def step(self) -> None:
        self._optimizer.step()
        if self._scheduler is not None:
            self._scheduler.step()

    def state_dict(self) -> dict[str, Any]:
        scheduler = None if self._scheduler is None else self._scheduler.state_dict()
        return {"optimizer": self._optimizer.state_dict(), "scheduler": scheduler}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._optimizer.load_state_dict(state["optimizer"])
        if self._scheduler is not None:
            self._scheduler.load_state_dict(state["scheduler"])
        # torch casts state to its parameter's dtype, which rounds float32 state of bf16 weights.
        parameters = [p for group in self._optimizer.param_groups for p in group["params"]]
        for index, saved in state["optimizer"].get("state", {}).items():
            if isinstance(index, int):
                parameter = parameters[index]
                loaded = self._optimizer.state[parameter]
                for key, value in saved.items():
                    # torch's choice of device stands: it leaves some step counters on the CPU.
                    device = getattr(loaded.get(key), "device", parameter.device)
                    loaded[key] = moved(value, device)


class PlainSgd:
    """`Task.optimizer`'s default, bit for bit.

    Any torch optimizer imports torch._dynamo, which nearly doubles the time to restart.
    """

    def __init__(self, model: nn.Module, learning_rate: float) -> None:
        self._parameters = list(model.parameters())
        self._learning_rate = learning_rate

    def step(self) -> None:
        with torch.no_grad():
            for parameter in self._parameters:
                if parameter.grad is not None:
                    parameter.add_(parameter.grad, alpha=-self._learning_rate)

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


class Proximal:
    """FedProx: pulls the parameters towards the values that they have when this is made."""

    def __init__(self, model: nn.Module, mu: float) -> None:
        self._mu = mu
        self._anchors = [
            (p, p.detach().clone()) for p in model.parameters() if mu and p.requires_grad
        ]

    def add_to_gradients(self) -> None:
        for parameter, anchor in self._anchors:
            pull = (parameter.detach() - anchor).mul_(self._mu)
            parameter.grad = pull if parameter.grad is None else pull.add_(parameter.grad)


def optimizer_for(task: Task, model: nn.Module, steps: int) -> TaskOptimizer | PlainSgd:
    if type(task).optimizer is Task.optimizer and type(task).scheduler is Task.scheduler:
        return PlainSgd(model, task.learning_rate)
    return TaskOptimizer(task, model, steps)
