"""Options and helpers that several subcommands share."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import click

from emberfl_shared.errors import EmberError

if TYPE_CHECKING:
    from emberfl_cli.client import Client

json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON value.")


def connect() -> "Client":
    from emberfl_cli.client import Client

    return click.get_current_context().with_resource(Client.from_profile())


def print_json(value: object) -> None:
    from pydantic_core import to_json

    click.echo(to_json(value, indent=2, ensure_ascii=True))


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise EmberError(
            f"{error.name} is not installed; in the emberfl checkout run: pip install '.[{extra}]'"
        ) from None
