"""`emberfl-agent trust`."""

from collections.abc import Iterable
from pathlib import Path

import click

from emberfl_agent.commands.options import home_option
from emberfl_agent.storage.home import AgentSettings, Home
from emberfl_agent.storage.mounts import is_lasting
from emberfl_shared.errors import EmberError
from emberfl_shared.publishing.signatures import read_public_key
from emberfl_shared.settings_file import validate
from emberfl_shared.wire.publications import key_fingerprint

KEY_FILE = click.Path(dir_okay=False, path_type=Path)


def with_trusted(home: Home, settings: AgentSettings, keys: Iterable[str]) -> AgentSettings:
    trusted = list(dict.fromkeys([*settings.trusted_keys, *keys]))
    if trusted and not is_lasting(home.published):
        click.echo(f"{home.published} would not outlast a cut, so it takes no code.", err=True)
    return validate(AgentSettings, dict(settings) | {"trusted_keys": trusted})


@click.group("trust")
def trust_group() -> None:
    """Choose whose signed task code this device runs. Restart the agent afterwards."""


@trust_group.command("add")
@click.argument("key", metavar="KEY.pub", type=KEY_FILE)
@home_option
def add_key(key: Path, home: Path) -> None:
    """Take new versions of this device's tasks that were signed with this key.

    It may come before `join`.
    """
    folder, public = Home(home), read_public_key(key)
    with folder.editing():
        folder.save_settings(with_trusted(folder, folder.settings(), [public]))
    click.echo(f"Added {key_fingerprint(public)}. Restart the agent for that to hold.", err=True)


@trust_group.command("remove")
@click.argument("key")
@home_option
def remove_key(key: str, home: Path) -> None:
    """Stop trusting KEY, a .pub file or a fingerprint. The code that it signed runs no more."""
    folder = Home(home)
    folder.membership()
    wanted = key if key.startswith("SHA256:") else key_fingerprint(read_public_key(Path(key)))
    with folder.editing():
        settings = folder.settings()
        left = [other for other in settings.trusted_keys if key_fingerprint(other) != wanted]
        if left == settings.trusted_keys:
            raise EmberError(f"this device does not trust {wanted}; see `emberfl-agent trust list`")
        folder.save_settings(settings.model_copy(update={"trusted_keys": left}))
    click.echo("Removed. Restart the agent for that to hold.", err=True)


@trust_group.command("list")
@home_option
def list_keys(home: Path) -> None:
    """Print the trusted keys' fingerprints, as `ssh-keygen -l` does."""
    folder = Home(home)
    folder.membership()
    for key in (trusted := folder.settings().trusted_keys):
        click.echo(f"{key_fingerprint(key)}  {key.split()[0]}")
    if not trusted:
        click.echo("It trusts no key, so it takes no code.", err=True)
