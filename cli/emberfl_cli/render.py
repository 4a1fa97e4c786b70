"""Tables and progress for a terminal. Text from devices is shown as text, never as markup."""

from collections.abc import Iterable, Sequence

import humanize
from rich.console import Console
from rich.table import Table
from rich.text import Text

from emberfl_shared.durations import spoken
from emberfl_shared.plan_views import Forecast, PlanView
from emberfl_shared.protocol import PAUSE_MEANINGS
from emberfl_shared.text import printable
from emberfl_shared.views import DeviceView, JobSummary, JobView, RoundView

out = Console(highlight=False, markup=False, emoji=False)
err = Console(highlight=False, markup=False, emoji=False, stderr=True)

SHOWN_ROUNDS = 30
FOREVER = 1e10
_STATE_STYLES = {
    "training": "green",
    "running": "green",
    "finished": "blue",
    "paused": "yellow",
    "offline": "yellow",
    "quarantined": "red",
    "revoked": "red",
    "failed": "red",
}
Cell = str | Text | None


def fleet(devices: list[DeviceView]) -> None:
    if not devices:
        return say("No devices yet. Run `emberfl token create`, then `emberfl-agent join` on one.")
    headings = (
        "NAME",
        "STATE",
        "BATTERY",
        "LINK",
        "FAULTS",
        "JOB",
        "INTERVAL",
        "MISS",
        "MODELS",
        "WHY",
    )
    return _table(headings, map(_device_row, devices))


def jobs(summaries: list[JobSummary]) -> None:
    if not summaries:
        return say("No jobs yet. Start one with `emberfl job submit job.toml`.")
    rows = (
        (s.name, s.task, _state(s.state), f"{s.rounds_done}/{s.rounds_planned}", s.reason)
        for s in summaries
    )
    return _table(("NAME", "TASK", "STATE", "ROUNDS", "STATUS"), rows)


def job(view: JobView) -> None:
    job_status(view)
    shown = view.rounds[-SHOWN_ROUNDS:]
    if shown:
        headings = ("ROUND", "TIME", "DELIVERED", "UP", "DOWN", "LOSS", "VALIDATION")
        _table(headings, map(_round_row, shown))
    for round_ in [*shown, *filter(None, [view.current])]:
        for device, problem in round_.problems.items():
            out.print(printable(f"round {round_.number}, {device}: {problem}"), soft_wrap=True)


def job_status(view: JobView) -> None:
    scores = f" (round {view.metrics_round}: {_metrics(view.metrics)})" if view.metrics else ""
    out.print(printable(f"{view.name}: {view.reason}{scores}"), soft_wrap=True)


def plan(view: PlanView) -> None:
    if view.saves:
        out.print(f"Save at steps {', '.join(map(str, view.saves[:12]))}", end="")
        out.print(", ..." * (len(view.saves) > 12) + " and plan again after a fault.")
    else:
        often = "step" if view.interval == 1 else f"{view.interval} steps"
        out.print(f"Save every {often}." if view.expected_checkpoints else "Do not save.")
    out.print(f"Why: {view.reason}.\n", soft_wrap=True)
    rows = [_forecast_row("this plan", view)]
    rows += [_forecast_row(f"every {other.interval}", other) for other in view.comparison]
    _table(("INTERVAL", "MISSED", "CHECKPOINTS", "MEAN TIME"), rows)


def progress(views: Iterable[JobView | Exception]) -> None:
    """A line for each closed round, and one more whenever a wait has gone on unchanged."""
    last, repeats = "", 0
    with err.status("") as spinner:
        for view in views:
            if isinstance(view, JobView):
                for round_ in view.rounds:
                    say(round_line(round_, view.rounds_planned))
            status = printable(view.reason if isinstance(view, JobView) else str(view))
            last, repeats = status, repeats + 1 if status == last else 0
            spinner.update(Text(status))
            if repeats == 20 and not err.is_terminal:
                say(status)


