"""`emberfl job`."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from emberfl_cli.commands.common import connect, json_option, print_json
from emberfl_shared.commands import EXISTING_FILE
from emberfl_shared.errors import EmberError

if TYPE_CHECKING:
    from emberfl_shared.views import JobView

name_argument = click.argument("name", metavar="JOB")
round_option = click.option(
    "--round", "number", type=click.IntRange(0), help="A kept round.  [default: latest]"
)


@click.group()
def job() -> None:
    """Submit, follow and steer training jobs."""


@job.command()
@click.argument("file", type=EXISTING_FILE)
@click.option("--wait", is_flag=True, help="Follow it to its end; fail unless it finishes.")
@json_option
def submit(file: Path, wait: bool, as_json: bool) -> None:
    """Start the job that FILE describes. Submitting the same job again changes nothing."""
    from emberfl_cli import render
    from emberfl_shared.job_spec import JobSpec
    from emberfl_shared.settings_file import read_settings

    spec = read_settings(JobSpec, file)
    client = connect()
    view = client.submit(spec, file.parent)
    if wait:
        render.progress(client.follow(view.name))
        view = client.job(view.name)
    _report(view, as_json)
    if wait and view.state != "finished":
        raise EmberError(f"job {view.name!r} did not finish: {view.reason}")


@job.command("list")
@json_option
def list_jobs(as_json: bool) -> None:
    """List every job."""
    jobs = connect().jobs()
    if as_json:
        return print_json(jobs)
    from emberfl_cli import render

    return render.jobs(jobs)


@job.command()
@name_argument
@json_option
def show(name: str, as_json: bool) -> None:
    """Show a job's rounds, and what it is waiting for."""
    view = connect().job(name)
    if as_json:
        return print_json(view)
    from emberfl_cli import render

    return render.job(view)


@job.command()
@name_argument
@json_option
def pause(name: str, as_json: bool) -> None:
    """Have devices checkpoint and stop. The deadline stands still."""
    _report(connect().steer_job(name, "pause"), as_json)


@job.command()
@name_argument
@json_option
def resume(name: str, as_json: bool) -> None:
    """Go on with a paused job."""
    _report(connect().steer_job(name, "resume"), as_json)


@job.command()
@name_argument
@json_option
def cancel(name: str, as_json: bool) -> None:
    """End a job now. Its latest models can still be exported."""
    _report(connect().steer_job(name, "cancel"), as_json)


@job.command()
@name_argument
@click.option("--rounds", type=int)
@click.option("--devices-per-round", type=int)
@click.option("--quorum", type=int)
@click.option("--deadline", metavar="TIME")
@json_option
def update(name: str, as_json: bool, **changes: object) -> None:
    """Change a running job, from its next round on."""
    from emberfl_shared.job_spec import JobChange
    from emberfl_shared.settings_file import validate

    if all(value is None for value in changes.values()):
        raise click.UsageError("name at least one setting to change")
    _report(connect().update_job(name, validate(JobChange, changes)), as_json)


@job.command()
@name_argument
@click.option("-o", "--output", type=click.Path(dir_okay=False, path_type=Path), required=True)
@round_option
def export(name: str, output: Path, number: int | None) -> None:
    """Write the model as a safetensors file that loads with load_state_dict."""
    connect().export(name, output, number)
    click.echo(f"Wrote {output}.", err=True)


@job.command()
@name_argument
@round_option
@json_option
def promote(name: str, number: int | None, as_json: bool) -> None:
    """Place the model in models/ on every device that offers the job's task."""
    view = connect().promote(name, number)
    if as_json:
        return print_json(view)
    devices = len(view.held_by) + len(view.awaited_by)
    return click.echo(
        f"Promoted round {view.round} of {view.job}. Devices that have it: "
        f"{len(view.held_by)} of {devices}; follow the rest with `emberfl fleet`.",
        err=True,
    )


def _report(view: "JobView", as_json: bool) -> None:
    if as_json:
        return print_json(view)
    from emberfl_cli import render

    return render.job_status(view)
