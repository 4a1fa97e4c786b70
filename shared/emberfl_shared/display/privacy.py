"""What protects a job, in the words of both the command and the dashboard."""

from collections.abc import Iterator

from emberfl_shared.views.privacy import PrivacyView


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
        spent = f"epsilon {privacy.epsilon_spent or 0:.3g} of {privacy.epsilon:g}"
        yield "Budget spent", f"{spent} at delta {privacy.delta:g}, by the device that spent most"
    if privacy.accuracy_noise is not None:
        points = f"{100 * privacy.accuracy_noise:.2g} points"
        yield "Score noise", f"the accuracy is noised, with a standard deviation of {points}"
    yield "Switched off", ", ".join(privacy.switched_off)
