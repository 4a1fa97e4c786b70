"""The `emberfl-agent` command. Each subcommand imports what it needs, to start quickly."""

import socket
from pathlib import Path

import click
import platformdirs

from emberfl_shared.commands import FOLDER, SETTINGS, Program, log_format_option
from emberfl_shared.errors import EmberError

home_option = click.option(
    "--home",
    type=FOLDER,
    envvar="EMBERFL_AGENT_HOME",
    default=platformdirs.user_data_path("emberfl-agent"),
    help="The folder that holds this device's identity, settings and spool.",
)
TASK_HELP = "An installed task's name, file.py:Class or package.module:Class."
DATA_HELP = "The folder that the task reads."


@click.group(cls=Program, context_settings=SETTINGS)
@click.version_option(package_name="emberfl")
def main() -> None:
    """Train on this device for an emberfl aggregator, straight through power cuts."""


@main.command()
@click.argument("token")
@home_option
@click.option("--name", default=socket.gethostname, help="In the fleet.  [default: the host name]")
@click.option("--task", help=TASK_HELP)
@click.option("--data", type=FOLDER, help=DATA_HELP)
@click.option("--threads", type=click.IntRange(1, 1024), help="For training.  [default: all cores]")
def join(
    token: str, home: Path, name: str, task: str | None, data: Path | None, threads: int | None
) -> None:
    """Enrol this device with a TOKEN from `emberfl token create`. Safe to run again.

    With - for TOKEN it is read from standard input, where other users cannot see it.
    """
    from emberfl_agent import join as joining
    from emberfl_agent.home import Home
    from emberfl_shared.trust import JoinToken

    if (task is None) != (data is None):
        raise click.UsageError("--task and --data go together")
    decoded = JoinToken.decode(input() if token == "-" else token)
    folder = Home(home)
    settings = folder.settings()
    if task and data:
        settings = joining.with_task(settings, task, data)
    if threads:
        settings = settings.model_copy(update={"threads": threads})
    joining.join(folder, decoded, name, settings)
    click.echo(f"Joined as {name}. Start it with: emberfl-agent run --home {home}", err=True)


@main.command()
@home_option
@log_format_option
def run(home: Path, log_format: str) -> None:
    """Check in, train and checkpoint until stopped."""
    from emberfl_agent.daemon.agent import run_agent
    from emberfl_agent.home import Home
    from emberfl_shared import logs

    logs.configure(log_format)
    run_agent(Home(home))


@main.group("task")
def task_group() -> None:
    """Change the tasks that this device offers. Restart the agent afterwards."""


@task_group.command("add", epilog=f"TASK: {TASK_HELP}")
@click.argument("task")
@click.option("--data", type=FOLDER, required=True, help=DATA_HELP)
@home_option
def add_task(task: str, data: Path, home: Path) -> None:
    """Offer TASK, or give it another data folder."""
    from emberfl_agent.home import Home
    from emberfl_agent.join import with_task

    folder = Home(home)
    folder.membership()
    folder.save_settings(with_task(folder.settings(), task, data))
    click.echo("Added. Restart the agent to offer it.", err=True)


@task_group.command("remove")
@click.argument("name")
@home_option
def remove_task(name: str, home: Path) -> None:
    """Stop offering the task called NAME."""
    from emberfl_agent.home import Home
    from emberfl_shared.settings_file import suggest

    folder = Home(home)
    settings = folder.settings()
    if name not in settings.tasks:
        raise EmberError(f"this device offers no task {name!r}{suggest(name, settings.tasks)}")
    remaining = {other: task for other, task in settings.tasks.items() if other != name}
    folder.save_settings(settings.model_copy(update={"tasks": remaining}))
    click.echo("Removed. Restart the agent to withdraw it.", err=True)
