"""The base of every update step."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from emberfl_shared import codec
from emberfl_shared.tensors import Array, Tensors
from emberfl_shared.wire.layout import Layout, sent
from emberfl_shared.wire.protocol import Recipe

TensorStream = Iterator[tuple[str, Array]]


@dataclass(frozen=True)
class Update:
    tensors: Tensors  # They may be views of the model, so a step replaces them and alters none.
    quantise: frozenset[str] = frozenset()  # those that the codec need not keep exact
    encoded: bytes | None = None  # by the last step, if that has a format of its own


@dataclass(frozen=True)
class UpdateStep:
    """A device's half and the aggregator's half of one step. Either may be left out."""

    recipe: Recipe
    layout: Layout
    base: Tensors  # the model that the update was made from

    def on_device(self, update: Update, state: Tensors) -> tuple[Update, Tensors]:
        """`state` is what this returned with the device's last accepted update in the job."""
        return update, state

    def decode(self, chunks: Iterable[bytes]) -> TensorStream:
        """Only the last step is asked."""
        return codec.Decoder(chunks, self.base, expect=sent(self.layout)).tensors()

    def on_aggregator(self, tensors: TensorStream) -> TensorStream:
        """One tensor at a time, so that no whole update is in memory."""
        return tensors
