"""What a job's operator might change."""

from dataclasses import dataclass

from emberfl_shared.durations import spoken
from emberfl_shared.job_spec import JobSpec, count_of
from emberfl_shared.updates.catalog import COMPRESSIONS

RECENT_ROUNDS = 10
MANY_MISSES = 0.2
SLOW_SENDING = 0.25  # of a device's work


@dataclass(frozen=True)
class Recent:
    """A job's latest closed rounds, and its fleet now."""

    rounds: int
    overtimes: int
    updates: int
    missed: int  # updates that were lost; late ones that count are not
    redone_steps: int
    deadline: float
    typical_work: float | None
    typical_sending: float | None  # seconds for one update
    fleet_size: int


def advice(spec: JobSpec, recent: Recent) -> list[str]:
    tips, rounds, work = [], recent.rounds, recent.typical_work
    asked = recent.updates + recent.missed
    if recent.missed > MANY_MISSES * asked:
        missed = f"{recent.missed} of the last {asked} updates were not in on time."
        if spec.deadline != "auto" and work and recent.deadline < 1.5 * work:
            tips.append(
                f"{missed} A typical device needs {spoken(work)}, so raise deadline from "
                f'{spoken(recent.deadline)} to about {spoken(2 * work)}, or set it to "auto".'
            )
        else:
            tips.append(f"{missed} See which devices with `emberfl fleet --trouble`.")
    if recent.overtimes > 1 and not spec.reproducible:
        tips.append(
            f"{recent.overtimes} of the last {rounds} rounds ran past the deadline. "
            "A lower quorum lets such rounds close."
        )
    if spec.checkpoint == "never" and recent.redone_steps:
        tips.append(
            f"Cuts erased {recent.redone_steps:,} steps lately, and this job saves no checkpoints. "
            'Use checkpoint = "adaptive" in the next.'
        )
    sending = recent.typical_sending
    if (
        COMPRESSIONS[spec.compression].exact
        and not spec.masked
        and work
        and sending
        and sending > max(SLOW_SENDING * work, 10)
    ):
        name, share = ("int8", "quarter") if spec.why_not_sparse else ("sparse", "fiftieth")
        tips.append(
            f"An update takes a typical device {spoken(sending)} to send. "
            f'With compression = "{name}" the next job would send about a {share} of the bytes.'
        )
    cohort = count_of(spec.devices_per_round, recent.fleet_size)
    if 2 * recent.fleet_size <= cohort:
        tips.append(
            f"devices_per_round is {cohort}, and only {recent.fleet_size} can take part. "
            "More devices can join while the job runs."
        )
    return tips
