"""Times each page of the dashboard on a real aggregator with a large, invented past.

python -m benchmarks.dashboard
"""

import os
import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import click
import httpx
import psutil

from emberfl_cli.local import LocalAggregator
from tests.support.populate import open_state, populate

TARGET_SECONDS = 0.3


def pages(devices: int, rounds: int) -> dict[str, str]:
    return {
        "Overview": "",
        "Fleet": "fleet",
        "Fleet, in trouble": "fleet?trouble=1",
        "Fleet, last page by interval": f"fleet?sort=interval&offset={max(devices - 50, 0)}",
        "Device": "devices/north-0001",
        "Jobs": "jobs",
        "Job": "jobs/keywords",
        "Round": f"jobs/keywords/rounds/{rounds + 1}",
        "Events": "events",
        "Audit trail": "events?audit=1",
    }


@contextmanager
def browser_of(aggregator: LocalAggregator) -> Iterator[httpx.Client]:
    with aggregator.client() as client:
        url, token, tls = client.profile.url, client.profile.token, client.profile.ssl_context()
    with httpx.Client(
        base_url=f"{url}/dashboard/", verify=tls, trust_env=False, timeout=60
    ) as http:
        http.post("login", data={"secret": token}, headers={"origin": url})
        yield http


@click.command(help=__doc__)
@click.option("--devices", type=click.IntRange(1), default=10_000)
@click.option("--rounds", type=click.IntRange(1), default=1_000)
@click.option("--cohort", type=click.IntRange(1), default=100, help="Devices in each round.")
@click.option("--repeats", type=click.IntRange(1), default=9)
def main(devices: int, rounds: int, cohort: int, repeats: int) -> None:
    with ExitStack() as stack:
        state = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        filled = open_state(state)
        populate(filled, devices, rounds, cohort=cohort)
        filled.database.close()
        aggregator = LocalAggregator(state)
        stack.callback(aggregator.cut)
        aggregator.start()
        browser = stack.enter_context(browser_of(aggregator))
        process, slowest = psutil.Process(aggregator.pid), 0.0
        print("| Page | Median | Slowest | Aggregator's CPU | Sent |\n|---|---|---|---|---|")
        for name, path in pages(devices, rounds).items():
            seconds, cpu_before = [], sum(process.cpu_times()[:2])
            for _ in range(repeats):
                began = time.perf_counter()
                reply = browser.get(path).raise_for_status()
                seconds.append(time.perf_counter() - began)
            cpu = (sum(process.cpu_times()[:2]) - cpu_before) / repeats
            times = (statistics.median(seconds), max(seconds), cpu)
            cells = " | ".join(f"{1000 * figure:.0f} ms" for figure in times)
            print(f"| {name} | {cells} | {reply.num_bytes_downloaded / 1000:.0f} kB |")
            slowest = max(slowest, times[0])
    print(f"Load average {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores")
    if slowest > TARGET_SECONDS:
        raise SystemExit(f"A page's median is above the target of {TARGET_SECONDS} s")


if __name__ == "__main__":
    main()
