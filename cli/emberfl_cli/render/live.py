"""Displays that change in place."""

from collections.abc import Iterable

from rich import progress as bars
from rich.live import Live
from rich.table import Column
from rich.text import Text

from emberfl_cli.render.console import err, one_line, out, say
from emberfl_cli.render.jobs import round_line
from emberfl_shared.durations import spoken
from emberfl_shared.views import JobView

REPEATS_TO_TELL = 20


def progress(views: Iterable[JobView | Exception]) -> None:
    """A line for each closed round above a bar. A log gets a line when a wait goes on instead."""
    doing = bars.TextColumn("{task.description}", markup=False, table_column=Column(ratio=1))
    columns = (bars.BarColumn(20), bars.MofNCompleteColumn(), doing)
    last, repeats = "", 0
    with bars.Progress(
        *columns, console=err, transient=True, expand=True, disable=not err.is_terminal
    ) as bar:
        task = bar.add_task("", total=None)
        for view in views:
            status, left = one_line(view.reason if isinstance(view, JobView) else str(view)), ""
            if isinstance(view, JobView):
                left = f"; about {spoken(view.seconds_left)} left" if view.seconds_left else ""
                for round_ in view.rounds:
                    say(round_line(round_, view.rounds_planned) + left * (not err.is_terminal))
                bar.update(task, completed=view.rounds_done, total=view.rounds_planned)
            last, repeats = status, repeats + 1 if status == last else 0
            bar.update(task, description=status + left)
            if repeats == REPEATS_TO_TELL and not err.is_terminal:
                say(status)


def screens(pages: Iterable[list[str]]) -> None:
    """Each page of lines takes the whole terminal, in place of the one before."""
    with Live(console=out, screen=True, auto_refresh=False) as live:
        for lines in pages:
            text = Text.from_ansi("\n".join(lines), no_wrap=True, overflow="ellipsis")
            live.update(text, refresh=True)
