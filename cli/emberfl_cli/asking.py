"""Runs a job that only describes or evaluates, and waits for what it finds."""

import secrets
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, TypeVar

import click

from emberfl_cli.client import POLL_SECONDS, Client, UnreachableError
from emberfl_cli.render import say, words
from emberfl_shared.errors import EmberError
from emberfl_shared.job_spec import JobSpec
from emberfl_shared.settings_file import validate
from emberfl_shared.system.commands import EXISTING_FILE
from emberfl_shared.views import ENDED
from emberfl_shared.views.findings import Findings

F = TypeVar("F", bound=Callable[..., Any])
# What decides how a task reads its data, and where. The rest of a job is about training.
_CARRIED = {"task", "task_version", "params", "seed", "batch_size", "target", "privacy"}
_QUIET_SECONDS = 5.0  # before it says what it is waiting for
_NAMED_DEVICES = 5

like_option = click.option(
    "--like", type=EXISTING_FILE, help="A job.toml to take [params], [privacy] and target from."
)


def fleet_options(command: F) -> F:
    """Its command gets `target`, `wait` and `secure`."""
    for option in (
        click.option("--secure", is_flag=True, help="Pool by secure aggregation."),
        click.option(
            "--wait",
            metavar="TIME",
            default="1m",
            help="For devices that are off. Those at work are always waited for.",
        ),
        click.option(
            "--target", metavar="LABEL", multiple=True, help="Only devices that have this label."
        ),
    ):
        command = option(command)
    return command


def carried_from(spec: JobSpec) -> dict[str, Any]:
    return spec.model_dump(include=_CARRIED, exclude_defaults=True)


def spec_for(
    only: Literal["describe", "evaluate"],
    settings: Mapping[str, Any],
    target: tuple[str, ...],
    wait: str,
    secure: bool,
) -> JobSpec:
    own = {**settings, "name": f"{only}-{secrets.token_hex(4)}", "only": only, "deadline": wait}
    if target:
        own["target"] = list(target)
    if secure:
        own["privacy"] = {**own.get("privacy", {}), "secure_aggregation": True}
    # Set, so that a task's own param of the same name is not taken for a slip.
    named = own.get("params", {}).keys() & JobSpec.model_fields.keys()
    defaults = JobSpec(name=own["name"], task="any")
    return validate(JobSpec, {key: getattr(defaults, key) for key in named} | own)


def ask(client: Client, spec: JobSpec, folder: Path = Path()) -> Findings:
    """Raises EmberError if nothing was found. Ctrl-C calls the work off."""
    client.submit(spec, folder)
    try:
        began, told = time.monotonic(), ""
        for found in _polled(client, spec.name, spec.deadline_seconds):
            status = found.reason if isinstance(found, Findings) else f"{found}; trying again"
            if isinstance(found, Findings) and found.state in ENDED:
                break
            if status != told and time.monotonic() - began > _QUIET_SECONDS:
                say(told := status)
                began = time.monotonic()
    except KeyboardInterrupt:
        with suppress(EmberError):
            client.steer_job(spec.name, "cancel")
        raise
    assert isinstance(found, Findings)
    if found.data or found.evaluation:
        return found
    cause = "no device gave a result" if found.state == "finished" else found.reason
    named = [f"{name} ({why})" for name, why in found.missing.items()][:_NAMED_DEVICES]
    missing = f"; missing: {words.listed(named, found.missing_count)}"
    raise EmberError(cause + missing * bool(named))


def _polled(client: Client, name: str, patience: float) -> Iterator[Findings | UnreachableError]:
    """The work survives a cut of the aggregator, so that is waited for as a device is."""
    heard_at = time.monotonic()
    while True:
        try:
            yield client.findings(name)
            heard_at = time.monotonic()
        except UnreachableError as error:
            if time.monotonic() - heard_at > patience:
                raise
            yield error
        time.sleep(POLL_SECONDS)
