"""What a user writes to train their own model. docs/tasks.md is the reference.

The daemon imports this module, so torch is imported only inside the methods that need it.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias, TypeVar

from emberfl_agent.task_params import BadParamsError
from emberfl_shared.errors import EmberError

if TYPE_CHECKING:
    from numpy.typing import ArrayLike
    from torch import Tensor
    from torch.nn import Module
    from torch.optim import Optimizer
    from torch.optim.lr_scheduler import LRScheduler

    from emberfl_shared.wire.statistics import Column

_T = TypeVar("_T")
Several: TypeAlias = _T | Sequence[_T] | Mapping[str, _T]

_NO_STATISTICS = (
    "set statistics = true in job.toml. As __init__() and dataset() also run while those are "
    "gathered, read them in model(), collate() or loss()"
)


class Dataset(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, position: int, /) -> Any: ...


class PooledStatistics(dict[str, "Column"]):
    """By the names that `describe_data` gives."""

    def __missing__(self, name: str) -> Column:
        remedy = f"it has {', '.join(self)}" if self else _NO_STATISTICS
        raise BadParamsError(f"the job has no statistics named {name!r}; {remedy}")


@dataclass(frozen=True)
class Context:
    """Where in its job a task is. It stays the same through an assignment, however often cut."""

    round: int = 1  # the first that trains is 1
    rounds: int = 1  # as planned when this round opened
    device: str = ""  # its name in the fleet
    statistics: Mapping[str, Column] = field(default_factory=PooledStatistics)


class Task(ABC):
    """A model, its data and its loss. Each assignment gets a new instance."""

    name: str
    version: str | int = "1"  # A job uses only devices that have the version it began with.
    params: dict[str, Any]  # the job's [params]
    learning_rate: float = 0.01  # the job's
    device: str = "cpu"  # or "cuda": where the model and each batch are put
    context: Context = Context()
    local_tensors: Sequence[str] = ()  # patterns of the tensors that stay on the device
    # True promises that a sample reaches the model the same each time, with no augmentation. Then
    # the outputs of the model's frozen front are cached, and a thread reads the next batch ahead.
    fixed_inputs: bool = False

    def __init__(
        self, params: Mapping[str, Any] | None = None, learning_rate: float | None = None
    ) -> None:
        # The trainer sets both beforehand, and a bare `super().__init__()` must keep them.
        self.params = dict(getattr(self, "params", {}) if params is None else params)
        if learning_rate is not None:
            self.learning_rate = learning_rate

    @abstractmethod
    def model(self) -> Module:
        """A new model. Its tensors' names and shapes may not depend on the device's data."""

    @abstractmethod
    def dataset(self, data_dir: Path) -> Dataset:
        """The training samples that exist now."""

    def loss(self, model: Module, batch: Any) -> Tensor:
        """The batch's mean loss. Only a task that has its own `train_step` may leave it out."""
        raise EmberError(
            f"{type(self).__name__} needs loss(self, model, batch) as well as train_step(), to "
            'shape a lazy model or to score one. For scores, metrics() may give a "loss" instead'
        )

    def train_step(self, model: Module, batch: Any, optimizer: Any) -> Tensor | float:
        """One batch's backward passes and steps, given what `optimizer` made. Returns the loss."""
        loss = self.loss(model, batch)
        loss.backward()  # type: ignore[no-untyped-call]
        optimizer.step()
        return loss

    def sample_ids(self, dataset: Any) -> Iterable[str | Path] | None:
        """A lasting name for each sample, in the data set's order.

        Without them samples are known by position, so new ones may only be appended.
        """
        return None

    def sample_weights(self, dataset: Any) -> ArrayLike | Tensor | None:
        """A weight for each sample, in the data set's order, by which batches are drawn."""
        return None

    def describe_data(self, dataset: Any) -> Mapping[str, Any] | None:
        """One number, vector or label for each sample, by name, for statistics pooled from sums."""
        return None

    def collate(self, samples: list[Any]) -> Any:
        from torch.utils.data import default_collate

        return default_collate(samples)

    def optimizer(self, model: Module) -> Several[Optimizer]:
        """Several need a `train_step`."""
        from torch.optim import SGD

        return SGD(model.parameters(), lr=self.learning_rate)

    def scheduler(self, optimizer: Any, steps: int) -> Several[LRScheduler] | None:
        """Stepped after each of the round's `steps` steps."""
        return None

    def validation_dataset(self, data_dir: Path) -> Dataset | None:
        return None

    def predictions(self, model: Module, batch: Any) -> tuple[Tensor, Tensor] | None:
        """The model's scores for a batch and its targets, for metrics that are pooled exactly.

        N x classes scores and N class numbers give accuracy, f1, precision, recall and auc. One
        score for each 0/1 label gives auc, and one for each number rmse, mae and r2.
        """
        return None

    def metrics(self, model: Module, batch: Any) -> Mapping[str, float | Tensor]:
        """Means over a batch's samples; any other value is withheld. `loss` fills in "loss"."""
        return {}

    def state_dict(self) -> Mapping[str, Any]:
        """Whatever else the task changes while it trains, to be kept in checkpoints."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state:
            raise NotImplementedError(f"{type(self).__name__} has state but no load_state_dict")
