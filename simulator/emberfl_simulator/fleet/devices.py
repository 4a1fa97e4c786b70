"""The virtual devices of a scenario."""

import math
import random
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import repeat

from emberfl_aggregator.decisions.planning import History, Risk
from emberfl_shared.errors import EmberError
from emberfl_shared.job_spec import JobSpec
from emberfl_simulator.fleet import power
from emberfl_simulator.fleet.traces import read_trace
from emberfl_simulator.quantities import Spread
from emberfl_simulator.scenario import Faults, Group, Scenario

DOWNTIME_QUANTILES = 8
_KEYS = (
    "step_time",
    "bandwidth",
    "checkpoint_time",
    "restart_time",
    "spool_loss",
    "watts",
    "joules_per_megabyte",
)


@dataclass(slots=True)
class VirtualDevice:
    name: str
    step_seconds: float
    bandwidth: float
    save_seconds: float
    restart_seconds: float
    spool_loss: float
    watts: float
    joules_per_megabyte: float
    supply: power.Supply
    cell: power.Cell | None
    known_risk: Risk | None
    builds_frozen: bool
    samples: int = 0
    steps: int = 0  # in a round
    in_epochs: bool = False
    history: History = field(default_factory=History)
    holds_frozen: bool = False  # in its spool
    booted_at: float = 0.0  # the end of its last restart after a fault
    model_round: int | None = None  # the round whose model is in its spool

    def available_at(self, now: float) -> float:
        at = max(now, self.booted_at)
        if self.cell:
            at = self.cell.wakes_at(at)
        return at if at == math.inf else max(at, self.supply.uptime(at)[0])


def device_names(scenario: Scenario) -> list[str]:
    """`name-1` and on, or with one data folder a device, the folders' names in order."""
    training = scenario.training
    if training and training.split == "folders":
        names = sorted(path.name for path in training.data.glob("[!.]*") if path.is_dir())
        if len(names) != scenario.fleet_size:
            raise EmberError(
                f"{training.data} has {len(names)} folders for {scenario.fleet_size} devices"
            )
        return names
    counts = Counter[str]()
    names = []
    for group in scenario.devices:
        names += [f"{group.name}-{counts[group.name] + n + 1}" for n in range(group.count)]
        counts[group.name] += group.count
    return names


def build_fleet(
    scenario: Scenario, samples: Mapping[str, int] | None = None
) -> dict[str, VirtualDevice]:
    """`samples` has each device's count, if there is real data."""
    job, names = scenario.job, iter(device_names(scenario))
    fleet = {
        device.name: device
        for number, group in enumerate(scenario.devices)
        if group.count
        for device in _Builder(group, job, f"{job.seed}/{number}").devices(names)
    }
    recipe = job.recipe()
    for name, device in fleet.items():
        device.samples = samples[name] if samples else device.samples
        device.steps, device.in_epochs = recipe.steps_for(device.samples), bool(job.epochs)
    return fleet


class _Builder:
    def __init__(self, group: Group, job: JobSpec, seed: str) -> None:
        self._group, self._job, self._seed = group, job, seed

    def devices(self, names: Iterator[str]) -> Iterator[VirtualDevice]:
        group = self._group
        columns = [self._dealt(getattr(group, key), key) for key in _KEYS]
        columns[0] = [batch * self._job.accumulate for batch in columns[0]]
        used = self._job.steps * self._job.batch_size * self._job.accumulate
        samples = iter(self._dealt(group.samples, "samples")) if group.samples else repeat(used)
        for (step, link, save, restart, loss, watts, sending), (supply, rate, down), cell in zip(
            zip(*columns, strict=True), self._supplies(columns[0]), self._cells(), strict=True
        ):
            known = None
            if group.faults.known:
                shares = [(n + 0.5) / DOWNTIME_QUANTILES for n in range(DOWNTIME_QUANTILES)]
                downtimes = tuple(map(down.quantile, shares)) if down.shape else (down.mean,)
                known = Risk.known(rate, downtimes, restart, loss)
            yield VirtualDevice(
                next(names),
                step,
                link,
                save,
                restart,
                loss,
                watts,
                sending,
                supply,
                cell,
                known,
                group.builds_frozen,
                max(round(next(samples)), 1),
            )

    def _dealt(self, spread: Spread, key: str) -> list[float]:
        return spread.over(self._group.count, random.Random(f"{self._seed}/{key}"))

    def _supplies(self, step_times: list[float]) -> Iterator[tuple[power.Supply, float, power.Law]]:
        """Each device's supply, its faults a second, and its downtimes."""
        faults = self._group.faults
        downs = [
            power.Law(mean, faults.downtime_shape) for mean in self._dealt(faults.downtime, "down")
        ]
        if faults.probability:
            for n, p in enumerate(self._dealt(faults.probability, "faults")):
                rate = -math.log1p(-min(p, 1 - 1e-12)) / step_times[n]
                yield power.StepFaults(f"{self._seed}/{n}", p, downs[n]), rate, downs[n]
        elif faults.every:
            for n, mean in enumerate(self._dealt(faults.every, "faults")):
                up = power.Law(mean, faults.shape)
                yield power.Renewal(f"{self._seed}/{n}", up, downs[n]), 1 / mean, downs[n]
        else:
            supplies = self._replays(faults) if faults.trace else [power.Supply()] * len(downs)
            yield from zip(supplies, [0.0] * len(downs), downs, strict=True)

    def _replays(self, faults: Faults) -> Iterator[power.Supply]:
        assert faults.trace
        recorded = list(read_trace(faults.trace).values())
        chance = random.Random(f"{self._seed}/trace")
        chance.shuffle(recorded)
        whole = (min(s[0][0] for s in recorded), max(s[-1][1] for s in recorded))
        for n in range(self._group.count):
            spells = recorded[n % len(recorded)]
            window = whole if faults.trace_clock == "shared" else (spells[0][0], spells[-1][1])
            # A recording that is used again starts elsewhere, or its twins would fail together.
            if faults.trace_clock == "own" or n % len(recorded) == 0:
                offset = float(int(chance.uniform(0, window[1] - window[0])))
            yield power.Replay(spells, window, offset)

    def _cells(self) -> Iterator[power.Cell | None]:
        battery = self._group.battery
        if battery is None:
            yield from [None] * self._group.count
            return
        keys = ("watt_hours", "charge", "charging_watts")
        columns = [self._dealt(getattr(battery, key), key) for key in keys]
        for watt_hours, charge, watts in zip(*columns, strict=True):
            if not watt_hours:
                raise EmberError("battery.watt_hours must be above 0")
            yield power.Cell(watt_hours * 3600, watt_hours * 3600 * charge, watts)
