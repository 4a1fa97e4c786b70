"""`emberfl task`."""

import base64
from pathlib import Path

import click

from emberfl_cli import task_archive
from emberfl_cli.commands.common import connect
from emberfl_cli.json_output import print_json
from emberfl_cli.render import console, tables, words
from emberfl_shared.publishing import signatures
from emberfl_shared.system.commands import json_option
from emberfl_shared.text import printable
from emberfl_shared.views.publications import PublicationView, PublishRequest

SHOWN = 20


@click.group()
def task() -> None:
    """Send signed task code to the devices that trust its key."""


@task.command()
@click.argument("source", metavar="TASK")
@click.option(
    "--key",
    type=click.Path(dir_okay=False, path_type=Path),
    required=True,
    help="A private key from ssh-keygen. It stays on this machine.",
)
@json_option
def publish(source: str, key: Path, as_json: bool) -> None:
    """Sign and publish TASK, which is file.py:Class or folder:Class.

    Its class needs a higher `version` than before. Devices that joined with --trust KEY.pub try
    it and switch, and running jobs take it up once a quorum has it.
    """
    archive = task_archive.gather(source)
    private = signatures.read_private_key(
        key, lambda: click.prompt(f"Passphrase for {key}", hide_input=True, err=True)
    )
    request = PublishRequest(
        publication=signatures.sign(archive.statement, private),
        archive=base64.b64encode(archive.packed),
        digest=archive.digest,
    )
    view = connect().publish(request)
    left_out = [f"{name} ({why})" for name, why in archive.left_out.items()]
    for title, names in (("Published", archive.names), ("Left out", left_out)):
        if names:
            more = f" and {len(names) - SHOWN:,} more" * (len(names) > SHOWN)
            click.echo(printable(f"{title}: {', '.join(names[:SHOWN])}{more}"), err=True)
    if not (view.held or view.awaited or view.refused):
        click.echo(f"No device with this task trusts the key yet; see --trust {key}.pub", err=True)
    return print_json(view) if as_json else console.show(_lines(view))


@task.command("list")
@json_option
def list_published(as_json: bool) -> None:
    """Show each task's latest published version, and who lacks it."""
    views = connect().publications()
    if as_json:
        return print_json(views)
    if not views:
        return click.echo("Nothing is published. See `emberfl task publish --help`.", err=True)
    return console.show([line for view in views for line in ("", *_lines(view))][1:])


def _lines(view: PublicationView) -> list[str]:
    total = view.held + view.awaited + view.refused + view.untrusting
    lines = tables.facts(
        [
            ("Task", f"{view.task}, version {view.version} ({view.entry})"),
            ("Key", view.key),
            ("Published", f"{words.local_time(view.published_at)}, by {view.published_by}"),
            ("Devices", f"{view.held:,} of {total:,} have it"),
            *((f"Job {name}", standing) for name, standing in view.jobs.items()),
        ]
    )
    if lacking := list(view.lacking.items())[:SHOWN]:
        lines += tables.section(tables.table(("DEVICE", "WHY IT LACKS IT"), lacking))
    return lines
