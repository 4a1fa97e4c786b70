"""How far a long piece of work has got, on standard error."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich import progress

from emberfl_cli.render import err, say

LOG_EVERY_SECONDS = 10


@contextmanager
def counting(things: str, total: int) -> Iterator[Callable[[int], None]]:
    """Gives a function that any thread may call with a further number done."""
    columns = (progress.BarColumn(), progress.MofNCompleteColumn(), things)
    meter = progress.Progress(
        *columns,
        progress.TimeRemainingColumn(),
        console=err,
        transient=True,
        disable=not err.is_terminal,
    )
    task = meter.add_task(things, total=total)
    next_line_at = 0.0

    def advance(count: int) -> None:
        nonlocal next_line_at
        meter.advance(task, count)
        if not err.is_terminal and time.monotonic() >= next_line_at:
            next_line_at = time.monotonic() + LOG_EVERY_SECONDS
            say(f"{meter.tasks[0].completed:,.0f} of {total:,} {things}")

    with meter:
        yield advance
