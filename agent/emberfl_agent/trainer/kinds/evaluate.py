"""Scores the round's model, without training it."""

from contextlib import suppress
from functools import partial

from emberfl_agent.task import Dataset, Task
from emberfl_agent.trainer import noised_accuracy
from emberfl_agent.trainer.attempt import Attempt
from emberfl_agent.trainer.failures import WorkError
from emberfl_shared.wire.protocol import Result


def run(attempt: Attempt) -> Result:
    learner = attempt.loaded_learner(partial(_any_data, attempt))
    attempt.require_data_folder()
    dataset = _training_data(attempt, learner.task)  # It may set the task up.
    learner.require_unchanged(attempt.whole_model, "dataset()")
    if attempt.recipe.privacy.epsilon:
        return noised_accuracy.result_of(attempt, learner)
    return Result(
        evaluation=attempt.score(learner), label_check=attempt.check_labels(learner, dataset)
    )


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
