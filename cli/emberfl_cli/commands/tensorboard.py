"""`emberfl tensorboard`."""

from collections.abc import Sequence
from pathlib import Path

import click

from emberfl_cli.commands.common import connect
from emberfl_cli.commands.name_completion import job_names
from emberfl_cli.json_output import print_json
from emberfl_cli.render import say, words
from emberfl_shared.system.commands import FOLDER, json_option, needs_extra


@click.command()
@click.argument("names", metavar="[JOB]...", nargs=-1, shell_complete=job_names)
@click.option("--logdir", type=FOLDER, default="runs", help="Each job is a run in this folder.")
@json_option
def tensorboard(names: Sequence[str], logdir: Path, as_json: bool) -> None:
    """Write jobs' histories for TensorBoard; by default every job's.

    Run it again to add the rounds that have closed since.
    """
    with needs_extra("tensorboard"):
        from emberfl_cli.tensorboard_log import write_run  # noqa: PLC0415

    client = connect()
    jobs = [client.job_status(name) for name in dict.fromkeys(names)] or client.jobs()
    written = {
        job.name: write_run(
            logdir / job.name, client.history(job.name), job.submitted_at.timestamp()
        )
        for job in jobs
    }
    if as_json:
        return print_json({"logdir": click.format_filename(logdir), "rounds_written": written})
    rounds, of = words.counted(sum(written.values()), "round"), words.counted(len(jobs), "job")
    return say(f"Wrote {rounds} of {of}. To see them: tensorboard --logdir {logdir}")
