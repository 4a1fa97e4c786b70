"""The device side of emberfl."""

from emberfl_agent.task import Context, Task
from emberfl_agent.task_params import BadParamsError, Params

__all__ = ["BadParamsError", "Context", "Params", "Task"]
