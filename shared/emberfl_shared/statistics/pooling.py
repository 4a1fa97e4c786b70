"""Adds devices' reports up, and turns the sum into statistics."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

from emberfl_shared.statistics import exact_sums, histograms
from emberfl_shared.statistics.counting import under_usual_spellings
from emberfl_shared.text import is_missing
from emberfl_shared.wire.statistics import Column, ColumnSums, DataReport, Statistics

_ADDED = ("devices", "missing", "present", "numbers", "labelled", "total", "squares", "withheld")


def add(reports: Iterable[DataReport]) -> DataReport:
    """The result does not depend on their order."""
    samples = devices = surveys = 0
    parts: defaultdict[tuple[str, int, int], list[ColumnSums]] = defaultdict(list)
    for report in reports:
        samples, devices = samples + report.samples, devices + report.devices
        surveys += report.surveys
        for column in report.columns:
            parts[column.name, column.width, column.place].append(column)
    columns = [_added(parts[key]) for key in sorted(parts)]
    return DataReport.model_construct(
        samples=samples, devices=devices, surveys=surveys, columns=columns
    )


def pool(total: DataReport) -> Statistics:
    """Columns that are numbers on some devices and labels on others are left out."""
    statistics = {}
    for name, places in by_name(total).items():
        places = [_without_blanks(sums) for sums in places] if total.surveys else places
        if len({sums.width for sums in places}) > 1 or any(map(is_mixed, places)):
            continue
        columns = [_column(sums, fold=bool(total.surveys)) for sums in places]
        column = _vector(columns) if places[0].width else columns[0]
        statistics[name] = column.model_copy(update={"lacking": total.devices - places[0].devices})
    return statistics


def by_name(report: DataReport) -> dict[str, list[ColumnSums]]:
    found = defaultdict(list)
    for sums in report.columns:
        found[sums.name].append(sums)
    return found


def is_mixed(sums: ColumnSums) -> bool:
    return sums.present not in (sums.numbers, sums.labelled)


def withheld(total: DataReport, statistics: Statistics) -> Iterator[str]:
    """What the statistics leave out, in words."""
    rare = []
    for name, places in by_name(total).items():
        column = statistics.get(name)
        if column is None:
            yield f"{name}: all of it, as its values are not of one kind on all devices"
            continue
        if devices := max(sums.withheld for sums in places):
            yield f"{name}: the values of {_counted(devices, 'device')} with too few of them"
        if column.rare:
            rare.append(f"{name} ({_counted(column.rare, 'sample')})")
    if rare:
        yield f"the names of rare values in {', '.join(rare)}"


def _counted(count: int, thing: str) -> str:
    return f"{count:,} {thing}{'s' * (count != 1)}"


def _added(parts: Sequence[ColumnSums]) -> ColumnSums:
    labels, bins = Counter[str](), Counter[tuple[int, float]]()
    for part in parts:
        labels.update(part.labels)
        for level, edge, count in part.bins:
            bins[level, edge] += count
    figures: dict[str, object] = {key: sum(getattr(part, key) for part in parts) for key in _ADDED}
    figures["labels"] = dict(sorted(labels.items()))
    figures["bins"] = [(*key, count) for key, count in sorted(bins.items())]
    return parts[0].model_copy(update=figures)


def _without_blanks(sums: ColumnSums) -> ColumnSums:
    """A device's column of nothing but `none` holds a label, unless the others' hold numbers."""
    blanks = {label: count for label, count in sums.labels.items() if is_missing(label)}
    if not is_mixed(sums) or sums.numbers + (count := sum(blanks.values())) != sums.present:
        return sums
    figures = {"present": sums.numbers, "missing": sums.missing + count, "labelled": 0}
    return sums.model_copy(update=figures)


def _column(sums: ColumnSums, *, fold: bool) -> Column:
    figures: dict[str, object] = {}
    if sums.numbers and sums.numbers == sums.present:
        mean, std = exact_sums.mean_and_std(sums.numbers, sums.total, sums.squares)
        figures |= {"mean": mean, "std": std, "histogram": histograms.pooled(sums.bins)}
    if sums.labelled == sums.present:
        counts = under_usual_spellings(Counter(sums.labels)) if fold else Counter(sums.labels)
        order = sorted(counts, key=lambda label: (_whole(label), label))
        figures |= {"counts": {x: counts[x] for x in order}, "rare": sums.present - counts.total()}
    return Column(count=sums.present, missing=sums.missing).model_copy(update=figures)


def _whole(label: str) -> float:
    """So that 10 comes after 9."""
    return int(label) if label.removeprefix("-").isdecimal() else float("inf")


def _vector(places: list[Column]) -> Column:
    return Column(
        count=max(place.count for place in places),
        missing=max(place.missing for place in places),
        mean=[place.mean for place in places],
        std=[place.std for place in places],
        places=places,
    )
