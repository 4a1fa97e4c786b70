"""The device side of emberfl."""

from emberfl_agent.task import Task

__all__ = ["Task"]
