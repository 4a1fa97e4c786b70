"""A new fleet's forecasts of a miss, against the misses that follow, in the simulator.

    python -m benchmarks.forecasts --traces DIR

Cells are the share of assignments that were shown a forecast, and for those the mean forecast and
the share that missed, in per cent. The work is 60 steps, and a round ends at its deadline.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click
import numpy as np
from numpy.typing import NDArray

from benchmarks.traces import FLEETS, STEPS
from emberfl_shared.system.commands import FOLDER
from emberfl_simulator import sizes
from emberfl_simulator.engine.engine import Engine
from emberfl_simulator.study import runs_of

SPANS = ((1, 1), (2, 3), (4, 5), (6, 10), (11, 20))  # of rounds
COHORTS = {10: 8, 100: 2}  # with the seeds that each is played on
FLICKERING = {"every": "10m", "downtime": "2m", "downtime_shape": 1}


def fleets(traces: Path) -> Iterator[tuple[str, float, float, dict[str, Any]]]:
    """Each with its step's seconds, its deadline as a multiple of the work, and its faults."""
    for name, fleet in FLEETS.items():
        faults = {"trace": traces / fleet.file, "trace_clock": fleet.clock}
        yield name, fleet.step_seconds, fleet.deadline, faults
    yield "a cut every 10 min", 10, 1.5, FLICKERING


def totals(study: dict[str, Any]) -> NDArray[np.float64]:
    """Up to each round: the assignments, those with a forecast, and their misses, told and true."""
    sums = np.zeros((SPANS[-1][1] + 1, 4))
    for run in runs_of(study):
        engine, assignments = Engine(run.scenario, sizes.assumed(run.scenario)), 0
        for so_far in sums[1:]:
            if played := engine.play_round():
                assignments += len(played.delivered) + len(played.failed)
            tenths = [(tenth.count, tenth.predicted, tenth.missed) for tenth in engine.calibration]
            so_far += (assignments, *np.sum(tenths, axis=0))
    return sums


def cell(assignments: float, shown: float, predicted: float, missed: float) -> str:
    if not shown:
        return "withheld"
    return f"{shown / assignments:.0%}: {100 * predicted / shown:.0f}, {100 * missed / shown:.0f}"


@click.command(help=__doc__)
@click.option("--traces", type=FOLDER, required=True)
def main(traces: Path) -> None:
    print("| Fleet | A round | " + " | ".join(f"Rounds {a}-{b}" for a, b in SPANS) + " |")
    print("|---" * (2 + len(SPANS)) + "|")
    for name, step, deadline, faults in fleets(traces):
        for cohort, seeds in COHORTS.items():
            job = {"steps": STEPS, "rounds": SPANS[-1][1], "devices_per_round": cohort}
            job |= {"deadline": deadline * STEPS * step}
            devices = {"count": 3 * cohort, "step_time": step, "restart_time": 45, "faults": faults}
            study = {"seeds": seeds, "strict_deadline": True, "job": job, "devices": [devices]}
            sums = totals(study)
            cells = (cell(*(sums[last] - sums[first - 1])) for first, last in SPANS)
            print(f"| {name} | {cohort} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
