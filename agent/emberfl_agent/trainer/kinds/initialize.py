"""Builds a job's first model from the seed."""

from emberfl_agent.storage.spool import Spool
from emberfl_agent.trainer import bases, head_classes, weights
from emberfl_agent.trainer.attempt import Attempt
from emberfl_agent.trainer.loading import digest_of
from emberfl_shared import codec
from emberfl_shared.wire.layout import distinct
from emberfl_shared.wire.protocol import Result


def run(attempt: Attempt) -> Result:
    result, rows = _first_model(attempt)  # It is freed before any other is built.
    return result.model_copy(update={"classes_of": head_classes.find(attempt, rows)})


def _first_model(attempt: Attempt) -> tuple[Result, dict[str, int]]:
    learner = attempt.new_learner(attempt.dataset)
    attempt.require_same_layout(learner)
    provided = set(attempt.assignment.provided)
    names, base = distinct(learner.layout).keys() - provided, None
    frozen = {name for name, spec in learner.layout.items() if spec.traits.kept}
    if attempt.assignment.frozen_stays and frozen and not frozen & provided:
        base = bases.keep(Spool(attempt.work.spool), learner)
        names -= frozen
    tensors = weights.read_weights(learner.model, sorted(names))
    result = Result(
        sha256=attempt.folder.save_update(codec.encode(tensors, {})),
        frozen=base,
        layout=dict(learner.layout),
        task_version=str(learner.task.version),
        task_digest=digest_of(attempt.work.source.task),
    )
    return result, head_classes.rows_of(learner.model)
