"""`emberfl model`."""

import click

from emberfl_cli.commands.common import confirm, connect, seen_option, yes_option
from emberfl_cli.json_output import print_json
from emberfl_cli.render import console, models, say
from emberfl_shared.system.commands import json_option
from emberfl_shared.views.models import ModelView

name_argument = click.argument("name")


@click.group()
def model() -> None:
    """Show or steer the models that devices hold. `emberfl job promote` makes them."""


@model.command("list")
@json_option
def list_(as_json: bool) -> None:
    """List the promoted models."""
    found = connect().models()
    if as_json:
        return print_json(found)
    if not found:
        return say("No model is promoted; see `emberfl job promote`.")
    return console.show(models.listing(found))


@model.command()
@name_argument
@click.option("--limit", type=click.IntRange(0), default=10, help="Versions to show.")
@json_option
def show(name: str, limit: int, as_json: bool) -> None:
    """Show who promoted what, with its scores and the gate's verdicts."""
    view = connect().model(name)
    if as_json:
        return print_json(view)
    return console.show(models.detail(view, limit))


@model.command()
@name_argument
@seen_option
@json_option
def release(name: str, seen: int | None, as_json: bool) -> None:
    """Send the version that is on trial to all its devices."""
    _report(connect().steer_model(name, "release", seen=seen), as_json)


@model.command()
@name_argument
@seen_option
@json_option
def rollback(name: str, seen: int | None, as_json: bool) -> None:
    """Go back to the version before. If one is on trial, that is the one withdrawn."""
    _report(connect().steer_model(name, "rollback", seen=seen), as_json)


@model.command()
@name_argument
@yes_option
@seen_option
@json_option
def withdraw(name: str, yes: bool, seen: int | None, as_json: bool) -> None:
    """Take the model off the devices."""
    client = connect()
    seen = confirm(client, lambda: f"Remove {name} from every device?", yes, seen)
    _report(client.steer_model(name, "withdraw", seen=seen), as_json)


def _report(view: ModelView, as_json: bool) -> None:
    if as_json:
        return print_json(view)
    return console.show(models.status(view))
