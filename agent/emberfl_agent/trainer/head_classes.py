"""Finds the statistic whose classes are the rows of a model's head."""

from contextlib import suppress
from dataclasses import replace

from torch import nn

from emberfl_agent.task import PooledStatistics
from emberfl_agent.trainer.attempt import Attempt
from emberfl_agent.trainer.loading import context_of
from emberfl_agent.trainer.loop import Learner
from emberfl_shared.class_rows import CLASSES

_UNSEEN = "\0"  # No report can name it.


def rows_of(model: nn.Module) -> dict[str, int]:
    """Of each matrix that could be a head. An embedding's rows are inputs."""
    return {
        f"{owner}.{name}": len(tensor)
        for owner, module in model.named_modules()
        if not isinstance(module, nn.Embedding | nn.EmbeddingBag)
        for name, tensor in module.named_parameters(recurse=False)
        if tensor.ndim > 1
    }


def find(attempt: Attempt, rows: dict[str, int]) -> str | None:
    """An equal count may be chance, so the model is built again with one class more."""
    if CLASSES in attempt.recipe.params:
        return None
    found = [
        name
        for name, column in attempt.assignment.statistics.items()
        if column.mean is None and _gains_a_row(attempt, name, rows)
    ]
    return found[0] if len(found) == 1 else None


def _gains_a_row(attempt: Attempt, name: str, rows: dict[str, int]) -> bool:
    context = context_of(attempt.assignment, attempt.work.device)
    column = context.statistics[name]
    if not (heads := [head for head, count in rows.items() if count == len(column.counts)]):
        return False
    wider = column.model_copy(update={"counts": column.counts | {_UNSEEN: 1}})
    context = replace(context, statistics=PooledStatistics({**context.statistics, name: wider}))
    with suppress(Exception):  # A task that refuses an unknown class has a list of its own.
        task, recipe = attempt.work.source.task, attempt.recipe
        after = rows_of(Learner.of(task, recipe, data=attempt.dataset, context=context).model)
        return any(after.get(head) == rows[head] + 1 for head in heads)
    return False
