"""`emberfl evaluate`."""

from pathlib import Path
from typing import Any

import click

from emberfl_cli import asking
from emberfl_cli.client import Client
from emberfl_cli.commands.common import connect
from emberfl_cli.json_output import print_json
from emberfl_cli.render import console, findings, say
from emberfl_shared.errors import EmberError
from emberfl_shared.job_spec import JobSpec
from emberfl_shared.settings_file import read_settings
from emberfl_shared.statistics import model_notes
from emberfl_shared.system.commands import json_option


@click.command()
@click.argument("model", metavar="JOB|FILE")
@click.option("--round", "number", type=click.IntRange(0), help="A kept round.  [default: latest]")
@click.option("--task", help="Of a FILE that does not say.  [default: the fleet's only one]")
@asking.like_option
@asking.fleet_options
@json_option
def evaluate(
    model: str,
    number: int | None,
    task: str | None,
    like: Path | None,
    target: tuple[str, ...],
    wait: str,
    secure: bool,
    as_json: bool,
) -> None:
    """Score a model on the fleet, without training. FILE is a safetensors file."""
    client = connect()
    settings = asking.carried_from(read_settings(JobSpec, like)) if like else {}
    settings |= {"task": task} if task else {}
    if Path(model).is_file() or "/" in model or model.endswith(".safetensors"):
        if number is not None:
            raise click.UsageError("--round is for a job's models, and this is a file")
        settings = _of_file(client, Path(model), settings)
    else:
        number, settings = _of_job(client, model.removeprefix("job:"), number, settings)
    spec = asking.spec_for("evaluate", settings, target, wait, secure)
    found = asking.ask(client, spec)
    assert found.evaluation
    if as_json:
        scores = dict(found.evaluation) | {"round": number}
        return print_json({"model": model, **scores, **findings.absences(found)})
    title = model if number is None else f"round {number} of {model}"
    return console.show(findings.evaluation(title, found, found.evaluation, spec.params))


def _of_job(
    client: Client, name: str, number: int | None, given: dict[str, Any]
) -> tuple[int, dict[str, Any]]:
    view = client.job_status(name)
    if not view.kept_rounds:
        raise EmberError(f"job {name!r} has no model yet")
    number = view.kept_rounds[-1] if number is None else number
    weights = {"initial_weights": f"job:{name}@{number}"}
    return number, asking.carried_from(view.spec) | given | weights


def _of_file(client: Client, path: Path, given: dict[str, Any]) -> dict[str, Any]:
    if not path.is_file():
        raise EmberError(f"there is no file {path}")
    with path.open("rb") as file:
        notes = model_notes.read(file)
    if model_notes.is_untrained(path):
        say(
            "This file's local_tensors are as its job began with them. `emberfl evaluate JOB` "
            "scores with those that each device has trained.",
            "yellow",
        )
    settings = ({"task": notes.task, "params": notes.params} if notes else {}) | given
    if notes and notes.params_digest and "params" not in given:
        settings["params"] = _params_of(client, notes, path)
    if "task" not in settings:
        offered = sorted({t for d in client.devices() if d.state != "revoked" for t in d.tasks})
        if len(offered) != 1:
            choice = f"one of {', '.join(offered)}" if offered else "and join a device first"
            raise EmberError(f"{path} does not say what its task is; give --task, {choice}")
        settings["task"] = offered[0]
    return settings | {"initial_weights": str(path.absolute())}


def _params_of(client: Client, notes: model_notes.ModelNotes, path: Path) -> dict[str, Any]:
    """With only some of them, a task might fall back on its defaults and score another model."""
    for job in client.jobs():
        if job.task == notes.task:
            params = client.job_status(job.name).spec.params
            if model_notes.digest_of(params) == notes.params_digest:
                return params
    raise EmberError(f"{path} needs [params] that no job here has; give --like with its job.toml")
