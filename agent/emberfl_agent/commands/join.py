"""`emberfl-agent join`: enrolling a device, and choosing the tasks that it offers."""

import asyncio
import socket
from dataclasses import dataclass
from importlib.metadata import entry_points
from pathlib import Path

import click

from emberfl_agent.commands.options import DATA_HELP, TASK_HELP, home_option
from emberfl_agent.commands.trust import KEY_FILE, with_trusted
from emberfl_agent.daemon.supervision import task_codes
from emberfl_agent.daemon.supervision.supervisor import Supervisor
from emberfl_agent.storage.home import AgentSettings, Home, TaskSettings
from emberfl_agent.storage.mounts import is_in_memory
from emberfl_agent.storage.published_tasks import AWAITED
from emberfl_agent.task_sources import file_origin
from emberfl_agent.trainer_messages import Failed, Inspected
from emberfl_shared.client.joining import enrol
from emberfl_shared.errors import EmberError
from emberfl_shared.publishing.signatures import read_public_key
from emberfl_shared.settings_file import suggest, validate
from emberfl_shared.system.commands import FOLDER
from emberfl_shared.wire.protocol import Enrolment
from emberfl_shared.wire.trust import JoinToken

TASK_GROUP = "emberfl.tasks"


@click.command("join")
@click.argument("token")
@home_option
@click.option("--name", default=socket.gethostname, show_default="host name", help="In the fleet.")
@click.option("--task", help=TASK_HELP)
@click.option("--data", type=FOLDER, help=DATA_HELP)
@click.option("--threads", type=click.IntRange(1, 1024), help="For training.  [default: all cores]")
@click.option("--key-holder", is_flag=True, help="Hold keys for secure aggregation; needs no task.")
@click.option(
    "--trust",
    "keys",
    metavar="KEY.pub",
    type=KEY_FILE,
    multiple=True,
    help="Run task code that was signed with this key; repeatable.",
)
def join_command(
    token: str,
    home: Path,
    name: str,
    task: str | None,
    data: Path | None,
    threads: int | None,
    key_holder: bool,
    keys: tuple[Path, ...],
) -> None:
    """Enrol this device with a TOKEN from `emberfl token create`. Safe to run again.

    With - for TOKEN it is read from standard input, where other users cannot see it.
    """
    if (task is None) != (data is None):
        raise click.UsageError("--task and --data go together")
    decoded = JoinToken.decode(input() if token == "-" else token)
    folder, trusted = Home(home), [read_public_key(key) for key in keys]
    offer = check_offer(task, data) if task and data else None
    with folder.editing():
        settings = with_trusted(folder, folder.settings(), trusted)
        settings = offer.added_to(settings) if offer else settings
        if threads:
            settings = settings.model_copy(update={"threads": threads})
        holder_key = _holder_key(folder) if key_holder or folder.key_holder.exists() else None
        join(folder, decoded, name, settings, holder_key)
    if offer:
        offer.remember(folder)
    click.echo(f"Joined as {name}. Start it with: emberfl-agent run --home {home}", err=True)
    if holder_key:
        click.echo(f"It holds keys. Devices' owners can pin its own: {holder_key}", err=True)


def _holder_key(home: Home) -> str:
    from emberfl_agent.key_holder.ledger import Ledger  # noqa: PLC0415 - it brings NumPy

    if is_in_memory(home.path):
        click.echo(f"{home.path} is in memory, so a restart will lose the key.", err=True)
    return Ledger(home.key_holder).create()


@dataclass(frozen=True)
class Offer:
    """A task that this device can offer."""

    name: str
    task: TaskSettings
    found: Inspected | None  # An installed task is left for the daemon to inspect.

    def added_to(self, settings: AgentSettings) -> AgentSettings:
        if self.task.source.startswith(AWAITED) and not settings.trusted_keys:
            raise EmberError(f"{self.task.source} needs a trusted key; give one with --trust")
        tasks = settings.tasks | {self.name: self.task}
        return validate(AgentSettings, dict(settings) | {"tasks": tasks}, "the task's name")

    def remember(self, home: Home) -> None:
        if self.found:
            task_codes.remember(home.state, self.name, self.task.source, self.found)


def check_offer(source: str, data: Path) -> Offer:
    if not data.is_dir():
        raise EmberError(f"the data folder {data} does not exist")
    if origin := file_origin(source):
        if not origin.path.is_file():
            raise EmberError(f"the task file {source.rpartition(':')[0]} does not exist")
        source = f"{origin.path}:{source.rpartition(':')[2]}"
    task = TaskSettings(source=source, data=data.absolute())
    if source.startswith(AWAITED):
        return Offer(source.removeprefix(AWAITED), task, None)
    if ":" not in source:
        return Offer(_installed(source), task, None)
    found = asyncio.run(task_codes.inspect(Supervisor(), source))
    if isinstance(found, Failed):
        raise EmberError(f"cannot load the task {source}: {found.detail}")
    return Offer(found.name, task, found)


def join(
    home: Home, token: JoinToken, name: str, settings: AgentSettings, holder_key: str | None = None
) -> None:
    """Safe to repeat after a cut at any point: the identity is on disk before it is sent."""
    if home.has_joined() and not home.membership().is_with_maker_of(token):
        raise EmberError(f"{home.path} has joined another aggregator; use a new --home")
    enrolment = validate(
        Enrolment,
        {
            "join_secret": token.secret,
            "name": name,
            "credential": home.ensure_identity().credential,
            "tasks": list(settings.tasks),
            "holder_key": holder_key,
        },
    )
    membership = enrol(token, enrolment)
    home.save_settings(settings)
    home.save_membership(membership)


def _installed(name: str) -> str:
    installed = sorted(entry_points(group=TASK_GROUP).names)
    if name not in installed:
        raise EmberError(
            f"no task named {name!r} is installed{suggest(name, installed)}; "
            f"choose from {', '.join(installed)}, or name your own as file.py:Class"
        )
    return name
