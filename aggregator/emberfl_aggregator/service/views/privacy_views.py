"""The operator's view of what protects a job."""

from emberfl_aggregator.store.tables import JobRow
from emberfl_shared.job_spec import JobSpec
from emberfl_shared.views.privacy import PrivacyView
from emberfl_shared.views.scores import Scores
from emberfl_shared.wire.privacy import protects_nothing


def of_job(job: JobRow, spec: JobSpec) -> PrivacyView | None:
    privacy = spec.privacy
    if protects_nothing(privacy):
        return None
    return PrivacyView(
        secure_aggregation=spec.masked,
        least_count=privacy.least_count if spec.masked else None,
        epsilon=privacy.epsilon,
        epsilon_spent=privacy.epsilon and job.epsilon_spent,
        delta=privacy.epsilon and privacy.delta,
        switched_off=spec.switched_off,
    )


def fleet_only(spec: JobSpec, scores: Scores | None) -> Scores | None:
    """Under [privacy], no view has one device's score."""
    if scores is None or protects_nothing(spec.privacy):
        return scores
    return scores.model_copy(update={"devices": {}, "worst": None})
