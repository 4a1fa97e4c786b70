"""`emberfl fleet`, `emberfl device` and `emberfl token`."""

import click

from emberfl_cli.commands.common import connect, json_option, print_json


@click.command()
@json_option
def fleet(as_json: bool) -> None:
    """List the devices: state, battery, link, faults and checkpoint interval."""
    devices = connect().devices()
    if as_json:
        return print_json(devices)
    from emberfl_cli import render

    return render.fleet(devices)


@click.group()
def device() -> None:
    """Act on one device."""


@device.command()
@click.argument("name")
def revoke(name: str) -> None:
    """Shut a device out for good, and free its name."""
    connect().steer_device(name, "revoke")
    click.echo(f"Revoked {name}.", err=True)


@device.command()
@click.argument("name")
def quarantine(name: str) -> None:
    """Keep a device out of every round until it is released."""
    connect().steer_device(name, "quarantine")
    click.echo(f"Quarantined {name}.", err=True)


@device.command()
@click.argument("name")
def release(name: str) -> None:
    """End a device's quarantine."""
    connect().steer_device(name, "release")
    click.echo(f"Released {name}.", err=True)


@click.group()
def token() -> None:
    """Make tokens."""


@token.command()
@click.option("--uses", type=int, default=1, help="How many devices may join with it.")
@click.option("--lifetime", default="24h", metavar="TIME", help="Until it expires.")
@json_option
def create(uses: int, lifetime: str, as_json: bool) -> None:
    """Print a join token, for `emberfl-agent join`."""
    from emberfl_shared.settings_file import validate
    from emberfl_shared.views import TokenRequest

    made = connect().create_token(validate(TokenRequest, {"uses": uses, "lifetime": lifetime}))
    if as_json:
        return print_json(made)
    return click.echo(made.token)
