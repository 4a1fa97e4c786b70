"""What a simulated aggregator has learned of its devices, and whom it asks."""

import math
from collections import defaultdict
from dataclasses import dataclass

from emberfl_aggregator.decisions import candidates, rounds, schedule, selection
from emberfl_aggregator.decisions.merging.suspicion import Standing
from emberfl_aggregator.decisions.planning import Costs
from emberfl_shared.job_spec import JobSpec
from emberfl_simulator.attempt import Sizes, costs_of
from emberfl_simulator.devices import Device
from emberfl_simulator.workforce import Workforce

_CLEAR = Standing()


@dataclass(slots=True)
class Record:
    last_round: int = 0
    asked: int = 0
    samples: int | None = None
    loss: float | None = None
    standing: Standing = _CLEAR


class Recruiter:
    def __init__(self, fleet: dict[str, Device], sizes: Sizes, workforce: Workforce) -> None:
        self.records: defaultdict[str, Record] = defaultdict(Record)
        self._fleet, self._sizes, self._workforce = fleet, sizes, workforce
        self._work_seconds: dict[str, float | None] = {}  # of the devices that have been timed
        self._lots: list[str] = []
        self._number = 0

    def begin_round(self, seed: int, number: int) -> None:
        self._number = number
        self._lots = selection.draw(self._fleet, len(self._fleet), seed, number)

    def is_timed(self, name: str) -> bool:
        return name in self._work_seconds

    def time(self, spec: JobSpec, device: Device) -> None:
        costs = costs_of(device, self._sizes, device.booted_at)
        self._work_seconds[device.name] = candidates.seconds_to_finish(spec, costs, 0)

    def typical_work(self) -> float | None:
        return schedule.typical(self._work_seconds.values())

    def is_uneven(self) -> bool:
        return schedule.is_uneven(self._work_seconds.values())

    def usable(self) -> int:
        barred = sum(record.standing.bars(self._number) for record in self.records.values())
        return len(self._fleet) - barred

    def choose(
        self, spec: JobSpec, round_: rounds.Round, need: rounds.Recruit, now: float
    ) -> tuple[list[str], float]:
        """The devices, and when another will next be available if those are too few."""
        cohort = round_.rules.cohort
        wanted = selection.shortlist_size(spec, need.count, len(self._fleet))
        shortlist: list[selection.Candidate] = []
        soonest = math.inf
        for name in self._lots[:cohort] if spec.reproducible else self._lots:
            if name in need.exclude or name in self._workforce.attempts:
                continue
            device, record = self._fleet[name], self.records.get(name) or Record()
            if (available_at := device.available_at(now)) > now:
                soonest = min(soonest, available_at)
            elif not record.standing.bars(self._number):
                shortlist.append(self._candidate(spec, device, record, round_, now))
                if len(shortlist) == wanted:
                    break
        request = selection.Request(
            shortlist, need.count, self._number, spec.seed, cohort, len(self._fleet)
        )
        chosen = list(selection.choose(spec, request))
        for name in chosen:
            self.records[name].last_round = self._number
            self.records[name].asked += 1
        return chosen, soonest if len(chosen) < need.count else now

    def _candidate(
        self, spec: JobSpec, device: Device, record: Record, round_: rounds.Round, now: float
    ) -> selection.Candidate:
        if spec.selection_rule == "random":
            return selection.Candidate(device.name)
        costs = costs_of(device, self._sizes, now)
        if not self.is_timed(device.name):
            costs = Costs(None, battery_percent=costs.battery_percent, on_mains=costs.on_mains)
        risk, seconds_left = self._workforce.risk_of(device), round_.deadline_at - now
        return candidates.candidate(
            spec, device.name, record, costs, risk, self._number, seconds_left
        )
