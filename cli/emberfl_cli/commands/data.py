"""`emberfl data`."""

from pathlib import Path

import click

from emberfl_cli import asking
from emberfl_cli.commands.common import connect
from emberfl_cli.json_output import print_json
from emberfl_cli.render import console, findings
from emberfl_shared.errors import EmberError
from emberfl_shared.job_spec import JobSpec
from emberfl_shared.settings_file import read_settings
from emberfl_shared.system.commands import json_option


@click.command()
@click.argument("task", required=False)
@asking.like_option
@asking.fleet_options
@click.option("--job", metavar="NAME", help="Ask nobody, and show the statistics of this job.")
@json_option
def data(
    task: str | None,
    like: Path | None,
    target: tuple[str, ...],
    wait: str,
    secure: bool,
    job: str | None,
    as_json: bool,
) -> None:
    """Show what the fleet's data holds, pooled. No sample leaves its device."""
    if bool(job) == bool(task or like) or (job and (target or secure)):
        raise click.UsageError("give either a TASK, or --job alone")
    client = connect()
    if job:
        found = client.findings(job)
    else:
        settings = asking.carried_from(read_settings(JobSpec, like)) if like else {}
        settings |= {"task": task} if task else {}
        found = asking.ask(client, asking.spec_for("describe", settings, target, wait, secure))
    if found.data is None:
        raise EmberError(f"job {job!r} has no statistics; `statistics = true` begins with them")
    if as_json:
        return print_json({"task": found.task, **dict(found.data), **findings.absences(found)})
    return console.show(findings.fleet_data(found, found.data))
