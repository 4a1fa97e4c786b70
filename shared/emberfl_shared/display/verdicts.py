"""The gate's verdicts in words, for the command and the dashboard."""

from emberfl_shared.views.models import ModelVersion


def verdict_of(version: ModelVersion) -> str:
    """It follows the words that name the model."""
    if not (verdict := version.verdict):
        return ""
    devices = f"{verdict.devices:,} device{'s' * (verdict.devices != 1)}"
    basis = f" (on {verdict.samples:,} samples of {devices})" if verdict.samples else ""
    return f"was {'shipped' if verdict.ships else 'rejected'}: {verdict.reason}{basis}"
