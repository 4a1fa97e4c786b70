"""How long commands take with a large fleet: python -m benchmarks.cli"""

import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click
import psutil

from emberfl_cli.local import LocalAggregator
from tests.support.populate import open_state, populate

COMMANDS = (
    "--help",
    "fleet",
    "fleet --json",
    "fleet --trouble",
    "job show keywords",
    "job history keywords",
    "round show keywords",
    "events",
)


@click.command()
@click.option("--devices", default=10_000)
@click.option("--rounds", default=1_000)
@click.option("--repeats", default=5)
def main(devices, rounds, repeats):
    with tempfile.TemporaryDirectory() as folder:
        state = open_state(Path(folder))
        populate(state, devices, rounds)
        state.database.close()
        aggregator = LocalAggregator(Path(folder))
        aggregator.start()
        try:
            with aggregator.client() as client:
                client.steer_job("keywords", "pause")  # Its invented devices would never answer.
            print("| Command | Wall, s | CPU of the command, s | CPU of the aggregator, s |")
            print("|---|---|---|---|")
            for command in COMMANDS:
                runs = [measure(aggregator, command) for _ in range(repeats + 1)][1:]
                medians = (f"{statistics.median(column):.2f}" for column in zip(*runs, strict=True))
                print(f"| `{command}` | {' | '.join(medians)} |")
            print(f"Load average: {os.getloadavg()[0]:.1f}")
        finally:
            aggregator.cut()


def measure(aggregator, command):
    def clocks():
        own = resource.getrusage(resource.RUSAGE_CHILDREN)
        served = psutil.Process(aggregator.pid).cpu_times()
        return time.perf_counter(), own.ru_utime + own.ru_stime, served.user + served.system

    environment = os.environ | {"EMBERFL_PROFILE": str(aggregator.state), "no_proxy": "*"}
    program, before = Path(sys.executable).with_name("emberfl"), clocks()
    subprocess.run([program, *command.split()], env=environment, capture_output=True, check=True)
    return [end - start for start, end in zip(before, clocks(), strict=True)]


if __name__ == "__main__":
    main()
