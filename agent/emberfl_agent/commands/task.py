"""`emberfl-agent task`."""

from pathlib import Path

import click

from emberfl_agent.commands.join import check_offer
from emberfl_agent.commands.options import DATA_HELP, TASK_HELP, home_option
from emberfl_agent.storage.home import Home
from emberfl_shared.errors import EmberError
from emberfl_shared.settings_file import suggest
from emberfl_shared.system.commands import FOLDER


@click.group("task")
def task_group() -> None:
    """Change the tasks that this device offers. Restart the agent afterwards."""


@task_group.command(
    "add", epilog=f"TASK: {TASK_HELP} With a trusted key, published:NAME awaits its code."
)
@click.argument("task")
@click.option("--data", type=FOLDER, required=True, help=DATA_HELP)
@home_option
def add_task(task: str, data: Path, home: Path) -> None:
    """Offer TASK, or give it another data folder."""
    folder = Home(home)
    folder.membership()
    offer = check_offer(task, data)
    with folder.editing():
        folder.save_settings(offer.added_to(folder.settings()))
    offer.remember(folder)
    click.echo("Added. Restart the agent to offer it.", err=True)


@task_group.command("remove")
@click.argument("name")
@home_option
def remove_task(name: str, home: Path) -> None:
    """Stop offering the task called NAME."""
    folder = Home(home)
    folder.membership()
    with folder.editing():
        settings = folder.settings()
        if name not in settings.tasks:
            hint = suggest(name, settings.tasks)
            raise EmberError(f"this device offers no task {name!r}{hint}")
        remaining = {other: task for other, task in settings.tasks.items() if other != name}
        folder.save_settings(settings.model_copy(update={"tasks": remaining}))
    click.echo("Removed. Restart the agent to withdraw it.", err=True)
