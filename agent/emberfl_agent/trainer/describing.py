"""Makes a device's report on its data, from a task's `describe_data` or a built-in's files."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from emberfl_agent.task import Task
from emberfl_agent.tasks.surveys import Survey, Surveyor, Tick
from emberfl_agent.trainer import hooks
from emberfl_agent.trainer.failures import NoSamplesError, WorkError, reading_data
from emberfl_agent.trainer.unsupported import checked_dataset
from emberfl_shared.errors import EmberError
from emberfl_shared.statistics import counting
from emberfl_shared.statistics.counting import ColumnCounter
from emberfl_shared.wire.statistics import DataReport


def report_of(
    task: Task, data_dir: Path, min_samples: int, tick: Tick = lambda: None
) -> DataReport:
    """A task that describes nothing still has its samples counted."""
    with reading_data():
        if isinstance(task, Surveyor) and _reads_as_built_in(task):
            survey = task.survey_files(data_dir, tick)
        else:
            dataset = checked_dataset(task.dataset(data_dir))
            describes = hooks.uses(type(task), "describe_data") and len(dataset) >= min_samples
            survey = Survey(len(dataset), _named(task.describe_data(dataset)) if describes else {})
    if not survey.samples:
        raise NoSamplesError(f"there are no samples in {data_dir}")
    if survey.samples < min_samples:
        raise WorkError(
            "report_withheld",
            f"this device has {survey.samples} samples, and sends no report that rests on under "
            f"{min_samples}. Add samples, or lower min_samples in settings.toml",
        )
    if isinstance(survey.values, list):
        counted = counting.report(survey.samples, survey.values, min_samples)
        return counted.model_copy(update={"surveys": 1})
    return report_from(survey.values, survey.samples, min_samples)


def report_from(values: Mapping[str, Any], samples: int, min_samples: int) -> DataReport:
    counters: list[ColumnCounter] = []
    for name, given in values.items():
        try:
            counters += _counters(name, _array(given))
            counting.require_few_columns(len(counters))
        except EmberError as error:
            raise WorkError("bad_description", f"describe_data(), {name!r}: {error}") from None
    return counting.report(samples, counters, min_samples)


def _reads_as_built_in(task: Task) -> bool:
    own = type(task)
    is_built_in = own.dataset.__module__.startswith("emberfl_agent.tasks.")
    return is_built_in and not hooks.uses(own, "describe_data")


def _named(values: Any) -> Mapping[str, Any]:
    if values is None:
        return {}
    if hasattr(values, "items"):  # as a pandas DataFrame has
        named = dict(values.items())
        if all(isinstance(name, str) for name in named):
            return named
    raise WorkError(
        "bad_description",
        "describe_data() must return a dict of the samples' values by name, such as "
        '{"temperature": [20.5, 21.0], "fault": ["none", "leak"]}',
    )


def _array(given: Any) -> NDArray[Any]:
    if isinstance(given, torch.Tensor):
        given = given.detach().cpu()
        return np.asarray(given.double() if given.is_floating_point() else given)
    if hasattr(given, "__array__"):
        return np.asarray(given)
    if isinstance(given, str | bytes | Mapping) or not hasattr(given, "__iter__"):
        return np.zeros(())
    items = [item.tolist() if isinstance(item, torch.Tensor) else item for item in given]
    try:
        # Left to itself, NumPy would turn a NaN among labels into the label "nan".
        return np.array(items, object if any(isinstance(x, str) for x in items) else None)
    except ValueError:
        raise EmberError("its samples' vectors differ in length") from None


def _counters(name: str, values: NDArray[Any]) -> list[ColumnCounter]:
    if values.ndim not in (1, 2) or 0 in values.shape[1:]:
        raise EmberError(
            "give one number, vector or label for each sample, and emberfl will sum them; "
            + (f"this has the shape {list(values.shape)}" if values.ndim else "this is no list")
        )
    if values.ndim == 2:
        counting.require_few_columns(width := values.shape[1])
        counters = [ColumnCounter(name, width, place) for place in range(width)]
        for counter, numbers in zip(counters, _numbers(values).T, strict=True):
            counter.add_numbers(numbers)
        return counters
    counter = ColumnCounter(name)
    if values.dtype.kind in "UO" and any(isinstance(value, str) for value in values):
        labels = Counter(str(x) for x in values.tolist() if x is not None and x == x and x != "")
        counter.add_labels(labels)
        counter.missing = len(values) - labels.total()
        return [counter]
    counter.add_numbers(numbers := _numbers(values))
    distinct, counts = np.unique(numbers[np.isfinite(numbers)] + 0.0, return_counts=True)
    if len(distinct) <= counting.MOST_WHOLE and not np.any(distinct % 1):
        counter.add_labels({f"{x:.0f}": int(n) for x, n in zip(distinct, counts, strict=True)})
    return [counter]


def _numbers(values: NDArray[Any]) -> NDArray[np.float64]:
    try:
        if values.dtype.kind in "biufO":
            return values.astype(np.float64)
    except (TypeError, ValueError, OverflowError):
        pass
    raise EmberError("its values must be real numbers, vectors of them, or strings")
