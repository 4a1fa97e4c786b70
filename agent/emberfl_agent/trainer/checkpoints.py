"""What a checkpoint holds, and its sealed form."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from emberfl_agent.sealing import seal, unseal
from emberfl_agent.trainer.loop import OPTIMIZER, WEIGHTS, Snapshot
from emberfl_agent.trainer.samples import Pins
from emberfl_shared import codec
from emberfl_shared.errors import BadBlobError, EmberError
from emberfl_shared.layout import Layout, with_roles
from emberfl_shared.protocol import Assignment, Evaluation
from emberfl_shared.tensors import Array, Tensors

FORMAT = 1
_HEADER = "header"  # JSON, kept as an array so that it is compressed and may be of any size
_DROPPED_BITS = 20  # of a float32's 23 bits of mantissa


class UnusableCheckpointError(EmberError):
    pass


@dataclass(frozen=True)
class Checkpoint:
    snapshot: Snapshot
    pins: Pins
    evaluation: Evaluation | None


class CheckpointFormat:
    """Packs and unpacks the checkpoints of one assignment."""

    def __init__(self, assignment: Assignment, secret: bytes, base: Tensors, layout: Layout):
        self._assignment, self._secret = assignment, secret
        self._base = {WEIGHTS + name: array for name, array in base.items()}
        self._parameters = {WEIGHTS + name for name in with_roles(layout, "parameter")}

    def pack(self, checkpoint: Checkpoint, *, exact: bool) -> Iterator[bytes]:
        snapshot, evaluation = checkpoint.snapshot, checkpoint.evaluation
        header = {
            "format": FORMAT,
            "model": self._assignment.model,
            "step": snapshot.step,
            "loss_sum": snapshot.loss_sum,
            "tree": snapshot.tree,
            "pins": vars(checkpoint.pins),
            "evaluation": evaluation and evaluation.model_dump(),
        }
        arrays = {**snapshot.arrays, _HEADER: np.frombuffer(json.dumps(header).encode(), np.uint8)}
        if not exact:
            arrays |= {name: _coarse(a) for name, a in arrays.items() if name.startswith(OPTIMIZER)}
        lossy = set() if exact else self._parameters & arrays.keys()
        chunks = codec.encode(arrays, self._base, quantise=lossy)
        return seal(chunks, self._secret, self._context(snapshot.step))

    def unpack(self, chunks: Iterable[bytes], step: int) -> Checkpoint:
        try:
            arrays = codec.decode(unseal(chunks, self._secret, self._context(step)), self._base)
        except (BadBlobError, OSError) as error:
            raise UnusableCheckpointError(str(error)) from error
        header = json.loads(arrays.pop(_HEADER).tobytes())
        if header["format"] != FORMAT:
            raise UnusableCheckpointError(
                f"the checkpoint has format {header['format']}, not {FORMAT}"
            )
        if header["model"] != self._assignment.model:
            raise UnusableCheckpointError("the checkpoint was made from another model")
        return Checkpoint(
            Snapshot(header["step"], header["loss_sum"], header["tree"], arrays),
            Pins(**header["pins"]),
            header["evaluation"] and Evaluation.model_validate(header["evaluation"]),
        )

    def _context(self, step: int) -> bytes:
        return f"{self._assignment.id}/{step}".encode()


def _coarse(array: Array) -> Array:
    """Round to 3 bits of mantissa, which compresses to about a byte a value.

    Evenly spaced levels would round Adam's small second moments to zero, and it divides by them.
    """
    if array.dtype != np.float32 or array.size <= 1:  # A lone number is a count or a rate.
        return array
    bits = array.view(np.uint32) + np.uint32(1 << (_DROPPED_BITS - 1))
    rounded: Array = (bits >> _DROPPED_BITS << _DROPPED_BITS).view(np.float32)
    return rounded
