"""`emberfl device`."""

from typing import TYPE_CHECKING

import click

from emberfl_cli.commands.common import confirm, connect, json_option, print_json, yes_option
from emberfl_cli.commands.completion import device_argument

if TYPE_CHECKING:
    from emberfl_shared.views import DeviceDetail


@click.group()
def device() -> None:
    """Show or steer one device."""


@device.command()
@device_argument
@json_option
def show(name: str, as_json: bool) -> None:
    """Show a device's state, its trouble and its latest work."""
    view = connect().device(name)
    if as_json:
        return print_json(view)
    from emberfl_cli.render import console, devices

    return console.show(devices.detail(view))


@device.command()
@device_argument
@click.argument("add", metavar="[LABEL]...", nargs=-1)
@click.option("-r", "--remove", multiple=True, metavar="LABEL", help="Or just its key; repeatable.")
@json_option
def label(name: str, add: tuple[str, ...], remove: tuple[str, ...], as_json: bool) -> None:
    """Add or remove labels, by which a job can target devices.

    A label is a word or KEY=VALUE. Adding site=south replaces site=north.
    """
    from emberfl_shared.settings_file import validate
    from emberfl_shared.views import LabelChange

    if not add and not remove:
        raise click.UsageError("name a label to add, or one to --remove")
    view = connect().label_device(name, validate(LabelChange, {"add": add, "remove": remove}))
    _report(view, as_json, f"{name} has the labels: {', '.join(view.labels) or 'none'}")


@device.command()
@device_argument
@json_option
def drain(name: str, as_json: bool) -> None:
    """Let a device finish its work, and give it no more. `release` ends that."""
    view = connect().steer_device(name, "drain")
    busy = "" if view.step is None else f" It is finishing its work for {view.job}."
    _report(view, as_json, f"Drained {name}.{busy}")


@device.command()
@device_argument
@json_option
def quarantine(name: str, as_json: bool) -> None:
    """Take a device's work away, and keep it out. `release` ends that."""
    _report(connect().steer_device(name, "quarantine"), as_json, f"Quarantined {name}.")


@device.command()
@device_argument
@json_option
def release(name: str, as_json: bool) -> None:
    """End a drain or a quarantine."""
    _report(connect().steer_device(name, "release"), as_json, f"Released {name}.")


@device.command()
@device_argument
@yes_option
@json_option
def revoke(name: str, yes: bool, as_json: bool) -> None:
    """Shut a device out for good, and free its name."""
    confirm(f"Revoke {name!r}? To come back it must join again, with a new token.", yes)
    _report(connect().steer_device(name, "revoke"), as_json, f"Revoked {name}.")


def _report(view: "DeviceDetail", as_json: bool, story: str) -> None:
    if as_json:
        return print_json(view)
    from emberfl_cli.render import say

    return say(story)
