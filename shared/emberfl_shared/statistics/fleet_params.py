"""Fills in the [params] of the built-in tasks from the fleet's statistics."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from emberfl_shared.errors import EmberError
from emberfl_shared.settings_file import suggest
from emberfl_shared.text import column_key, folded
from emberfl_shared.wire.statistics import Column

Columns = Mapping[str, Column]

LABEL = "label"  # what the tasks other than `table` call the class
MAX_CATEGORIES = 200
_LABEL_NAMES = (LABEL, "class", "target", "y", "fault", "outcome", "state", "status", "activity")
_CLOCK_WORDS = {"time", "timestamp", "datetime", "date", "ts", "epoch", "unix", "unixtime", "utc"}
_LEAST_CLOCK = 1e9  # in seconds since 1970, or in a finer unit
_MOSTLY = 0.9
_OUTLYING = 10  # A deviation so many times that of the middle values is the outliers' doing.


def completed(task: str, params: Mapping[str, Any], statistics: Columns) -> dict[str, Any]:
    """What `params` says already stays as it is."""
    if statistics and task == "table":
        return _for_table(dict(params), statistics)
    if task in ("images", "speech") and LABEL in statistics and "classes" not in params:
        return {"classes": _classes(LABEL, statistics), **params}
    return dict(params)


def name_in(statistics: Columns, heading: str) -> str:
    """As the statistics spell it."""
    for name in (heading, folded(heading), column_key(heading)):
        if name in statistics:
            return name
    raise EmberError(f"the fleet's data has no column {heading!r}{suggest(heading, statistics)}")


def why_unfit(name: str, column: Column, label: Column) -> str | None:
    """Why a column is no input for a model, unless the job names it."""
    if column.lacking or column.count + column.missing < _MOSTLY * label.count:
        return "some devices or files lack it, and their rows would be skipped"
    if not column.count:
        return "it is empty"
    if column.mean is None and (
        len(column.counts) > MAX_CATEGORIES or column.rare > column.count / 2
    ):
        return "its values hardly repeat; if it is free text, list it under `words`"
    if _CLOCK_WORDS & set(column_key(name).split("_")) and (column.mean or 0) > _LEAST_CLOCK:
        return "it is a clock, and every later reading would lie outside what the model has seen"
    return None


def scale_of(column: Column) -> list[float]:
    """Its centre and spread. They are its mean and deviation, unless outliers swamp those."""
    if len(column.histogram) > 1:
        lows, highs, counts = np.array(column.histogram).T
        shares = counts.cumsum() / counts.sum()
        low, middle, high = np.searchsorted(shares, [0.16, 0.5, 0.84])
        if column.std > _OUTLYING * (spread := (highs[high] - lows[low]) / 2):
            return [float(lows[middle] + highs[middle]) / 2, float(spread)]
    return [column.mean, column.std or 1.0]


def _for_table(params: dict[str, Any], statistics: Columns) -> dict[str, Any]:
    label = params["label"] = params.get("label") or _likely_label(statistics)
    if "classes" not in params:
        params["classes"] = _classes(name_in(statistics, str(label)), statistics)
    if isinstance(params.get("numbers"), list):
        params["numbers"] = {str(x): _scale_named(str(x), statistics) for x in params["numbers"]}
    if params.keys().isdisjoint(("numbers", "categories", "words")):
        own = name_in(statistics, str(label))
        for name, column in sorted(statistics.items()):
            if name == own or why_unfit(name, column, statistics[own]):
                continue
            if column.mean is None:
                params.setdefault("categories", {})[name] = column.classes
            else:
                params.setdefault("numbers", {})[name] = scale_of(column)
    return params


def _scale_named(heading: str, statistics: Columns) -> list[float]:
    column = statistics[name_in(statistics, heading)]
    if column.mean is None:
        raise EmberError(f"the fleet has no numbers in the column {heading!r}")
    return scale_of(column)


def _likely_label(statistics: Columns) -> str:
    fitting = [n for n, c in statistics.items() if len(c.counts) > 1 and c.rare < c.count / 2]
    usual = [name for name in _LABEL_NAMES if name in fitting]
    texts = [name for name in fitting if statistics[name].mean is None]
    if likely := usual or [names[0] for names in (texts, fitting) if len(names) == 1]:
        return likely[0]
    choice = f"one of {', '.join(fitting)}" if fitting else "none has two common values"
    raise EmberError(f"name the column of classes as the label: {choice}")


def _classes(name: str, statistics: Columns) -> list[str]:
    classes = statistics[name].classes
    if len(classes) < 2:
        raise EmberError(
            f"a job needs two classes or more, and of {name!r} the fleet names only {classes}; "
            "rare ones are withheld"
        )
    return classes