def round_line(round_: RoundView, planned: int) -> str:
    asked = len(round_.delivered) + len(round_.failed)
    loss = "" if round_.loss is None else f", loss {round_.loss:.3f}"
    problems = "".join(f"; {device}: {why}" for device, why in list(round_.problems.items())[:3])
    return (
        f"round {round_.number}/{planned}: {len(round_.delivered)} of {asked} delivered "
        f"in {spoken(round_.seconds)}{loss}{problems}"
    )


def figures(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Many narrow columns. A terminal that lacks room wraps their words, and drops nothing."""
    table = Table(box=None, pad_edge=False, collapse_padding=True, padding=(0, 2))
    rows = [list(map(printable, row)) for row in (headings, *rows)]
    for column in zip(*rows, strict=True):
        words = (word for cell in column for word in cell.split())
        widest = max(map(len, words), default=0)
        table.add_column(Text(column[0]), justify="right", overflow="fold", min_width=widest)
    for row in rows[1:]:
        table.add_row(*map(Text, row))
    (out if out.is_terminal else Console(width=10_000)).print(table, crop=False)


def say(text: str, style: str = "") -> None:
    err.print(printable(text), style=style, soft_wrap=True)


def _device_row(device: DeviceView) -> Sequence[Cell]:
    battery = None if device.battery_percent is None else f"{device.battery_percent:.0f}%"
    interval = None if device.job is None else str(device.interval or "never")
    return (
        device.name,
        _state("quarantined" if device.quarantined else device.state),
        battery,
        f"{humanize.naturalsize(device.bandwidth)}/s" if device.bandwidth else None,
        str(device.faults),
        device.job,
        interval,
        None if device.miss_probability is None else f"{device.miss_probability:.0%}",
        _models(device),
        _why(device),
    )


def _models(device: DeviceView) -> str:
    """`digits@3>5` holds round 3 of that job, and is to get round 5."""
    return " ".join(
        f"{job}@{device.models.get(job, 'none')}"
        + (f">{device.models_awaited[job]}" if job in device.models_awaited else "")
        for job in sorted(device.models | device.models_awaited)
    )


def _why(device: DeviceView) -> Cell:
    weak_supply = device.under_voltage and device.pause_reason != PAUSE_MEANINGS["under_voltage"]
    notes = (device.error, device.pause_reason, "under-voltage" if weak_supply else None)
    if told := "; ".join(filter(None, notes)):
        return Text(printable(told), "red" if device.error else "yellow")
    return device.interval_reason


def _round_row(round_: RoundView) -> Sequence[Cell]:
    return (
        str(round_.number),
        spoken(round_.seconds),
        f"{len(round_.delivered)}/{len(round_.delivered) + len(round_.failed)}",
        humanize.naturalsize(round_.bytes_up),
        humanize.naturalsize(round_.bytes_down),
        None if round_.loss is None else f"{round_.loss:.4g}",
        _metrics(round_.metrics),
    )


def _forecast_row(name: str, forecast: Forecast) -> Sequence[Cell]:
    seconds = forecast.expected_seconds
    return (
        name,
        f"{forecast.miss_probability:.1%}",
        f"{forecast.expected_checkpoints:,.1f}",
        spoken(seconds) if seconds is not None and seconds < FOREVER else "for ever",
    )


def _metrics(metrics: dict[str, float]) -> str:
    return ", ".join(f"{name} {value:.4g}" for name, value in metrics.items())


def _state(state: str) -> Text:
    return Text(state, _STATE_STYLES.get(state, ""))


def _table(headings: Sequence[str], rows: Iterable[Sequence[Cell]]) -> None:
    table = Table(box=None, pad_edge=False)
    for heading in headings:
        table.add_column(heading, no_wrap=heading != headings[-1], overflow="fold")
    for row in rows:
        table.add_row(*(c if isinstance(c, Text) else Text(printable(c or "-")) for c in row))
    # A pipe has no width to fit, and one row a line is what grep wants.
    console = out if out.is_terminal else Console(width=10_000)
    console.print(table)
