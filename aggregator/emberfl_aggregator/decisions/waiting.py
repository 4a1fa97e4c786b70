"""Whom a round waits for, and until when, so that slow, busy and absent devices keep their turn.

Under an automatic deadline a round waits for as long as a device makes progress. A deadline that
the operator has set holds for all, as late work still counts. Under masks it cannot, so there a
device that has missed half of its turns is waited for.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from emberfl_aggregator.decisions import program, schedule
from emberfl_aggregator.decisions.rounds import Round, Wait
from emberfl_shared.job_spec import JobSpec

# Downloading, reading data and scoring show no steps. The agent itself ends a trainer that hangs.
PREPARING_SECONDS = 3600.0
VAIN_RESTARTS = 3


@dataclass(frozen=True)
class Work:
    """An unfinished assignment."""

    device: str
    made_for: int
    moved_at: float
    online: bool  # and with no trouble to report
    step: int
    step_seconds: float | None
    seconds_left: float | None
    deadline: float  # of the round that it was made for
    assigned_at: float
    restarted_at: Sequence[int]  # the steps that it had reached at each restart
    turns: int = 1  # that its device has had in the job, with this one
    counted: int = 0  # and in how many of them it counted

    @property
    def is_owed_a_turn(self) -> bool:
        return self.online and self.turns - 1 - self.counted >= max(self.counted, 1)

    @property
    def gets_nowhere(self) -> bool:
        steps, is_overdue = self.restarted_at, self.moved_at > self.assigned_at + self.deadline
        return is_overdue and len(steps) >= VAIN_RESTARTS and self.step <= steps[-VAIN_RESTARTS]

    @property
    def allowed_until(self) -> float:
        if not self.online:
            return self.moved_at + self.deadline
        return self.moved_at + patience(self.deadline, self.step, self.step_seconds)


def patience(deadline: float, step: int, step_seconds: float | None) -> float:
    """For how long a device that checks in may show no progress."""
    return max(schedule.stuck_after(deadline, step_seconds), 0 if step else PREPARING_SECONDS)


def own_deadline(deadline: float, work_seconds: float | None) -> float:
    """What a device that is waited for plans its checkpoints by."""
    return max(deadline, schedule.AUTO_FACTOR * (schedule.typical([work_seconds]) or 0))


def due_from(spec: JobSpec, number: int, fleet_size: int, cohort: int) -> int:
    """Work made for this round or an earlier one must count in round `number`.

    It may be late until its device's next turn, and not past `late_rounds` or the job's end.
    """
    if number >= spec.rounds:
        return number
    return number - min(spec.most_staleness, max(math.ceil(fleet_size / cohort) - 1, 0))


def waits_for_slow(spec: JobSpec, number: int, due: int) -> bool:
    """Whether a device that works on round `number` is waited for past the deadline."""
    return due == number and not (_is_fixed(spec, number) or spec.close_at or spec.over_select)


def for_work(spec: JobSpec, number: int, round_: Round, work: Work) -> Wait | None:
    """For work that is due."""
    if work.gets_nowhere:
        return None
    deadline, is_late = round_.rules.deadline, work.made_for < number
    until = work.allowed_until
    in_place_of_late_work = spec.masked and spec.late_rounds is None and work.is_owed_a_turn
    if _is_fixed(spec, number) and not in_place_of_late_work:
        chances = min(work.made_for + spec.most_staleness, spec.rounds) - number + 1
        if not is_late or (work.seconds_left or 0) > chances * deadline:
            return None
        until = min(until, round_.deadline_at)
    first_come = spec.close_at or spec.over_select
    if first_come and not is_late:
        return None
    if not work.online:
        return Wait(work.device, "off", until)
    return Wait(work.device, "working", until, insists=not first_come)


def for_busy(spec: JobSpec, number: int, round_: Round, device: str, free_by: float) -> Wait:
    """For a device whose turn it is, and that is at work on another job."""
    until = min(free_by, round_.deadline_at) if _is_fixed(spec, number) else free_by
    return Wait(device, "busy", until)


def for_absent(
    round_: Round, deadline: float, device: str, last_seen: float, *, however_long: bool
) -> Wait:
    """For a device that has a seat, and is off. An absence costs a job one `deadline` in all."""
    lately = math.inf if however_long else last_seen + deadline
    return Wait(device, "off", min(round_.deadline_at, lately))


def _is_fixed(spec: JobSpec, number: int) -> bool:
    """The final evaluation has no quorum to hold it open while other jobs have its devices."""
    timed = spec.deadline != "auto" or spec.replacement_rule == "fedfm"
    return timed and program.trains_in(spec, number)
