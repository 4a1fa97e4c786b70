"""The work that emberfl and Flower are both given."""

import inspect
from dataclasses import dataclass
from pathlib import Path

from emberfl_agent.tasks.mnist import Mnist

PATIENCE_SECONDS = 900.0  # for any one thing that a benchmark waits for


@dataclass(frozen=True)
class Workload:
    task: type[Mnist]
    shards: list[Path]  # a folder of IDX files for each device
    scratch: Path

    @property
    def task_source(self) -> str:
        return f"{inspect.getfile(self.task)}:{self.task.__name__}"
