"""The one score of a job with `epsilon`: a noised count of the samples that a model gets right."""

import logging
import struct
from typing import Any

import torch

from emberfl_agent.trainer.attempt import Attempt
from emberfl_agent.trainer.failures import WorkError
from emberfl_agent.trainer.loop import Learner
from emberfl_agent.trainer.private.secret_draws import SecretDraws
from emberfl_agent.trainer.private.spending import NoiseUsedError, Spending
from emberfl_agent.trainer.samples import read_samples
from emberfl_agent.trainer.seeding import seed_everything
from emberfl_shared.wire.protocol import Evaluation, Result

log = logging.getLogger(__name__)


def result_of(attempt: Attempt, learner: Learner) -> Result:
    """It holds no score if the task has no accuracy, or the budget has no room for one."""
    dataset = None if attempt.state.is_untrained else attempt.validation_dataset(learner.task)
    if dataset is None or not (count := len(dataset)):
        return Result()
    learner.model.eval()
    seed_everything(attempt.recipe.seed, "evaluation")
    shares = []
    for position in range(count):  # Alone, so that no sample can sway the score of another.
        attempt.control.raise_if_stopped()
        shares += [_share_right(learner, s) for s in read_samples(dataset, [position])[0]]
    if all(share is None for share in shares):
        return Result()
    right = sum(min(share, 1) for share in shares if share is not None and share > 0)
    while True:
        try:
            spending = Spending.on_scoring(attempt.work, count)
            noise = SecretDraws(spending.key, "score").normal(1, spending.draw.charge.noise).item()
            # Whole, as the last bits of a float could tell the count from the noise. It is not held
            # to 0 and 1, which would bias the fleet's mean.
            accuracy = round(right + noise) / count
            spent = spending.release([struct.pack("<d", accuracy)])
        except NoiseUsedError:
            continue
        except WorkError as error:
            if error.kind not in ("budget_spent", "life_budget_spent"):
                raise
            log.warning("Sending no score: %s", error)
            return Result()
        return Result(
            evaluation=Evaluation(samples=count, metrics={"accuracy": accuracy}), spent=spent
        )


def _share_right(learner: Learner, sample: Any) -> float | None:
    task, model, batch = learner.task, learner.model, learner.batch_of([sample])
    with torch.no_grad():
        if "accuracy" in (metrics := task.metrics(model, batch)):
            return float(metrics["accuracy"])
        given = task.predictions(model, batch) if callable(task.predictions) else None
    if given is None:
        return None
    scores, targets = given
    if targets.is_floating_point() or scores.numel() <= targets.numel():
        return None
    if targets.numel() == 1:
        return float(scores.argmax() == targets.reshape(()))
    fitting = [d for d in (1, scores.ndim - 1) if scores.select(d, 0).shape == targets.shape]
    if len(set(fitting)) != 1:  # Either dimension could be the classes.
        return None
    return float((scores.argmax(fitting[0]) == targets).float().mean())
