"""What protects a job, in the words of both the command and the dashboard."""

from collections.abc import Iterator

from emberfl_shared.views import JobView
from emberfl_shared.views.privacy import PrivacyView
from emberfl_shared.wire.troubles import ERROR_MEANINGS

OWNERS_REFUSALS = tuple(
    why
    for kind, why in ERROR_MEANINGS.items()
    if kind.startswith("demands_") or kind in ("life_budget_spent", "reproducible_refused")
)


def protection(privacy: PrivacyView) -> str:
    """In brief."""
    masks = ["secure aggregation"] * privacy.secure_aggregation
    noise = ["differential privacy"] * (privacy.epsilon is not None)
    return " and ".join([*masks, *noise])


def facts(privacy: PrivacyView) -> Iterator[tuple[str, str]]:
    if privacy.secure_aggregation:
        yield "Masks", f"only sums of at least {privacy.least_count} devices are unmasked"
        yield "Key holders", ", ".join(privacy.key_holders) or "none"
    if privacy.epsilon is not None:
        total, in_run = privacy.epsilon_spent or 0, privacy.epsilon_spent_in_run
        spent = f"epsilon {total if in_run is None else in_run:.3g} of {privacy.epsilon:g}"
        spent += f" in this run and {total:.3g} in all," * (in_run is not None)
        yield "Budget spent", f"{spent} at delta {privacy.delta:g}, by the device that spent most"
    if privacy.accuracy_noise is not None:
        points = f"{100 * privacy.accuracy_noise:.2g} points"
        yield "Score noise", f"the accuracy is noised, with a standard deviation of {points}"
    yield "Switched off", ", ".join(privacy.switched_off)


def refusals(job: JobView) -> dict[str, str]:
    """The devices whose owners will not have the job, and why."""
    reasons = job.left_out | (job.current.problems if job.current else {})
    return {device: why for device, why in sorted(reasons.items()) if why.endswith(OWNERS_REFUSALS)}


def left_out_otherwise(job: JobView) -> tuple[dict[str, str], int]:
    """Neither unable nor refusing, with their count."""
    (reasons, count), refusing = job.otherwise_left_out(), refusals(job)
    rest = {device: why for device, why in reasons.items() if device not in refusing}
    return rest, count - len(reasons) + len(rest)
