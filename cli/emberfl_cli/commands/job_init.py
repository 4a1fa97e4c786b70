"""`emberfl job init`."""

from pathlib import Path
from typing import Any

import click

from emberfl_cli import asking
from emberfl_cli.commands.common import connect
from emberfl_cli.job_template import BUILT_IN, PROPOSED, job_toml
from emberfl_cli.json_output import print_json
from emberfl_cli.render import console, findings, say
from emberfl_shared.errors import EmberError
from emberfl_shared.job_spec import JobSpec
from emberfl_shared.settings_file import validate
from emberfl_shared.statistics import fleet_params
from emberfl_shared.system.commands import json_option
from emberfl_shared.wire.statistics import Statistics


@click.command()
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path), default="job.toml")
@click.option("--task", default="mnist", help="One that your devices offer.")
@click.option("--name", help="Of the job.  [default: the task's]")
@click.option(
    "--from-fleet", is_flag=True, help="Take classes, columns and scales from the devices' data."
)
@click.option("--label", metavar="COLUMN", help="A table's classes.  [default: the likeliest]")
@click.option("--drop", metavar="COLUMN", multiple=True, help="A table's column to leave out.")
@click.option("--decimal", type=click.Choice([".", ","]), help="Where a table does not show it.")
@asking.fleet_options
@json_option
def init(
    file: Path,
    task: str,
    name: str | None,
    from_fleet: bool,
    label: str | None,
    drop: tuple[str, ...],
    decimal: str | None,
    target: tuple[str, ...],
    wait: str,
    secure: bool,
    as_json: bool,
) -> None:
    """Write a commented job.toml to start from. Only --from-fleet needs an aggregator."""
    if (label or drop or decimal) and not (task == "table" and from_fleet):
        raise click.UsageError("--label, --drop and --decimal go with --task table --from-fleet")
    params = {key: value for key, value in (("label", label), ("decimal", decimal)) if value}
    job: dict[str, Any] = {"name": name or task, "task": task, "target": list(target)}
    job |= {"privacy": {"secure_aggregation": True}} if secure else {}
    spec, shown, remarks = validate(JobSpec, job), {}, []
    if from_fleet:
        if task not in BUILT_IN:
            raise EmberError(
                f"--from-fleet is for {', '.join(BUILT_IN)}; a task of your own reads the fleet's "
                "statistics in self.context, if its job has `statistics = true`"
            )
        if file.exists():  # Before the devices are put to work.
            raise EmberError(f"{file} exists already")
        settings = {"task": task, "params": params}
        found = asking.ask(connect(), asking.spec_for("describe", settings, target, wait, secure))
        assert found.data
        dropped = {fleet_params.name_in(found.data.columns, column) for column in drop}
        columns = {key: value for key, value in found.data.columns.items() if key not in dropped}
        params = fleet_params.completed(task, params, columns)
        remarks = _left_out(columns, params) if task == "table" else []
        devices = max(min(found.data.device_count + found.missing_count, 10), spec.least_updates)
        job |= BUILT_IN[task] | {"rounds": 20, "devices_per_round": devices, "params": params}
        spec = validate(JobSpec, job)
        shown = {"params": params, "withheld": found.data.withheld, **findings.absences(found)}
        if not as_json:
            console.show(findings.fleet_data(found, found.data))
    text = job_toml(spec, remarks)
    with file.open("x", encoding="utf-8") as new:
        new.write(text)
    if as_json:
        return print_json({"file": click.format_filename(file), **shown})
    for remark in remarks:
        say(remark, "yellow")
    if "label" in params:
        say(f"The model will learn the column {params['label']}; --label names another.")
    if not spec.masked:
        say(f"For slow or metered links, take the # off {PROPOSED}.")
    return say(f"Wrote {file}. Edit it, then run `emberfl job submit {file}`.")


def _left_out(columns: Statistics, params: dict[str, Any]) -> list[str]:
    label = fleet_params.name_in(columns, params["label"])
    reasons = {name: fleet_params.why_unfit(name, c, columns[label]) for name, c in columns.items()}
    remarks = [
        f"{name} is left out: {why}." for name, why in reasons.items() if why and name != label
    ]
    if params.keys().isdisjoint(("numbers", "categories")):
        raise EmberError(" ".join(["no column is fit to learn from.", *remarks]))
    return remarks
