"""A selection rule and an averaging rule of one's own."""

from collections.abc import Iterator

from emberfl_aggregator.decisions.merging.robust import Stack
from emberfl_aggregator.decisions.selection import Request
from emberfl_shared.job_spec import JobSpec
from emberfl_shared.tensors import Array


def fullest(request: Request) -> dict[str, str]:
    """The devices to ask, each with the reason that the operator will see."""
    ranked = sorted(request.candidates, key=lambda device: -device.charge)
    return {device.name: f"{device.charge:.0f}% charged" for device in ranked[: request.count]}


def midrange(stack: Stack, _spec: JobSpec) -> Iterator[Array]:
    """Each block has a row for each update, and a column for each of some of the model's values."""
    for block in stack.blocks():
        yield (block.min(axis=0) + block.max(axis=0)) / 2
