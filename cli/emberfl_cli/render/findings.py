"""What `emberfl data` and `emberfl evaluate` found."""

from collections.abc import Iterator, Mapping, Sequence

from emberfl_cli.render import scores as score_lines
from emberfl_cli.render import words
from emberfl_cli.render.console import Tinted, one_line, out
from emberfl_cli.render.tables import Cell, facts, section, table
from emberfl_shared.display.figures import digits_for
from emberfl_shared.display.scores import SHOWN_DEVICES
from emberfl_shared.views.findings import Findings, FleetData
from emberfl_shared.views.scores import Scores
from emberfl_shared.wire.statistics import Column

SHOWN_LABELS, SHOWN_PLACES = 12, 16
_BARS, _PLAIN_BARS = " ▁▂▃▄▅▆▇█", " .:-=+*#@"


def absences(found: Findings) -> dict[str, object]:
    """For `--json`."""
    return {
        "missing": list(found.missing),
        "missing_count": found.missing_count,
        "missing_because": found.missing,
    }


def evaluation(
    title: str, found: Findings, scores: Scores, params: Mapping[str, object]
) -> list[str]:
    head: list[tuple[str, Cell]] = [
        ("Model", title),
        ("Scores", words.scores(scores.metrics)),
        ("Scored on", _rests_on(scores.samples, scores.device_count)),
        *(fact for fact in score_lines.summary(scores) if fact[0] in ("Worst site", "No figure")),
    ]
    return facts(head) + score_lines.tables(scores, params) + missing(found)


def fleet_data(found: Findings, data: FleetData) -> list[str]:
    lines = facts([("Task", found.task), ("Rests on", _rests_on(data.samples, data.device_count))])
    if not data.columns and not data.withheld:
        lines += ["", "For more than counts, give the task a describe_data method."]
    numbers = [row for name, column in data.columns.items() for row in _numbers(name, column)]
    headings = ("NUMBERS", "COUNT", "MISSING", "MEAN", "SPREAD", "HISTOGRAM")
    lines += section(table(headings, numbers) if numbers else [])
    labels = [_labels(name, column) for name, column in data.columns.items() if _is_labels(column)]
    lines += section(table(("LABELS", "COUNT", "MISSING", "SHARES"), labels) if labels else [])
    return lines + _devices(data) + withheld(data) + missing(found)


def withheld(data: FleetData) -> list[str]:
    return section([one_line(line) for line in data.withheld], "Withheld")


def missing(found: Findings) -> list[str]:
    rows = [(name, Tinted(why, "yellow")) for name, why in found.missing.items()][:SHOWN_DEVICES]
    lines = table(("MISSING", "WHY"), rows) if rows else []
    return section(lines + _more(found.missing_count - len(rows)))


def _devices(data: FleetData) -> list[str]:
    shown = sorted(data.devices.items(), key=lambda pair: not pair[1].differences)[:SHOWN_DEVICES]
    rows = [(name, f"{own.samples:,}", "; ".join(own.differences)) for name, own in shown]
    lines = table(("DEVICE", "SAMPLES", "DIFFERS FROM THE TYPICAL DEVICE"), rows) if rows else []
    return section(lines + _more(len(data.devices) - len(rows)))


def _is_labels(column: Column) -> bool:
    return column.mean is None or 0 < len(column.counts) <= SHOWN_LABELS


def _numbers(name: str, column: Column) -> Iterator[Sequence[Cell]]:
    if isinstance(column.mean, list):
        places = column.places or [
            Column(count=column.count, mean=mean, std=std)
            for mean, std in zip(column.mean, column.std, strict=True)
        ]
        for place, part in enumerate(places[:SHOWN_PLACES]):
            yield from _numbers(f"{name}[{place}]", part)
        if len(places) > SHOWN_PLACES:
            yield (f"{name}[...]", None, None, None, None, _more(len(places) - SHOWN_PLACES)[0])
    elif column.mean is not None:
        mean = f"{column.mean:.{digits_for(column.mean, column.std)}g}"
        counts = f"{column.count:,}", f"{column.missing:,}"
        yield name, *counts, mean, f"{column.std:.3g}", _histogram(column.histogram)


def _labels(name: str, column: Column) -> Sequence[Cell]:
    commonest = sorted(column.shares.items(), key=lambda pair: -pair[1])
    shares = [f"{label} {share:.1%}" for label, share in commonest[:SHOWN_LABELS]]
    rare = [f"(rare) {column.rare / column.count:.1%}"] if column.rare else []
    text = ", ".join(filter(None, [words.listed(shares, len(commonest)), *rare]))
    return name, f"{column.count:,}", f"{column.missing:,}", text


def _histogram(bins: Sequence[tuple[float, float, int]]) -> str | None:
    """A gap that is too long to draw shows as `~`."""
    if not bins:
        return None
    marks = _BARS if "utf" in out.encoding.lower() else _PLAIN_BARS
    (low, first_high, _), high = bins[0], bins[-1][1]
    width, fullest = first_high - low, max(count for *_, count in bins)
    bars, reached = "", low
    for start, end, count in bins:
        gap = round((start - reached) / width)
        bars += " " * gap if gap <= 3 else " ~ "
        bars, reached = bars + marks[-(-count * (len(marks) - 1) // fullest)], end
    digits = digits_for(max(abs(low), abs(high)), high - low)
    return f"{low:.{digits}g} {bars} {high:.{digits}g}"


def _rests_on(samples: int, devices: int) -> str:
    return f"{words.counted(samples, 'sample')} of {words.counted(devices, 'device')}"


def _more(count: int) -> list[str]:
    return [f"and {count:,} more; see --json"] * (count > 0)
