"""The event log. Its columns have fixed widths, so that a stream stays aligned."""

from emberfl_cli.render import words
from emberfl_cli.render.console import one_line, paint
from emberfl_shared.views import EventView

KIND_WIDTH = 18


def line(event: EventView) -> str:
    colour = "red" if event.kind.endswith("failed") else "blue" if event.actor else None
    by = f" (by {event.actor})" if event.actor else ""
    kind = paint(event.kind.ljust(KIND_WIDTH), colour)
    return f"{words.local_time(event.at)}  {kind}  {one_line(event.message + by)}"
