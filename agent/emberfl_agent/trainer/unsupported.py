"""What people bring from their own loops and this one cannot run, each with the way to do it."""

from collections.abc import Mapping
from typing import Any, TypeVar

from torch.utils import data

from emberfl_agent.trainer.failures import WorkError
from emberfl_agent.trainer.hooks import takes
from emberfl_shared.wire.protocol import Recipe

Given = TypeVar("Given")
TRAIN_STEP = "train_step(self, model, batch, optimizer)"
# By a part of torch's own message.
_BACKWARD_FAILURES = {
    "backward through the graph a second time": (
        "the loss's graph has been used up. If loss() calls backward(), as with a GradScaler, move "
        f"that to {TRAIN_STEP}. If it keeps a tensor from step to step, such as a hidden state, "
        "detach() it"
    ),
    "does not require grad": (
        "the loss does not depend on any parameter that is trained. Return it from loss() with no "
        f"detach() or no_grad(), or make the backward pass yourself in {TRAIN_STEP}"
    ),
}
_COLLATE_FAILURES = ("equal size", "default_collate: batch must contain")


class UnsupportedError(WorkError):
    def __init__(self, detail: str) -> None:
        super().__init__("unsupported", detail)


def checked_dataset(dataset: Given, hook: str = "dataset") -> Given:
    if remedy := _remedy_for_data(dataset):
        raise UnsupportedError(f"{hook}() returns a {type(dataset).__name__}. {remedy}")
    return dataset


def _remedy_for_data(dataset: Any) -> str | None:
    parts = dataset if isinstance(dataset, list | tuple) and len(dataset) <= 3 else ()
    if isinstance(dataset, data.DataLoader):
        return (
            "Return its .dataset: the agent makes the batches. Set batch_size in job.toml, and "
            "define collate() for a collate_fn and sample_weights() for a weighted sampler"
        )
    if any(isinstance(part, data.DataLoader | data.Dataset) for part in parts) or (
        isinstance(dataset, Mapping) and dataset and 0 not in dataset
    ):
        return (
            "Return one data set, indexed from 0: the training samples from dataset(), and the "
            "held-out ones from validation_dataset()"
        )
    if type(dataset).__name__ == "DataFrame" and hasattr(dataset, "iloc"):
        return "Return its rows as tensors, as in TensorDataset(torch.tensor(frame.to_numpy()))"
    indexing = getattr(type(dataset), "__getitem__", data.Dataset.__getitem__)
    if indexing is data.Dataset.__getitem__ or not hasattr(dataset, "__len__"):
        return (
            "A round resumes by the samples' positions, so it needs __len__ and __getitem__. "
            "Return a list of the samples, or an object that reads one by its position"
        )
    return None


def check_optimizer(optimizer: object) -> None:
    """For a task that leaves the step to the agent."""
    name = type(optimizer).__name__
    if isinstance(optimizer, list | tuple | Mapping):
        raise UnsupportedError(
            f"optimizer() returns a {name}. For several optimizers define {TRAIN_STEP}, which gets "
            "them all and steps them. A scheduler comes from scheduler(self, optimizer, steps)"
        )
    check_resumable(optimizer, "optimizer")
    if not _steps_unaided(optimizer):
        raise UnsupportedError(
            f"{name}.step() needs a closure. Define {TRAIN_STEP}, and there return "
            "optimizer.step(closure)"
        )


def check_scheduler(scheduler: object) -> None:
    check_resumable(scheduler, "scheduler")
    if not _steps_unaided(scheduler):
        raise UnsupportedError(
            f"{type(scheduler).__name__}.step() needs an argument, and a scheduler lasts for one "
            "round and is stepped with none. To lower the rate as the job goes on, work it out in "
            "optimizer() from self.context.round and self.context.rounds"
        )


def check_resumable(given: object, hook: str) -> None:
    if not hasattr(given, "step"):
        raise UnsupportedError(
            f"{hook}() gives a {type(given).__name__}. Return an object with step(), state_dict() "
            f"and load_state_dict(), as torch's {hook}s have"
        )


def _steps_unaided(given: Any) -> bool:
    # A scheduler wraps its optimizer's own `step` in a function that claims to need `self`.
    return takes(type(given).step, 1) if hasattr(type(given), "step") else takes(given.step, 0)


def check_recipe_for_train_step(recipe: Recipe) -> None:
    remedies = {
        "accumulate": "call optimizer.step() only at every so many calls; gradients last till then",
        "max_grad_norm": "call torch.nn.utils.clip_grad_norm_ before optimizer.step()",
        "proximal_mu": "add the squared distance from the round's first weights to its loss",
    }
    for key, remedy in remedies.items():
        if getattr(recipe, key) != Recipe.model_fields[key].default:
            raise UnsupportedError(
                f"the job sets {key}, but the task makes its own steps. Leave {key} out, and in "
                f"train_step() {remedy}"
            )


def explain_backward(error: Exception) -> None:
    for sign, sentence in _BACKWARD_FAILURES.items():
        if sign in str(error):
            raise UnsupportedError(sentence) from error


def explain_collate(error: Exception) -> None:
    if any(sign in str(error) for sign in _COLLATE_FAILURES):
        raise UnsupportedError(
            f"the samples cannot be stacked into a batch ({error}). Define collate(self, samples) "
            "to pad or convert them"
        ) from error
