"""What the two emulations share. Their agent is the last commit, not the working tree."""

import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

from emberfl_cli.local import LocalAggregator
from emberfl_shared.job_spec import JobSpec

REPOSITORY = Path(__file__).resolve().parents[2]
TASK_FILE = Path(__file__).with_name("paced.py")
BEGAN = time.monotonic()


def run(*command, **options):
    return subprocess.run(list(map(str, command)), check=True, **options)


def check(holds, claim, evidence=""):
    if not holds:
        sys.exit(f"FAILED: {claim}\n{evidence}")
    print(f"{time.monotonic() - BEGAN:5.0f} s  ok  {claim}", flush=True)


def wait_for(what, condition, seconds=1200, pause=0.5):
    give_up = time.monotonic() + seconds
    while not (value := condition()):
        if time.monotonic() > give_up:
            sys.exit(f"FAILED: waited in vain for {what}")
        time.sleep(pause)
    return value


def emptied(folder):
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    return folder


def cached(folder, make):
    """`folder`, as `make` left it in this run or an earlier one."""
    mark = folder.with_name(f"{folder.name}.done")
    if not mark.exists():
        make(emptied(folder))
        mark.touch()
    return folder


def clone(folder):
    run("git", "clone", "--quiet", REPOSITORY, emptied(folder))
    return folder


def tool(work, package, program):
    def install(folder):
        run(sys.executable, "-m", "venv", folder)
        run(folder / "bin/pip", "install", "--quiet", package)

    return cached(work / package, install) / "bin" / program


@contextmanager
def aggregator(folder, *options):
    server = LocalAggregator(emptied(folder), "--heartbeat", "2", *options)
    try:
        server.start()
        with server.client() as client:
            yield server, client
    finally:
        server.cut()


def submit(client, name, steps, checkpoint):
    fixed = {"rounds": 1, "devices_per_round": 1, "batch_size": 8, "deadline": "6h"}
    client.submit(JobSpec(name=name, task="paced", steps=steps, checkpoint=checkpoint, **fixed))


def finish(client, name):
    """The job's only round, once it has closed."""
    wait_for(f"the job {name}", lambda: client.job(name).state != "running")
    job = client.job(name)
    check(job.state == "finished", f"the job {name} finishes", job.reason)
    return job.rounds[-1]
