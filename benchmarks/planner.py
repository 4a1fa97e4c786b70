"""CPU time of one adaptive plan: cold, and from the cache of tables.

Each figure is the median over devices with different fault rates and deadlines.

    python benchmarks/planner.py
"""

import itertools
import statistics
import time

from rich.console import Console
from rich.table import Table

from emberfl_aggregator.decisions.planning import Costs, Position, Risk, plan, program
from emberfl_shared.job_spec import JobSpec

STEPS = (1, 10, 50, 64, 1000, 10**4, 10**6)
FAULTS_PER_ROUND = (0.01, 1, 100)
DEADLINES = (1.1, 1.5, 10)  # as multiples of the work
REPEATS = 100


def seconds(steps: int, spool_loss: float, faults: float, deadline: float) -> tuple[float, float]:
    spec = JobSpec(name="job", task="task", steps=steps, deadline=10 * steps * deadline)
    costs = Costs(10, 0.1, checkpoint_bytes=1e6, update_bytes=1e6, bandwidth=1e6)
    risk = Risk.known(faults / (10 * steps), (2, 8, 60, 3600), 5, spool_loss)
    position = Position(0, 0, 0, spec.deadline_seconds)
    program.solve.cache_clear()
    times = [time.process_time()]
    for repeats in (1, REPEATS):
        for _ in range(repeats):
            plan(spec, costs, risk, position)
        times.append(time.process_time())
    return times[1] - times[0], (times[2] - times[1]) / REPEATS


def main() -> None:
    table = Table("steps", "spool loss", "cold, ms", "slowest", "cached, µs", "slowest", box=None)
    for steps, spool_loss in itertools.product(STEPS, (1.0, 0.1)):
        devices = itertools.product(FAULTS_PER_ROUND, DEADLINES)
        cold, cached = zip(*(seconds(steps, spool_loss, *d) for d in devices), strict=True)
        table.add_row(
            f"{steps:,}",
            f"{spool_loss:.0%}",
            *(f"{1e3 * summary(cold):.1f}" for summary in (statistics.median, max)),
            *(f"{1e6 * summary(cached):.0f}" for summary in (statistics.median, max)),
        )
    Console().print(table)


if __name__ == "__main__":
    main()
