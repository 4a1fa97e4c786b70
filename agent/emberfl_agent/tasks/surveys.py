"""How a built-in task describes its files. It needs no [params], as those come from the result."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from emberfl_shared.statistics.counting import ColumnCounter

Tick = Callable[[], None]  # to be called now and then; it raises if the work is to stop


class Survey(NamedTuple):
    samples: int
    values: Mapping[str, Any] | list[ColumnCounter]  # as `describe_data` gives them, or counted


class Surveyor(ABC):
    @abstractmethod
    def survey_files(self, data_dir: Path, tick: Tick) -> Survey:
        """All but a test set that came with the data."""
