"""`emberfl job`."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import click

from emberfl_cli.client import Client
from emberfl_cli.commands.common import (
    confirm,
    connect,
    reporting_outages,
    seen_option,
    stream_option,
    until_interrupted,
    yes_option,
)
from emberfl_cli.commands.job_init import init
from emberfl_cli.commands.name_completion import job_argument
from emberfl_cli.exits import Exit
from emberfl_cli.json_output import print_json
from emberfl_cli.render import console, jobs, live, say
from emberfl_shared.errors import EmberError
from emberfl_shared.job_spec import JobChange, JobSpec
from emberfl_shared.settings_file import read_settings, validate
from emberfl_shared.statistics import model_notes
from emberfl_shared.system.commands import EXISTING_FILE, json_option
from emberfl_shared.system.durable import read_chunks, sha256_of
from emberfl_shared.views import JobView

NEW_FILE = click.Path(dir_okay=False, path_type=Path)
round_option = click.option(
    "--round", "number", type=click.IntRange(0), help="A kept round.  [default: latest]"
)


class UnfinishedError(EmberError):
    exit_code = Exit.UNFINISHED


@click.group()
def job() -> None:
    """Submit, follow and steer training jobs."""


job.add_command(init)


@job.command()
@click.argument("file", type=EXISTING_FILE)
@click.option(
    "--wait", is_flag=True, help="Follow it to its end, or that of its first run; fail if it stops."
)
@json_option
def submit(file: Path, wait: bool, as_json: bool) -> None:
    """Start the job that FILE describes. Submitting the same job again changes nothing."""
    spec = read_settings(JobSpec, file)
    for warning in spec.strays_in_params():
        say(warning, "yellow")
    client = connect()
    view = client.submit(spec, file.parent)
    if view.state == "finished":
        say(
            f"Nothing was trained: {view.name!r} was submitted before, and has finished. "
            "To train again, give the job a new name, or more rounds with `emberfl job update`.",
            "yellow",
        )
    elif view.rounds_done:
        say(f"Nothing new was started: {view.name!r} was submitted before.", "yellow")
    elif spec.quorum and spec.quorum > (devices := _devices_for(client, view)):
        say(
            f"The quorum is {spec.quorum}, and the job has {devices} to draw on, so no round "
            f"closes until more devices join. To lower it: emberfl job update {view.name} "
            f"--quorum {devices}",
            "yellow",
        )
    if wait:
        if view.state != "finished" and not view.runs_done:
            with until_interrupted():
                live.progress(_first_run(client.follow(view.name, view.rounds_done)))
        view = client.job(view.name)
    _report(view, as_json)
    if wait and not view.runs_done:
        _require_finished(view)


@job.command()
@job_argument
@stream_option
def watch(name: str, as_json: bool) -> None:
    """Follow a job to its end; fail unless it finishes. Ctrl-C leaves the job running."""
    client = connect()
    views = client.follow(name, max(client.job_status(name).rounds_done - jobs.SHOWN_ROUNDS, 0))
    with until_interrupted():
        if as_json:
            _print_changes(reporting_outages(views))
        else:
            live.progress(views)
    view = client.job_status(name)
    if not as_json:
        _report(view, as_json)
    _require_finished(view)


@job.command("list")
@json_option
def list_jobs(as_json: bool) -> None:
    """List every job."""
    found = connect().jobs()
    if as_json:
        return print_json(found)
    if not found:
        return console.say(
            "No jobs yet. Run `emberfl job init`, then `emberfl job submit job.toml`."
        )
    return console.show(jobs.listing(found))


@job.command()
@job_argument
@json_option
def show(name: str, as_json: bool) -> None:
    """Show whether a job is on track. With its scores, its costs, advice and its latest rounds."""
    client = connect()
    if as_json:
        return print_json(client.job(name))
    after = max(client.job_status(name).rounds_done - jobs.SHOWN_ROUNDS, 0)
    return console.show(jobs.detail(client.job(name, after)))


@job.command()
@job_argument
@seen_option
@json_option
def pause(name: str, seen: int | None, as_json: bool) -> None:
    """Have devices checkpoint and stop. The deadline stands still."""
    _report(connect().steer_job(name, "pause", seen=seen), as_json)


@job.command()
@job_argument
@seen_option
@json_option
def resume(name: str, seen: int | None, as_json: bool) -> None:
    """Go on with a paused or a failed job."""
    _report(connect().steer_job(name, "resume", seen=seen), as_json)


@job.command()
@job_argument
@yes_option
@seen_option
@json_option
def cancel(name: str, yes: bool, seen: int | None, as_json: bool) -> None:
    """End a job now. Its latest models can still be exported."""
    client = connect()
    seen = confirm(client, lambda: f"Cancel {name!r}? It cannot be resumed.", yes, seen)
    _report(client.steer_job(name, "cancel", seen=seen), as_json)


@job.command()
@job_argument
@yes_option
@seen_option
@json_option
def delete(name: str, yes: bool, seen: int | None, as_json: bool) -> None:
    """Delete a job that has ended, with its history and models. Promoted models stay."""
    client = connect()
    seen = confirm(client, lambda: f"Delete {name!r}? This cannot be undone.", yes, seen)
    client.delete_job(name, seen=seen)
    if as_json:
        return print_json({"deleted": name})
    return click.echo(f"Deleted {name}.", err=True)


@job.command()
@job_argument
@click.option("--rounds", metavar="N", help="In all, or in each run of a repeating job.")
@click.option("--every", metavar="TIME|CRON", help='Such as 24h, or "0 2 * * * Europe/Berlin".')
@click.option("--devices-per-round", metavar="N|SHARE", help="Such as 10 or 60%.")
@click.option("--quorum", metavar="N", help="A lower one also applies to the open round.")
@click.option("--deadline", metavar="TIME|auto", help="Such as 20m.")
@seen_option
@json_option
def update(name: str, seen: int | None, as_json: bool, **changes: object) -> None:
    """Change a job from its next round on, or have a finished one go on."""
    if all(value is None for value in changes.values()):
        raise click.UsageError("name at least one setting to change")
    _report(connect().update_job(name, validate(JobChange, changes), seen=seen), as_json)


@job.command()
@job_argument
@click.option("--round", "number", type=click.IntRange(0), required=True, help="A kept round.")
@yes_option
@seen_option
@json_option
def rollback(name: str, number: int, yes: bool, seen: int | None, as_json: bool) -> None:
    """Go on from an earlier round's model. The open round is called off."""
    client = connect()

    def question() -> str:
        done = client.job_status(name).rounds_done
        return f"Roll {name!r} back from round {done} to round {number}? All work since is lost."

    _report(client.roll_back(name, number, seen=confirm(client, question, yes, seen)), as_json)


