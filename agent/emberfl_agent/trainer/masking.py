"""Under secure aggregation, puts all that an attempt has learned into its masked upload."""

import logging
from collections.abc import Callable

from emberfl_agent.trainer.attempt import Attempt
from emberfl_agent.trainer.failures import WorkError
from emberfl_shared.privacy.rounding import DivergedError
from emberfl_shared.privacy.upload import Trained, mask
from emberfl_shared.wire.data_trouble import DataTrouble
from emberfl_shared.wire.protocol import Result

log = logging.getLogger(__name__)


def guarded(run: Callable[[Attempt], Result], attempt: Attempt) -> Result:
    """Runs a kind of round, so that none can send its figures in the clear by oversight."""
    privacy, terms = attempt.recipe.privacy, attempt.assignment.terms
    if attempt.assignment.kind == "initialize" or not (privacy.secure_aggregation or terms):
        return run(attempt)
    if terms is None or terms.least < privacy.least_count:
        raise WorkError(
            "demands_masks",
            "the job is under secure aggregation, but this round has no key holders, or a lower "
            "least count than the job's",
        )
    try:
        result = run(attempt)
    except WorkError as error:
        error.data = _kept_here(error.data)
        raise
    return result if result.envelope else save_masked(attempt, result)


def save_masked(attempt: Attempt, result: Result, update: Trained | None = None) -> Result:
    """Writes the upload to the spool. Only what this returns may be sent with it."""
    secret = bytes.fromhex(attempt.work.sealing_secret)
    try:
        chunks, public = mask(attempt.assignment, secret, result, update)
    except DivergedError as error:
        raise WorkError("diverged", str(error)) from error
    _kept_here(result.concerns.data)
    return public.model_copy(update={"sha256": attempt.folder.save_update(chunks)})


def _kept_here(trouble: DataTrouble | None) -> DataTrouble | None:
    """The operator hears that data is skipped, and only the owner's log says which."""
    if trouble:
        log.warning("%s", trouble.sentence())
    return trouble and DataTrouble()
