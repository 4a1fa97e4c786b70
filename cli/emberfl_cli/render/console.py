"""The two output streams, and colour where a terminal wants it."""

from collections.abc import Iterable
from typing import NamedTuple

import click
from rich.console import Console

from emberfl_shared.text import printable

out = Console(highlight=False, markup=False, emoji=False)
err = Console(highlight=False, markup=False, emoji=False, stderr=True)


class Tinted(NamedTuple):
    text: str
    colour: str | None  # an ANSI colour's name, or "bold"


def say(text: str, style: str = "") -> None:
    err.print(printable(text), style=style, soft_wrap=True)


def one_line(text: str) -> str:
    """A line break would let a label or an error pass for a row of its own."""
    return text if text.isprintable() else printable(text).replace("\n", "\\n")


def paint(text: str, colour: str | None) -> str:
    """Made safe, and coloured unless the output is a pipe or NO_COLOR is set."""
    text = one_line(text)
    if not colour or out.no_color or not out.color_system:
        return text
    return click.style(text, bold=True) if colour == "bold" else click.style(text, fg=colour)


def show(lines: Iterable[str]) -> None:
    """Print lines that `paint` or a table has made."""
    text = "".join(f"{line}\n" for line in lines)
    click.echo(
        text.encode(out.encoding, "backslashreplace").decode(out.encoding), nl=False, color=True
    )
