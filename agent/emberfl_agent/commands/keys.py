"""`emberfl-agent keys`."""

from pathlib import Path

import click

from emberfl_agent.commands.findings import Finding
from emberfl_agent.commands.options import home_option
from emberfl_agent.key_holder.ledger import Ledger
from emberfl_agent.parcels import helper_key
from emberfl_agent.storage.home import AgentSettings, Home
from emberfl_agent.storage.mounts import is_lasting
from emberfl_shared.errors import EmberError
from emberfl_shared.privacy.envelopes import device_key
from emberfl_shared.settings_file import suggest, validate


class _Key(click.ParamType):  # type: ignore[type-arg]  # Older clicks take no argument.
    name = "key"

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> str:
        key = value.strip().lower()
        if len(key) != 64 or key.strip("0123456789abcdef"):
            self.fail("a key is 64 hex digits, as `emberfl-agent keys show` prints it", param, ctx)
        return key


KEY = _Key()


@click.group("keys")
def keys_group() -> None:
    """Show, pin and admit the public keys of secure aggregation.

    Get each key from its owner, by a way that does not pass through the aggregator.
    """


@keys_group.command("show")
@home_option
def show_keys(home: Path) -> None:
    """Show this agent's keys, and those that it has pinned or admitted."""
    folder = Home(home)
    name, settings = folder.membership().name, folder.settings()
    holder = Ledger(folder.key_holder).public_key
    secret = bytes.fromhex(folder.identity().sealing_secret)
    if settings.tasks or not holder:
        click.echo(f"device      {device_key(secret)}  {name}")
    if settings.helper:
        click.echo(f"its helper  {settings.helper.key}  {settings.helper.name}")
    if settings.helps:
        click.echo(f"helper      {helper_key(secret)}  {name}")
    for device, helped in settings.helps.items():
        click.echo(f"helps       {helped.key}  {device}")
    for pinned in settings.privacy.key_holders:
        click.echo(f"pinned      {pinned}")
    if holder:
        click.echo(f"key holder  {holder}  {name}")
        for device, key in (settings.admitted or {}).items():
            click.echo(f"admitted    {key}  {device}")
        if settings.admitted is None:
            click.echo("It counts any device, until one is admitted.", err=True)


@keys_group.command("pin")
@click.argument("keys", metavar="KEY...", type=KEY, nargs=-1, required=True)
@click.option("--least-count", type=int, help="Of devices in any sum.  [default: 3]")
@home_option
def pin_keys(keys: tuple[str, ...], least_count: int | None, home: Path) -> None:
    """On a device: work only for jobs that these key holders protect. Replaces earlier pins."""
    folder = Home(home)
    folder.membership()
    with folder.editing():
        settings = folder.settings()
        demands = dict(settings.privacy) | {"key_holders": list(dict.fromkeys(keys))}
        if least_count is not None:
            demands["least_count"] = least_count
        folder.save_settings(validate(AgentSettings, dict(settings) | {"privacy": demands}))
    click.echo("Pinned. Restart the agent for that to hold.", err=True)


@keys_group.command("admit")
@click.argument("key", type=KEY)
@click.argument("name")
@home_option
def admit_device(key: str, name: str, home: Path) -> None:
    """On a key holder: count the device with KEY. Only admitted devices count from then on."""
    folder = _holders_home(home)
    with folder.editing():
        settings = folder.settings()
        admitted = (settings.admitted or {}) | {name: key}
        folder.save_settings(validate(AgentSettings, dict(settings) | {"admitted": admitted}))
    click.echo(f"Admitted. Devices that count: {len(set(admitted.values()))}.", err=True)


@keys_group.command("dismiss")
@click.argument("name")
@home_option
def dismiss_device(name: str, home: Path) -> None:
    """On a key holder: stop counting the device that was admitted as NAME."""
    folder = _holders_home(home)
    with folder.editing():
        settings = folder.settings()
        admitted = dict(settings.admitted or {})
        if admitted.pop(name, None) is None:
            raise EmberError(f"no device was admitted as {name!r}{suggest(name, admitted)}")
        folder.save_settings(settings.model_copy(update={"admitted": admitted}))
    click.echo(f"Dismissed. Devices that count: {len(set(admitted.values()))}.", err=True)


def check_key(home: Home) -> Finding:
    """For `doctor`."""
    again = (
        f"Delete {home.key_holder} and join again with --key-holder; owners must pin the new key."
    )
    try:
        key = Ledger(home.key_holder).public_key
    except (EmberError, OSError) as error:
        return Finding("key", "failed", str(error), f"Run this as the agent's user. Or: {again}")
    if key is None:
        return Finding("key", "failed", "it has no key", again)
    if not is_lasting(home.path):
        remedy = "A key holder needs a home that is writable, and that outlasts a restart."
        return Finding("key", "failed", f"{home.path} is read-only or in memory", remedy)
    return Finding("key", "ok", f"it holds {key}")


def _holders_home(home: Path) -> Home:
    folder = Home(home)
    folder.membership()
    if not folder.key_holder.exists():
        raise EmberError(f"{folder.path} is no key holder's home; join with --key-holder first")
    return folder
