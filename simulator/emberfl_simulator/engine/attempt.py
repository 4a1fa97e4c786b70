"""One device working on one assignment, in virtual time.

Between two faults nothing outside can change what a device does, so each such stretch is laid
out at once as a list of activities. It is charged for only as far as it got: to its end, to the
cut, or to the moment when the round called it off.
"""

import math
import random
from dataclasses import dataclass
from typing import Literal, NamedTuple

from emberfl_aggregator.decisions import planning
from emberfl_aggregator.decisions.orchestration.plans import plan_for
from emberfl_aggregator.decisions.orchestration.records import RoundRecord
from emberfl_shared.job_spec import JobSpec
from emberfl_shared.updates.catalog import COMPRESSIONS, LONGEST_CHAIN
from emberfl_shared.wire.protocol import Plan
from emberfl_simulator.fleet.devices import VirtualDevice
from emberfl_simulator.results import Cost

Kind = Literal["download", "train", "save", "backup", "upload", "down", "restart"]
_ROUNDING = 1e-6  # of a step


class Activity(NamedTuple):
    kind: Kind
    start: float
    end: float
    step: int = 0  # that training starts from, or that is saved
    amount: float = 0  # steps or bytes

    def done_by(self, time: float) -> float:
        if time >= self.end:
            return self.amount
        return self.amount * max(0.0, time - self.start) / (self.end - self.start or 1)


class Cut(NamedTuple):
    at: float
    step: int
    saved_step: int


@dataclass
class Sizes:
    """Bytes on the wire."""

    whole_model: float
    difference: float  # a model from the one before
    update: float  # Under masks it changes from round to round.
    checkpoint: float
    frozen: float = 0


def costs_of(device: VirtualDevice, sizes: Sizes, now: float) -> planning.Costs:
    cell = device.cell
    return planning.Costs(
        step_seconds=device.step_seconds,
        save_seconds=device.save_seconds,
        # Papers count checkpoints and charge nothing for them, which `checkpoint_time = 0` says.
        write_seconds=planning.write_seconds(sizes.checkpoint) if device.save_seconds else 0,
        checkpoint_bytes=sizes.checkpoint,
        update_bytes=sizes.update,
        bandwidth=device.bandwidth,
        battery_percent=100 * cell.level(now) / cell.capacity if cell else None,
        on_mains=cell is None,
        joules_per_step=device.watts * device.step_seconds or None,
        steps=device.steps if device.in_epochs else None,
        joules_per_byte=device.joules_per_megabyte / 1e6,
    )


