"""Scores the round's model, without training it, and for a gate the promoted one too."""

import logging
from contextlib import suppress
from functools import partial

from emberfl_agent.task import Dataset, Task
from emberfl_agent.trainer import noised_accuracy
from emberfl_agent.trainer.attempt import Attempt
from emberfl_agent.trainer.failures import WorkError
from emberfl_agent.trainer.loop import Learner
from emberfl_shared.errors import EmberError
from emberfl_shared.wire.job_updates import JobStart
from emberfl_shared.wire.protocol import Evaluation, Result
from emberfl_shared.wire.rival import Rival

log = logging.getLogger(__name__)


def run(attempt: Attempt) -> Result:
    learner = attempt.loaded_learner(partial(_any_data, attempt))
    attempt.require_data_folder()
    dataset = _training_data(attempt, learner.task)  # It may set the task up.
    learner.require_unchanged(attempt.whole_model, "dataset()")
    if attempt.recipe.privacy.epsilon:
        return noised_accuracy.result_of(attempt, learner)
    held_out = attempt.samples_to_score(learner)
    evaluation = None if held_out is None else attempt.score_on(learner, held_out)
    result = Result(evaluation=evaluation, label_check=attempt.check_labels(learner, dataset))
    if held_out is None or evaluation is None or not (rival := attempt.assignment.rival):
        return result
    scored = _score_rival(attempt, rival, learner, held_out)
    is_same = scored and scored.samples == evaluation.samples
    return result.model_copy(update={"rival": scored if is_same else None})


def _score_rival(
    attempt: Attempt, rival: Rival, learner: Learner, held_out: Dataset
) -> Evaluation | None:
    """The samples are read only once if its task is set up alike, as the data may be growing."""
    own = attempt.assignment
    recipe = own.recipe.model_copy(update={"params": rival.params})
    set_up = {
        "recipe": recipe,
        "statistics": rival.statistics,
        "layout_sha256": rival.layout_sha256,
    }
    changes = {
        "assignment": own.model_copy(update={**set_up, "model": rival.model}),
        "start": JobStart(accepted=own.rival_local, personalised=True),
    }
    work = attempt.work.model_copy(update=changes)
    other = Attempt(work, attempt.control, attempt.send, attempt.device, inexact=attempt.inexact)
    if other.state.is_untrained:
        return None
    if all(getattr(own, key) == value for key, value in set_up.items()):
        learner.begin(other.whole_model)
        return attempt.score_on(learner, held_out)
    try:
        learner = other.loaded_learner(partial(_any_data, other))
        _training_data(other, learner.task)
        samples = other.samples_to_score(learner)
    except EmberError as error:
        log.warning("Cannot score the promoted model as its own job set the task up: %s", error)
        return None
    return None if samples is None else attempt.score_on(learner, samples)


def _training_data(attempt: Attempt, task: Task) -> Dataset:
    with suppress(WorkError):  # A device may have nothing to train on.
        return attempt.dataset(task)
    return ()


def _any_data(attempt: Attempt, task: Task) -> Dataset:
    with suppress(WorkError):
        if len(dataset := attempt.dataset(task)):
            return dataset
    held_out = attempt.validation_dataset(task)
    return () if held_out is None else held_out