@job.command()
@job_argument
@json_option
def history(name: str, as_json: bool) -> None:
    """Print every closed round's figures as CSV."""
    if as_json:
        return print_json(connect().history(name))
    return click.echo(connect().history_csv(name), nl=False)


@job.command()
@job_argument
@click.option("-o", "--output", type=NEW_FILE, required=True)
@round_option
@click.option("--trainable", is_flag=True, help="Leave out the frozen tensors.")
@json_option
def export(name: str, output: Path, number: int | None, trainable: bool, as_json: bool) -> None:
    """Write the model as a safetensors file. It loads with load_state_dict."""

    def waiting(why: str) -> None:
        say(f"Waiting: {why}.", "yellow")

    connect().export(name, output, number, trainable=trainable, on_wait=waiting)
    file = click.format_filename(output)
    if model_notes.is_untrained(output):
        say(
            f"Its local_tensors are as the job began with them. `emberfl job promote {name}` gives "
            "each device a model with those that it has trained.",
            "yellow",
        )
    if as_json:
        return print_json({"file": file, "sha256": sha256_of(read_chunks(output))})
    return click.echo(f"Wrote {file}.", err=True)


@job.command()
@job_argument
@round_option
@click.option(
    "--as",
    "as_name",
    metavar="NAME",
    help="Its name on devices.  [default: that under [promote], or the job's]",
)
@click.option("--first", metavar="LABEL", multiple=True, help="Try it on such devices first.")
@seen_option
@json_option
def promote(
    name: str,
    number: int | None,
    as_name: str | None,
    first: tuple[str, ...],
    seen: int | None,
    as_json: bool,
) -> None:
    """Send the model to the devices. It lands in models/ on each that offers the job's task."""
    view = connect().promote(name, number, as_name=as_name, first=first, seen=seen)
    if as_json:
        return print_json(view)
    devices = len(view.held_by) + len(view.awaited_by)
    named = f" as {view.name}" if view.name != view.job else ""
    later = f" `emberfl model release {view.name}` sends it to all." if first else ""
    return click.echo(
        f"Promoted round {view.round} of {view.job}{named}. Devices that have it: "
        f"{len(view.held_by)} of {devices}; follow the rest with `emberfl fleet`.{later}",
        err=True,
    )


def _first_run(views: Iterable[JobView | Exception]) -> Iterator[JobView | Exception]:
    for view in views:
        yield view
        if isinstance(view, JobView) and view.runs_done:
            return


def _devices_for(client: Client, view: JobView) -> int:
    return sum(
        view.task in device.tasks
        and set(view.spec.target) <= set(device.labels)
        and not (device.state == "revoked" or device.drained or device.quarantined)
        for device in client.devices()
    )


def _report(view: JobView, as_json: bool) -> None:
    if as_json:
        return print_json(view)
    return console.show([jobs.status(view)])


def _print_changes(views: Iterable[JobView]) -> None:
    last = None
    for view in views:
        if last != (last := (view.state, view.reason, view.rounds_done, view.rounds_planned)):
            print_json(view, indent=None)


def _require_finished(view: JobView) -> None:
    if view.state != "finished":
        raise UnfinishedError(f"job {view.name!r} did not finish: {view.reason}")
