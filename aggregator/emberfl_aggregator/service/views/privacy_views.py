"""The operator's view of what protects a job."""

from sqlmodel import Session

from emberfl_aggregator.service import queries
from emberfl_aggregator.service.rounds import masked_rounds
from emberfl_aggregator.store.tables import JobRow, RoundRow
from emberfl_shared.job_spec import JobSpec
from emberfl_shared.privacy_budget import accuracy_noise
from emberfl_shared.views import ENDED
from emberfl_shared.views.privacy import PrivacyView
from emberfl_shared.views.scores import Scores
from emberfl_shared.wire.privacy import protects_nothing


def of_job(
    session: Session, job: JobRow, spec: JobSpec, latest: RoundRow, scores: Scores | None
) -> PrivacyView | None:
    privacy = spec.privacy
    if protects_nothing(privacy):
        return None
    masking, is_over = masked_rounds.of(latest), job.state in ENDED
    holders = masking.terms.holders if masking.terms else []
    if spec.masked and not (holders or is_over):  # The first model is made without masks.
        holders = masked_rounds.key_holders(session)
    noise = None
    if privacy.epsilon and scores and "accuracy" in scores.metrics:
        noise = accuracy_noise(privacy, scores.device_count, scores.samples)
    return PrivacyView(
        secure_aggregation=spec.masked,
        least_count=privacy.least_count if spec.masked else None,
        key_holders=[holder.name for holder in holders],
        awaited_key_holders=masking.awaited if masked_rounds.is_frozen(latest) else [],
        epsilon=privacy.epsilon,
        epsilon_spent=privacy.epsilon and job.epsilon_spent,
        epsilon_spent_in_run=job.epsilon_spent_in_run if privacy.epsilon and spec.every else None,
        delta=privacy.epsilon and privacy.delta,
        accuracy_noise=noise,
        switched_off=spec.switched_off,
    )


def absent_key_holders(session: Session, row: RoundRow, now: float) -> list[str]:
    """Those that the round awaits, and that are offline."""
    if not masked_rounds.is_frozen(row):
        return []
    awaited = queries.devices_named(session, masked_rounds.of(row).awaited)
    return sorted(name for name, it in awaited.items() if not it.run or it.expected_by < now)
