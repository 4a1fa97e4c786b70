"""When to stop counting on a device, so that another is asked while there is still time."""

from dataclasses import dataclass

from emberfl_aggregator.decisions.planning import Risk
from emberfl_shared.durations import spoken

UNLIKELY = 0.15  # a chance of missing that is worth another device's energy
WORTH_INSURING = 0.05  # and one that is, at the last moment when a stand-in could finish
LAST_CALL = 1.25  # times a typical device's work
QUICK_REBOOT = 1.5  # times the median downtime and restart
LONGEST_GRACE = 0.25  # of the deadline


@dataclass(frozen=True)
class Prospect:
    silent_seconds: float  # 0 while it checks in
    work_left: float | None  # seconds, if its speed is known
    risk: Risk


def doubt(
    prospect: Prospect, seconds_left: float, deadline: float, typical_work: float | None
) -> str | None:
    """Why the device needs a stand-in, or None if it does not."""
    silent, work_left, risk = prospect.silent_seconds, prospect.work_left, prospect.risk
    if not silent:
        if work_left and typical_work and work_left > max(seconds_left, typical_work):
            return f"it needs {spoken(work_left)} more, and {spoken(max(seconds_left, 0))} is left"
        return None
    usual = risk.downtimes[len(risk.downtimes) // 2] + risk.restart_seconds
    if silent < min(QUICK_REBOOT * usual, LONGEST_GRACE * deadline):
        return None
    quiet = f"silent for {spoken(silent)}"
    slack = seconds_left - (work_left or typical_work or 0) - risk.restart_seconds
    miss = _stays_down(risk, silent + max(slack, 0)) / _stays_down(risk, silent)
    last_call = typical_work is not None and seconds_left < LAST_CALL * typical_work
    if miss >= (WORTH_INSURING if last_call else UNLIKELY):
        return f"{quiet}, with a {miss:.0%} chance of missing the deadline"
    if typical_work is not None and silent > typical_work:
        return f"{quiet}, longer than another device needs for the whole work"
    return None


def _stays_down(risk: Risk, seconds: float) -> float:
    """Past the downtimes seen so far, a device is taken to stay off about as long again."""
    longer = sum(downtime > seconds for downtime in risk.downtimes)
    return longer + min(1.0, max(risk.downtimes[-1], 1.0) / seconds)
