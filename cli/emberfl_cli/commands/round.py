"""`emberfl round`."""

import click

from emberfl_cli.client import Client
from emberfl_cli.commands.common import connect, seen_option
from emberfl_cli.commands.name_completion import job_argument
from emberfl_cli.json_output import print_json
from emberfl_cli.render import console, rounds
from emberfl_shared.system.commands import json_option
from emberfl_shared.views import RoundDetail

number_argument = click.argument("number", type=click.IntRange(-1), required=False)


@click.group("round")
def round_() -> None:
    """Show or steer one round: by default a job's latest."""


@round_.command()
@job_argument
@number_argument
@click.option("--limit", type=click.IntRange(0, 10_000), default=100, help="Devices to show.")
@json_option
def show(name: str, number: int | None, limit: int, as_json: bool) -> None:
    """Show what each device did in a round, on a timeline."""
    client = connect()
    view = client.round(name, _or_latest(client, name, number), limit=limit)
    if as_json:
        return print_json(view)
    return console.show(rounds.detail(view))


@round_.command()
@job_argument
@number_argument
@seen_option
@json_option
def close(name: str, number: int | None, seen: int | None, as_json: bool) -> None:
    """Make the next model from the updates that are in. The quorum is waived."""
    client = connect()
    _report(client.close_round(name, _or_latest(client, name, number), seen=seen), as_json)


@round_.command()
@job_argument
@number_argument
@click.option("--by", required=True, metavar="TIME", help="Such as 10m.")
@seen_option
@json_option
def extend(name: str, number: int | None, by: str, seen: int | None, as_json: bool) -> None:
    """Put the open round's deadline back."""
    client = connect()
    _report(client.extend_round(name, _or_latest(client, name, number), by, seen=seen), as_json)


def _or_latest(client: Client, name: str, number: int | None) -> int:
    if number is not None:
        return number
    job = client.job_status(name)
    return job.current.number if job.current else job.rounds_done


def _report(view: RoundDetail, as_json: bool) -> None:
    if as_json:
        return print_json(view)
    return console.show([rounds.status(view)])
