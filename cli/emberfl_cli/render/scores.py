"""A model's scores: the fleet's, each device's, and the confusion matrix."""

from collections.abc import Iterator, Mapping, Sequence

from emberfl_cli.render import words
from emberfl_cli.render.console import Tinted
from emberfl_cli.render.tables import Cell, section, table
from emberfl_shared.display import scores as score_display
from emberfl_shared.display.scores import SHOWN_DEVICES
from emberfl_shared.views.scores import Scores

SHOWN_METRICS = 8
NAME_WIDTH = 24


def summary(scores: Scores) -> Iterator[tuple[str, Cell]]:
    devices = words.counted(scores.device_count, "device")
    samples = words.counted(scores.samples, "sample")
    yield "Scored on", f"{samples} of {devices}, after round {scores.round}"
    if missing := scores.missing[:SHOWN_DEVICES]:
        yield "Not scored", Tinted(words.listed(missing, scores.missing_count), "yellow")
    if worst := scores.worst:
        yield "Worst site", f"{worst.device}, with {words.scores({worst.metric: worst.value})}"
    for reason in dict.fromkeys(scores.withheld.values()):
        names = [name for name, why in scores.withheld.items() if why == reason]
        yield "No figure", Tinted(f"{', '.join(names)}: {reason}", "yellow")


def tables(scores: Scores, params: Mapping[str, object]) -> list[str]:
    return _by_device(scores) + _confusion(scores, params)


def _by_device(scores: Scores) -> list[str]:
    names = score_display.device_metrics(scores)[:SHOWN_METRICS]

    def row(who: Cell, samples: int, metrics: Mapping[str, float]) -> Sequence[Cell]:
        return who, f"{samples:,}", *(f"{metrics[n]:.4g}" if n in metrics else None for n in names)

    shown = score_display.worst_first(scores)[:SHOWN_DEVICES]
    rows = [row(name, scores.devices[name].samples, scores.devices[name].metrics) for name in shown]
    if not rows:
        return []
    fleet = row(Tinted("(fleet)", "bold"), scores.samples, scores.metrics)
    lines = table(("DEVICE", "SAMPLES", *(_short(n).upper() for n in names)), [fleet, *rows])
    if (more := scores.device_count - sum(scores.devices[name].devices for name in shown)) > 0:
        lines.append(f"and {more:,} more; see --json")
    return section(lines, "Scores by device" + ", the worst first" * bool(scores.worst))


def _confusion(scores: Scores, params: Mapping[str, object]) -> list[str]:
    if matrix := score_display.matrix(scores, params):
        # Long names would make the lines wrap, so the columns take the rows' numbers.
        fits = sum(len(name) + 2 for name in matrix.classes) <= 2 * NAME_WIDTH
        heads = matrix.classes if fits else [f"({n + 1})" for n in range(len(matrix.classes))]
        rows = (
            [_short(name if fits else f"{head} {name}"), *(f"{count:,}" for count in counts)]
            for head, name, counts in zip(heads, matrix.classes, matrix.rows, strict=True)
        )
        title = "Confusion matrix: a row for each true class, a column for each predicted one"
        return section(table(("CLASS", *heads), rows), title)
    wrong = [
        (_short(mistake.true), _short(mistake.predicted), f"{mistake.count:,}")
        for mistake in score_display.mistakes(scores, params)
    ]
    lines = table(("CLASS", "TAKEN FOR", "TIMES"), wrong) if wrong else []
    return section(lines, "Commonest mistakes")


def _short(name: str) -> str:
    return name if len(name) <= NAME_WIDTH else name[: NAME_WIDTH - 3] + "..."
