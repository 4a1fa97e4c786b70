"""`emberfl-agent helper`."""

from pathlib import Path

import click

from emberfl_agent.commands.join import check_offer
from emberfl_agent.commands.keys import KEY
from emberfl_agent.commands.options import TASK_HELP, home_option
from emberfl_agent.parcels import helper_key
from emberfl_agent.storage.home import AgentSettings, Home
from emberfl_agent.storage.published_tasks import AWAITED
from emberfl_shared.errors import EmberError
from emberfl_shared.settings_file import suggest, validate

RESTART = "Restart the agent for that to hold."


@click.group("helper")
def helper_group() -> None:
    """Split training: a weak device runs the frozen front, and its helper trains the rest.

    Get each key from its owner's `emberfl-agent keys show`, by a way that does not pass through
    the aggregator.
    """


@helper_group.command("admit", epilog=f"--task: {TASK_HELP}")
@click.argument("key", type=KEY)
@click.argument("name")
@click.option("--task", "sources", multiple=True, help="One that it does not offer; repeatable.")
@home_option
def admit_device(key: str, name: str, sources: tuple[str, ...], home: Path) -> None:
    """On a helper: train for the device NAME, whose device key is KEY."""
    folder = _home_of_another(home, name)
    if any(source.startswith(AWAITED) for source in sources):
        raise EmberError("published code comes only to a device that offers the task; add it here")
    offers = [check_offer(source, folder.path) for source in sources]
    helped = {"key": key, "tasks": {offer.name: offer.task.source for offer in offers}}
    with folder.editing():
        settings = folder.settings()
        if not (offers or settings.tasks):
            raise EmberError(f"this agent offers no task; name that of {name} with --task")
        helps = settings.helps | {name: helped}
        folder.save_settings(validate(AgentSettings, dict(settings) | {"helps": helps}))
    own = (
        f"{helper_key(bytes.fromhex(folder.identity().sealing_secret))} {folder.membership().name}"
    )
    click.echo(f"Admitted. {RESTART} On {name}, run:", err=True)
    click.echo(f"emberfl-agent helper use {own}")


@helper_group.command("dismiss")
@click.argument("name")
@home_option
def dismiss_device(name: str, home: Path) -> None:
    """On a helper: stop training for NAME, and delete what it has sent."""
    folder = _home_of_another(home, name)
    with folder.editing():
        settings = folder.settings()
        helps = dict(settings.helps)
        if helps.pop(name, None) is None:
            raise EmberError(f"this agent helps no device {name!r}{suggest(name, helps)}")
        folder.save_settings(settings.model_copy(update={"helps": helps}))
    click.echo(f"Dismissed. {RESTART}", err=True)


@helper_group.command("use")
@click.argument("key", type=KEY)
@click.argument("name")
@home_option
def use_helper(key: str, name: str, home: Path) -> None:
    """On a weak device: send the front's outputs and the labels to NAME, sealed to its KEY."""
    folder = _home_of_another(home, name)
    with folder.editing():
        settings = folder.settings()
        if settings.privacy.masks or settings.privacy.epsilon:
            raise EmberError(
                "settings.toml demands secure aggregation or an epsilon, and neither covers what "
                "a helper is sent, so no job could use one"
            )
        helper = {"name": name, "key": key}
        folder.save_settings(validate(AgentSettings, dict(settings) | {"helper": helper}))
    click.echo(f"{name} may now read this device's labels and features. {RESTART}", err=True)


@helper_group.command("drop")
@home_option
def drop_helper(home: Path) -> None:
    """On a weak device: train without the helper, which is told to delete what it was sent."""
    folder = Home(home)
    folder.membership()
    with folder.editing():
        if (settings := folder.settings()).helper is None:
            raise EmberError("this device has no helper")
        folder.save_settings(settings.model_copy(update={"helper": None}))
    click.echo(f"Dropped. {RESTART}", err=True)


def _home_of_another(home: Path, name: str) -> Home:
    folder = Home(home)
    if folder.membership().name == name:
        raise EmberError(f"{name} is this agent's own name; give that of the other one")
    return folder
