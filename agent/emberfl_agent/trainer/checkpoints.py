"""What a checkpoint holds, and its sealed form."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from emberfl_agent.padding import padded, unpadded
from emberfl_agent.sealing import seal, unseal
from emberfl_agent.trainer import moments
from emberfl_agent.trainer.loop import OPTIMIZER, WEIGHTS, Snapshot
from emberfl_agent.trainer.samples import Pins
from emberfl_agent.trainer.seeding import recipe_digest
from emberfl_shared import codec
from emberfl_shared.codec import sparse
from emberfl_shared.errors import BadBlobError, EmberError
from emberfl_shared.tensors import Tensors
from emberfl_shared.updates.catalog import COMPRESSIONS
from emberfl_shared.updates.sparse import adapters, difference
from emberfl_shared.wire.confusion import Confusion
from emberfl_shared.wire.layout import Layout, trained
from emberfl_shared.wire.privacy import protects_nothing
from emberfl_shared.wire.protocol import Assignment, Evaluation

FORMAT = 1
_HEADER = "header"  # JSON, kept as an array so that it is compressed and may be of any size
_DIFFERENCE = "difference"  # a sparse one, in place of the model's shared tensors


class UnusableCheckpointError(EmberError):
    pass


@dataclass(frozen=True)
class Checkpoint:
    snapshot: Snapshot
    pins: Pins
    evaluation: Evaluation | None
    label_check: Confusion | None = None
    mounts: Sequence[str] = ()  # where the disks that held the data were mounted


class CheckpointFormat:
    """Packs and unpacks the checkpoints of one assignment."""

    def __init__(self, assignment: Assignment, secret: bytes, base: Tensors, layout: Layout):
        self._assignment, self._secret = assignment, secret
        self._is_padded = not protects_nothing(assignment.recipe.privacy)
        self._is_sparse = COMPRESSIONS[assignment.recipe.compression].chained
        self._recipe = recipe_digest(assignment.recipe)
        self._base = {WEIGHTS + name: array for name, array in base.items()}
        self._parameters = {WEIGHTS + name for name in trained(layout)}
        self._thin = {WEIGHTS + name for name in adapters(layout)}

    def pack(self, checkpoint: Checkpoint, *, exact: bool) -> Iterator[bytes]:
        snapshot, evaluation = checkpoint.snapshot, checkpoint.evaluation
        header = {
            "format": FORMAT,
            "model": self._assignment.model,
            "recipe": self._recipe,
            "step": snapshot.step,
            "loss_sum": snapshot.loss_sum,
            "tree": snapshot.tree,
            "pins": vars(checkpoint.pins),
            "evaluation": evaluation and evaluation.model_dump(),
            "label_check": checkpoint.label_check,
            "mounts": checkpoint.mounts,
        }
        arrays = {**snapshot.arrays, _HEADER: np.frombuffer(json.dumps(header).encode(), np.uint8)}
        if self._is_sparse and snapshot.step and not exact:
            content, _ = difference(arrays, self._base, self._parameters, {}, self._thin)
            arrays = {name: array for name, array in arrays.items() if name not in self._base}
            arrays[_DIFFERENCE] = np.frombuffer(content, np.uint8)
            for name in moments.restartable(snapshot.tree["optimizer"]):
                arrays[name] = np.zeros_like(arrays[name])
        # Optimizer state has no base, so the codec rounds its mantissas. Evenly spaced levels
        # would turn Adam's small second moments into zeros, and Adam divides by them.
        lossy = [name for name in arrays if name in self._parameters or name.startswith(OPTIMIZER)]
        chunks = codec.encode(arrays, self._base, quantise=() if exact else lossy)
        if self._is_padded:  # The aggregator sees its size.
            chunks = padded(chunks, sum(array.nbytes for array in snapshot.arrays.values()))
        return seal(chunks, self._secret, self._context(snapshot.step))

    def unpack(self, chunks: Iterable[bytes], step: int) -> Checkpoint:
        try:
            opened = unseal(chunks, self._secret, self._context(step))
            arrays = codec.decode(unpadded(opened) if self._is_padded else opened, self._base)
            if _DIFFERENCE in arrays:
                arrays.update(sparse.decode([arrays.pop(_DIFFERENCE).tobytes()], self._base))
        except BadBlobError as error:
            raise UnusableCheckpointError(str(error)) from error
        header = json.loads(arrays.pop(_HEADER).tobytes())
        if header["format"] != FORMAT:
            raise UnusableCheckpointError(
                f"the checkpoint has format {header['format']}, not {FORMAT}"
            )
        if header["model"] != self._assignment.model:
            raise UnusableCheckpointError("the checkpoint was made from another model")
        # Or two updates that go on from one checkpoint could be made to differ by one sample.
        if header.get("recipe", self._recipe) != self._recipe:
            raise UnusableCheckpointError("the checkpoint was made with other settings")
        return Checkpoint(
            Snapshot(header["step"], header["loss_sum"], header["tree"], arrays),
            Pins(**header["pins"]),
            header["evaluation"] and Evaluation.model_validate(header["evaluation"]),
            header.get("label_check"),
            header.get("mounts", ()),
        )

    def _context(self, step: int) -> bytes:
        return f"{self._assignment.id}/{step}".encode()
