"""Which plots a study's report shows."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from emberfl_shared.display.charts.bars import bar_chart
from emberfl_shared.display.charts.lines import Point, line_chart
from emberfl_shared.display.charts.scales import time_unit
from emberfl_simulator.quantities import Spread
from emberfl_simulator.reports.summary import (
    Figure,
    Summary,
    figures,
    label,
    setting_keys,
    summarise,
)
from emberfl_simulator.results import RoundResult, RunResult
from emberfl_simulator.study import Run, group_key

MAX_CURVES = 24
MAX_BARS = 60
LEAST_FORECASTS = 20
_TIMES = ("deadline", "checkpoint_cost", "every", "downtime", "_time")
_NAMES = {
    "failed": "Failed assignments",
    "checkpoints_per_100": "Checkpoints per 100 assignments",
    "wasted_steps_each": "Wasted steps per assignment",
    "bytes": "Traffic (bytes)",
    "watt_hours": "Energy (Wh)",
}


def comparisons(study: Sequence[Run], runs: Sequence[RunResult]) -> list[str]:
    """Curves along the setting that has most numbers, and bars if they leave some settings out.

    A stalled job's figures cover fewer rounds, so it is compared with nothing.
    """
    summaries = [summary for summary in summarise(runs) if not summary.stalled]
    if len(summaries) < 2:
        return []
    scenarios = {repr(run.settings): run.scenario for run in study}
    numbers = {
        key: [_number(scenarios[repr(summary.settings)], key) for summary in summaries]
        for key in setting_keys(runs)
    }
    key = max(numbers, key=lambda key: len(set(numbers[key]) - {None}))
    placed = [(x, s) for x, s in zip(numbers[key], summaries, strict=True) if x is not None]
    shown = [
        figure
        for figure in figures(runs)
        if figure.key != "assignments" and any(figure.key in s.figures for s in summaries)
    ]
    places = len({x for x, _ in placed})
    if len(summaries) <= MAX_BARS and (places < 3 or len(placed) < len(summaries)):
        return [_bars(figure, summaries) for figure in shown]
    placed.sort(key=lambda pair: pair[0])
    return [_curves(figure, key, placed) for figure in shown] if places > 1 else []


def progress(runs: Sequence[RunResult]) -> list[str]:
    runs = runs[:MAX_CURVES]
    unit, name = time_unit(max(run.seconds for run in runs))

    def chart(y_label: str, value: Callable[[RoundResult], float | None]) -> str:
        series = {
            label(run.settings): [
                ((round_.start + round_.seconds) / unit, y)
                for round_ in run.rounds
                if (y := value(round_)) is not None
            ]
            for run in runs
        }
        return line_chart(series, x_label=f"Fleet time ({name})", y_label=y_label)

    def metric_chart(metric: str) -> str:
        return chart(f"Validation {metric}", lambda round_: round_.metrics.get(metric))

    rounds = [round_ for run in runs for round_ in run.rounds]
    charts = list(map(metric_chart, sorted({m for round_ in rounds for m in round_.metrics})))
    if any(round_.loss is not None for round_ in rounds):
        charts.append(chart("Training loss", lambda round_: round_.loss))
    elif len(runs) == 1 and len(rounds) > 1:
        charts.append(chart("Updates delivered", lambda round_: len(round_.delivered)))
        charts.append(chart("Wasted steps", lambda round_: round_.cost.wasted_steps))
    return charts


def calibration(runs: Sequence[RunResult]) -> str | None:
    points = [
        (100 * sum(f.predicted for f in tenth) / count, 100 * sum(f.missed for f in tenth) / count)
        for tenth in zip(*(run.calibration for run in runs), strict=True)
        if (count := sum(forecasts.count for forecasts in tenth)) >= LEAST_FORECASTS
    ]
    if not points:
        return None
    series = {"Simulated": points, "A perfect forecast": [(0.0, 0.0), (100.0, 100.0)]}
    return line_chart(series, x_label="Predicted to miss (%)", y_label="Missed (%)")


def _bars(figure: Figure, summaries: list[Summary]) -> str:
    unit, name = _axis(figure, summaries)
    measured = [summary for summary in summaries if figure.key in summary.figures]
    amounts = {label(s.settings): s.figures[figure.key].mean / unit for s in measured}
    return bar_chart(amounts, label=name)


def _curves(figure: Figure, key: str, placed: list[tuple[float, Summary]]) -> str:
    unit, y_label = _axis(figure, [summary for _, summary in placed])
    x_unit, x_name = time_unit(placed[-1][0]) if key.endswith(_TIMES) else (1, "")
    series: dict[str, list[Point]] = {}
    for x, summary in placed:
        if estimate := summary.figures.get(figure.key):
            others = {name: value for name, value in summary.settings.items() if name != key}
            series.setdefault(label(others), []).append((x / x_unit, estimate.mean / unit))
    return line_chart(series, x_label=f"{key} ({x_name})" if x_name else key, y_label=y_label)


def _axis(figure: Figure, summaries: list[Summary]) -> tuple[float, str]:
    if figure.key != "seconds":
        return 1, _NAMES.get(figure.key, figure.heading)
    unit, name = time_unit(max(summary.figures["seconds"].mean for summary in summaries))
    return unit, f"{figure.heading} ({name})"


def _number(value: Any, key: str) -> float | None:
    """A setting as the scenario understood it, so that "2h" is one too."""
    if key.startswith("devices."):
        group, key = group_key(key.removeprefix("devices."), [one.name for one in value.devices])
        value = next(one for one in value.devices if group in (None, one.name))
    for name in key.split("."):
        value = value.get(name) if isinstance(value, dict) else getattr(value, name, None)
    if isinstance(value, Spread) and len(value.values) == 1:
        value = value.values[0]
    return float(value) if type(value) in (int, float) and math.isfinite(value) else None
