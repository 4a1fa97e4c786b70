"""The loss, predictions and metrics of every built-in task."""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

from emberfl_agent.task import Context, Task
from emberfl_shared.statistics import fleet_params

Batch = tuple[Tensor, Tensor]


class Classifier(Task):
    """Its samples are (input, class number), and its model gives a score for each class."""

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        inputs, labels = batch
        return F.cross_entropy(model(inputs), labels)

    def predictions(self, model: nn.Module, batch: Batch) -> Batch | None:
        """None for a subclass whose model may give something else, as an autoencoder's does."""
        if not (inherits(self, Classifier, "loss") or inherits(self, Classifier, "metrics")):
            return None
        inputs, labels = batch
        scores = model(inputs)
        is_by_class = isinstance(scores, Tensor) and scores.ndim == labels.ndim + 1
        return (scores, labels) if is_by_class else None

    def metrics(self, model: nn.Module, batch: Batch) -> dict[str, float | Tensor]:
        if inherits(self, Classifier, "metrics") and _has_own_predictions(self):
            return {}  # The subclass says itself what its model gives.
        inputs, labels = batch
        return loss_and_accuracy(model(inputs), labels)


def loss_and_accuracy(scores: Tensor, labels: Tensor) -> dict[str, float | Tensor]:
    right = int((scores.argmax(dim=1) == labels).sum())
    return {"loss": F.cross_entropy(scores, labels), "accuracy": right / labels.numel()}


def params_of(task: Task, built_in: str) -> dict[str, Any]:
    """What the job leaves out of its [params] comes from its statistics, if it has any."""
    statistics = task.context.statistics if isinstance(task.context, Context) else {}
    return fleet_params.completed(built_in, task.params, statistics)


def _has_own_predictions(task: Task) -> bool:
    return type(task).predictions is not Classifier.predictions


def inherits(task: Task, base: type, *hooks: str) -> bool:
    """Whether the task has these hooks just as `base` defines them."""
    return all(getattr(getattr(task, h), "__func__", None) is getattr(base, h) for h in hooks)
