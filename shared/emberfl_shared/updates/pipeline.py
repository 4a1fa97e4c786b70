"""Passes an update through a job's steps: forwards on a device, backwards on the aggregator."""

import pkgutil
from collections.abc import Iterable, Iterator

from emberfl_shared import codec
from emberfl_shared.tensors import Tensors
from emberfl_shared.updates.catalog import STEPS, steps_of
from emberfl_shared.updates.step import TensorStream, Update, UpdateStep
from emberfl_shared.wire.layout import Layout
from emberfl_shared.wire.protocol import Recipe


class UpdatePipeline:
    def __init__(self, recipe: Recipe, layout: Layout, base: Tensors) -> None:
        self._base = base
        self._steps: dict[str, UpdateStep] = {
            name: pkgutil.resolve_name(STEPS[name].source)(recipe, layout, base)
            for name in steps_of(recipe)
        }
        self._last = [UpdateStep(recipe, layout, base), *self._steps.values()][-1]

    def encode(self, tensors: Tensors, state: Tensors) -> tuple[Iterator[bytes], Tensors]:
        """The bytes to send, and the device's state for the job once they have been accepted."""
        update, new_state = Update(tensors), dict(state)
        for name, step in self._steps.items():
            prefix = f"{name}/"
            own = {k.removeprefix(prefix): new_state.pop(k) for k in state if k.startswith(prefix)}
            update, own = step.on_device(update, own)
            new_state |= {prefix + key: array for key, array in own.items()}
        if update.encoded is not None:
            return iter([update.encoded]), new_state
        return codec.encode(update.tensors, self._base, quantise=update.quantise), new_state

    def decode(self, chunks: Iterable[bytes]) -> TensorStream:
        """Raises BadBlobError, at once or while it is read, unless it holds the sent tensors."""
        tensors = self._last.decode(chunks)
        for step in reversed(self._steps.values()):
            tensors = step.on_aggregator(tensors)
        return tensors

    def as_received(self, tensors: Tensors, state: Tensors) -> tuple[Tensors, Tensors, int | None]:
        """What the aggregator would read, the device's new state, and any step's bytes sent."""
        if not self._steps:
            return tensors, state, None
        chunks, state = self.encode(tensors, state)
        content = b"".join(chunks)
        return dict(self.decode([content])), state, len(content)