class Attempt:
    def __init__(
        self, device: VirtualDevice, spec: JobSpec, made_for: RoundRecord, sizes: Sizes
    ) -> None:
        self.device, self.spec, self.made_for, self._sizes = device, spec, made_for, sizes
        self.number = made_for.number
        self.cut: Cut | None = None  # while it is down
        self.restarted_at: list[int] = []  # the steps that it had reached
        self.cost = Cost()
        self.log: list[Activity] = []  # what really happened
        self.first_plan: Plan | None = None
        self.delivers = False  # whether the stretch in hand ends with the update in
        self.step = self._saved = self._uploaded = self._offered = 0
        self._stretch: list[Activity] = []
        self._began = 0.0
        self._by_step_fault = False
        self._to_fetch = self._model_lacking() + self._frozen_lacking()
        self._to_send = sizes.update

    @property
    def forecast(self) -> float | None:
        """The first chance of a miss, if an operator would have been shown it."""
        plan = self.first_plan
        return plan.miss_probability if plan and not plan.guessed else None

    def begin_stretch(self, now: float, risk: planning.Risk) -> float:
        """Returns when it ends, with a delivery or a cut."""
        device = self.device
        _, cut_at = device.supply.uptime(now)
        if device.cell:
            cut_at = min(cut_at, now + device.cell.lasts(now, device.watts))
        self._began, self._stretch, self._by_step_fault = now, [], False
        time = self._add("download", now, self._to_fetch / device.bandwidth, 0, self._to_fetch)
        time, trained = self._train(time, cut_at, risk)
        self._add_backups(min(time, cut_at))
        if self._by_step_fault and time <= cut_at:
            self.delivers = False
            return time
        if trained:
            time = self._add("upload", time, self._to_send / device.bandwidth, 0, self._to_send)
        self.delivers, self._by_step_fault = trained and time <= cut_at, False
        return min(time, cut_at)

    def step_at(self, now: float) -> int:
        begun = [a for a in self._stretch if a.kind == "train" and a.start <= now]
        return begun[-1].step + int(begun[-1].done_by(now)) if begun else self.step

    def history(self, now: float) -> list[Activity]:
        """The log, and the stretch in hand as far as it has come."""
        under_way = [
            a._replace(end=min(a.end, now), amount=a.done_by(now))
            for a in self._stretch
            if a.end <= now or (a.start < now and a.kind not in ("save", "backup"))
        ]
        return self.log + under_way

    def end_stretch(self, now: float) -> float:
        """Charge for the stretch as far as `now`. Returns the seconds worked."""
        cost, device = self.cost, self.device
        moved = 0.0
        for activity in self._stretch:
            if activity.start > now:
                continue
            moved += self._charge(activity, now)
        self._stretch = []
        joules = device.watts * (now - self._began) + device.joules_per_megabyte * moved / 1e6
        cost.joules += joules
        if device.cell:
            device.cell.spend(self._began, now, joules)
        return now - self._began

    def suffer_cut(self, now: float) -> bool | None:
        """Roll back, and work out when the device is up again. Returns whether the spool went."""
        device = self.device
        self.cost.faults += 1
        self.cut = Cut(now, self.step, self._saved)
        luck = random.Random(f"{self.spec.seed}/{device.name}/{self.number}/{self.cost.faults}")
        lost = device.spool_loss == 1 or luck.random() < device.spool_loss
        if lost:
            device.model_round, self._saved, self._offered = None, self._uploaded, self._uploaded
            self._to_fetch = self._model_lacking() + self._sizes.checkpoint * bool(self._saved)
            device.holds_frozen = False
            self._to_fetch += self._frozen_lacking()
            self._to_send = self._sizes.update
        self.cost.wasted_steps += self.step - self._saved
        self.step = self._saved

        powered = now + (device.supply.downtime_after_step_fault() if self._by_step_fault else 0)
        powered = device.available_at(powered)
        while powered < math.inf:
            _, next_cut = device.supply.uptime(powered)
            if next_cut > powered + device.restart_seconds:
                break
            powered = device.available_at(next_cut)
        device.booted_at = powered + device.restart_seconds
        self.log += [Activity("down", now, powered), Activity("restart", powered, device.booted_at)]
        return lost

    def _model_lacking(self) -> float:
        spec, sizes = self.spec, self._sizes
        # With no other model, a device builds the one of round 1 from the seed.
        if (held := self.device.model_round or (None if spec.initial_weights else 1)) is None:
            return sizes.whole_model
        behind = self.number - held
        if COMPRESSIONS[spec.compression].chained and behind <= LONGEST_CHAIN:
            return min(behind * sizes.difference, sizes.whole_model)
        return min(behind, 1) * sizes.difference if behind < spec.keep_models else sizes.whole_model

    def _frozen_lacking(self) -> float:
        device = self.device
        return 0 if device.builds_frozen or device.holds_frozen else self._sizes.frozen

    def _train(self, time: float, cut_at: float, risk: planning.Risk) -> tuple[float, bool]:
        """When the steps laid out end, and whether they are all the steps."""
        device, steps = self.device, self.device.steps
        steps_to_fault = device.supply.steps_to_fault()
        step, offered = self.step, self._offered
        plan: Plan | None = None
        while step < steps and (time < cut_at or plan is None):
            # A plan's saves hold for as long as no fault comes, so it is renewed only after them.
            if plan is None or (plan.saves and step >= plan.saves[-1]):
                costs = costs_of(device, self._sizes, self._began)
                plan = plan_for(self.spec, self.made_for, costs, risk, (step, step, offered), time)
                self.first_plan = self.first_plan or plan
            count = min(plan.next_save(step) or steps, steps) - step
            self._by_step_fault = count >= steps_to_fault
            count = int(min(count, steps_to_fault))
            time = self._add("train", time, count * device.step_seconds, step, count)
            if self._by_step_fault:
                break
            step, steps_to_fault = step + count, steps_to_fault - count
            if step < steps:
                uploads = plan.uploads(step, offered)
                offered = step if uploads else offered
                time = self._add("save", time, device.save_seconds, step, uploads)
        return time, step == steps

    def _add_backups(self, until: float) -> None:
        """Uploads run beside training, and a newer checkpoint supersedes one still waiting."""
        offers = [(a.end, a.step) for a in self._stretch if a.kind == "save" and a.amount]
        if self._offered > self._uploaded and self._saved < self.device.steps:
            offers.insert(0, (self._began, self._saved))
        size, free_at = self._sizes.checkpoint, self._began
        for index, (ready_at, step) in enumerate(offers):
            start = max(ready_at, free_at)
            superseded = index + 1 < len(offers) and offers[index + 1][0] <= start
            if start <= until and not superseded:
                free_at = start + size / self.device.bandwidth
                whole = Activity("backup", start, free_at, step, size)
                self._stretch.append(
                    whole._replace(end=min(free_at, until), amount=whole.done_by(until))
                )

    def _charge(self, activity: Activity, now: float) -> float:
        """Returns the bytes that it moved."""
        cost, done, finished = self.cost, activity.done_by(now), activity.end <= now
        self.log.append(activity if finished else activity._replace(end=now, amount=done))
        match activity.kind:
            case "train":
                whole_steps = int(done + _ROUNDING)
                cost.steps += whole_steps
                self.step = activity.step + whole_steps
            case "save" if finished:
                cost.checkpoints += 1
                self._saved = activity.step
                self._offered = activity.step if activity.amount else self._offered
            case "save":
                self.log.pop()
            case "download":
                cost.bytes_down += done
                self._to_fetch -= done
                if finished:
                    self.device.model_round, self.device.holds_frozen = self.number, True
                return done
            case "backup":
                cost.bytes_up += done
                cost.checkpoint_bytes += done
                if finished and done == self._sizes.checkpoint:
                    cost.checkpoint_uploads += 1
                    self._uploaded = activity.step
                else:
                    self.log.pop()
                return done
            case "upload":
                cost.bytes_up += done
                self._to_send -= done
                self._saved = self.device.steps  # The update is in the spool.
                return done
        return 0.0

    def _add(self, kind: Kind, start: float, seconds: float, step: int, amount: float) -> float:
        self._stretch.append(Activity(kind, start, start + seconds, step, amount))
        return start + seconds
