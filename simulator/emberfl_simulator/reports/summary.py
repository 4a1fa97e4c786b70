"""A study's runs, brought together over their seeds."""

import json
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import humanize
from pydantic import JsonValue

from emberfl_shared.durations import spoken
from emberfl_shared.fields import Message
from emberfl_simulator.results import RunResult
from emberfl_simulator.scenario import Group


class Estimate(Message):
    mean: float
    deviation: float | None  # the standard one, between seeds


class Summary(Message):
    settings: dict[str, JsonValue]
    seeds: list[int]
    stalled: dict[int, str]  # why, by seed
    figures: dict[str, Estimate]


@dataclass(frozen=True)
class Figure:
    key: str
    heading: str
    of: Callable[[RunResult], float | None]
    written: Callable[[float], str]


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _per_assignment(amount: float, run: RunResult) -> float | None:
    return amount / run.assignments if run.assignments else None


def _quarantined(run: RunResult) -> int:
    return len({name for round_ in run.rounds for name in round_.quarantined})


# Shown only if some run has any.
_OCCASIONAL = ("late", "empty_places", "quarantined", "missed_target", "epsilon_spent")
FIGURES = (
    Figure("failed", "Failed", lambda run: run.failed, number),
    Figure("assignments", "Out of", lambda run: run.assignments, number),
    Figure("late", "Counted late", lambda run: run.late, number),
    Figure("empty_places", "Empty places", lambda run: run.empty_places, number),
    Figure("quarantined", "Quarantined", _quarantined, number),
    Figure(
        "missed_target", "Missed target", lambda run: run.reached_target is False, "{:.0%}".format
    ),
    Figure(
        "checkpoints_per_100",
        "Checkpoints per 100",
        lambda run: _per_assignment(100 * run.cost.checkpoints, run),
        number,
    ),
    Figure(
        "wasted_steps_each",
        "Wasted steps each",
        lambda run: _per_assignment(run.cost.wasted_steps, run),
        number,
    ),
    Figure("epsilon_spent", "Epsilon spent", lambda run: run.epsilon_spent, number),
    Figure("seconds", "Fleet time", lambda run: run.seconds, spoken),
    Figure(
        "bytes",
        "Traffic",
        lambda run: run.cost.bytes_up + run.cost.bytes_down,
        humanize.naturalsize,
    ),
    Figure(
        "watt_hours",
        "Energy",
        lambda run: run.cost.joules / 3600,
        lambda e: humanize.metric(e, "Wh"),
    ),
)


def figures(runs: Sequence[RunResult]) -> list[Figure]:
    """Those of every run, and then the task's own metrics."""

    def metric(name: str) -> Figure:
        written = "{:.2%}" if name == "accuracy" else "{:.4g}"
        heading = name[:1].upper() + name[1:]
        return Figure(f"metrics.{name}", heading, lambda run: run.metrics.get(name), written.format)

    metrics = map(metric, sorted({name for run in runs for name in run.metrics}))
    return [f for f in (*FIGURES, *metrics) if f.key not in _OCCASIONAL or any(map(f.of, runs))]


def by_settings(runs: Iterable[RunResult]) -> list[list[RunResult]]:
    groups: dict[str, list[RunResult]] = {}
    for run in runs:
        groups.setdefault(json.dumps(run.settings), []).append(run)
    return list(groups.values())


def summarise(runs: Sequence[RunResult]) -> list[Summary]:
    shown = figures(runs)
    return [
        Summary(
            settings=group[0].settings,
            seeds=[run.seed for run in group],
            stalled={run.seed: run.stalled for run in group if run.stalled},
            figures={
                figure.key: _estimate(values)
                for figure in shown
                if (values := [value for value in map(figure.of, group) if value is not None])
            },
        )
        for group in by_settings(runs)
    ]


def table(runs: Sequence[RunResult]) -> tuple[list[str], list[list[str]]]:
    """Headings and rows for people: the settings, then each figure's mean ± deviation."""
    summaries, shown = summarise(runs), figures(runs)
    keys = setting_keys(runs)
    rows = [
        [setting_text(summary.settings.get(key, "")) for key in keys]
        + [_cell(figure, summary) for figure in shown]
        for summary in summaries
    ]
    return [*keys, *(figure.heading for figure in shown)], rows


def stalls(runs: Sequence[RunResult]) -> list[str]:
    """A sentence for each combination of settings under which a job could not go on."""
    sentences = []
    for group in by_settings(runs):
        if stalled := [run for run in group if run.stalled]:
            which = f"{label(group[0].settings)}: " if group[0].settings else ""
            count = f"{len(stalled)} of {len(group)} seeds" if len(group) > 1 else "The run"
            sentences.append(
                f"{which}{count} stalled, and only closed rounds are counted. "
                f"Seed {stalled[0].seed}, {stalled[0].stalled}"
            )
    return sentences


def setting_keys(runs: Iterable[RunResult]) -> list[str]:
    return list(dict.fromkeys(key for run in runs for key in run.settings))


def setting_text(value: JsonValue) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def label(settings: Mapping[str, JsonValue]) -> str:
    return ", ".join(
        setting_text(value) if key == "case" else f"{_brief(key)} {setting_text(value)}"
        for key, value in settings.items()
    )


def _brief(key: str) -> str:
    """Its last part, after the name of the one group that it changes."""
    table, *path = parts = key.split(".")
    one_group = table == "devices" and path and path[0] not in Group.model_fields
    return f"{path[0]} {parts[-1]}" if one_group else parts[-1]


def _estimate(values: list[float]) -> Estimate:
    deviation = statistics.stdev(values) if len(values) > 1 else None
    return Estimate(mean=statistics.fmean(values), deviation=deviation)


def _cell(figure: Figure, summary: Summary) -> str:
    estimate = summary.figures.get(figure.key)
    if estimate is None:
        return "-"
    cell = figure.written(estimate.mean)
    if estimate.deviation and estimate.deviation > 1e-9 * abs(estimate.mean):
        cell += f" ± {figure.written(estimate.deviation)}"
    # Beside the failures, or a job that got nowhere would look like one with none.
    return f"{cell} (stalled)" if summary.stalled and figure.key == "failed" else cell
