"""`emberfl-agent doctor` and `check-task`."""

import asyncio
from pathlib import Path
from typing import Literal

import click

from emberfl_agent.commands import check_task as checking
from emberfl_agent.commands.doctor import examine
from emberfl_agent.commands.findings import conclude, show
from emberfl_agent.commands.options import DATA_HELP, TASK_HELP, home_option
from emberfl_agent.commands.trial_run import give_way
from emberfl_agent.storage.home import Home
from emberfl_agent.trainer_messages import TaskSource
from emberfl_shared.job_spec import JobSpec
from emberfl_shared.settings_file import read_settings
from emberfl_shared.system.commands import EXISTING_FILE, FOLDER, json_option

REHEARSAL_STEPS = 20
job_option = click.option("--job", type=EXISTING_FILE, help="A job.toml, for the task's settings.")


@click.command()
@home_option
@click.option("--task", help=f"Try this one in place of those offered. {TASK_HELP}")
@click.option("--data", type=FOLDER, help=DATA_HELP)
@job_option
@json_option
def doctor(
    home: Path, task: str | None, data: Path | None, job: Path | None, as_json: bool
) -> None:
    """Check torch, the tasks and their data, sensors, clock, disk and link.

    Exits with 1 if a check fails. It works before joining, and beside a running agent.
    """
    if (task is None) != (data is None):
        raise click.UsageError("--task and --data go together")
    source = TaskSource(task=task, data=data) if task and data else None
    spec = read_settings(JobSpec, job) if job else None
    findings = []

    async def report() -> None:
        async for finding in examine(Home(home), source, spec):
            show(finding, err=as_json)
            findings.append(finding)

    give_way()
    asyncio.run(report())
    conclude(findings, as_json=as_json)


@click.command("check-task", epilog=f"TASK: {TASK_HELP}")
@click.argument("task")
@click.option("--data", type=FOLDER, required=True, help=DATA_HELP)
@job_option
@click.option(
    "--steps", type=click.IntRange(2, 10**6), help=f"[default: the job's, or {REHEARSAL_STEPS}]"
)
@click.option("--threads", type=click.IntRange(1, 1024), help="[default: all cores]")
@click.option("--accelerator", type=click.Choice(["auto", "cpu", "cuda"]), default="auto")
@json_option
def check_task(
    task: str,
    data: Path,
    job: Path | None,
    steps: int | None,
    threads: int | None,
    accelerator: Literal["auto", "cpu", "cuda"],
    as_json: bool,
) -> None:
    """Train TASK straight through and again across a kill, and name any state that is lost.

    Exits with 1 if the two updates differ. It needs no aggregator.
    """
    usual = JobSpec(name="check-task", task="any", steps=REHEARSAL_STEPS)
    spec = read_settings(JobSpec, job) if job else usual
    steps = steps or (REHEARSAL_STEPS if spec.epochs else max(spec.steps, 2))
    spec = spec.model_copy(update={"steps": steps, "epochs": None})
    give_way()
    source = TaskSource(task=task, data=data)
    checks = checking.check_task(source, spec, threads, accelerator, guessed=job is None)
    findings, cost = asyncio.run(checks)
    for finding in findings:
        show(finding, err=as_json)
    conclude(findings, as_json=as_json, **vars(cost))
