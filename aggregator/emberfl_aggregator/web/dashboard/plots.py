"""The charts that pages embed. `charts` escapes all text itself."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from markupsafe import Markup

from emberfl_shared.display.charts.lines import Point, line_chart
from emberfl_shared.display.charts.timeline import timeline_chart, timeline_keys
from emberfl_shared.display.scores import ranked
from emberfl_shared.views import RoundFigures
from emberfl_shared.views.timeline import Timeline

CURVE_POINTS = 500
MOST_METRICS = 5  # A task may report fifty.
SAME_CHART = ("f1", "precision", "recall")  # They share a scale, and are read together.


def curves(rounds: Sequence[RoundFigures]) -> list[Markup]:
    scores, training = _points(rounds)
    losses = {"validation": scores.pop("loss", []), "training": training}
    together = {name: scores.pop(name) for name in SAME_CHART if name in scores}
    charts = [(name, {"validation": scores[name]}) for name in ranked(scores)[:MOST_METRICS]]
    charts.insert(1, (", ".join(together), together))
    charts.insert(1, ("loss", {name: points for name, points in losses.items() if points}))
    return [
        Markup(line_chart(series, x_label="round", y_label=name))
        for name, series in charts
        if series
    ]


def compared(histories: Mapping[str, Sequence[RoundFigures]]) -> list[Markup]:
    """Every chart lists every job, so that each keeps its colour."""
    points = {job: _points(rounds) for job, rounds in histories.items()}
    names = ranked({name for scores, _ in points.values() for name in scores} - {"loss"})
    charts = [
        (f"validation {name}", {job: scores[name] for job, (scores, _) in points.items()})
        for name in [*names[:1], "loss", *names[1:MOST_METRICS]]
    ]
    charts.insert(2, ("training loss", {job: losses for job, (_, losses) in points.items()}))
    return [
        Markup(line_chart(series, x_label="round", y_label=name))
        for name, series in charts
        if any(series.values())
    ]


def _points(rounds: Sequence[RoundFigures]) -> tuple[dict[str, list[Point]], list[Point]]:
    """Of each score, and of the training loss."""
    scores: dict[str, list[Point]] = defaultdict(list)
    rounds = [round_ for round_ in rounds if not round_.undone]
    for round_ in rounds:
        for name, value in round_.metrics.items():
            scores[name].append((round_.number, value))
    return scores, [(round_.number, round_.loss) for round_ in rounds if round_.loss is not None]


def timeline(drawn: Timeline) -> dict[str, object]:
    """With its keys apart, for the page to set above the lanes."""
    return {
        "chart": Markup(timeline_chart(drawn, with_keys=False)),
        "keys": [(Markup(shape), name) for shape, name in timeline_keys(drawn.lanes)],
    }
