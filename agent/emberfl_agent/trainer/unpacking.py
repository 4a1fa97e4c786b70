"""On a helper: makes a learner train and score on the parcels of another device."""

import functools
import gc
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from emberfl_agent import parcels
from emberfl_agent.trainer import state_tree
from emberfl_agent.trainer.failures import WorkError
from emberfl_agent.trainer.front.front import Front
from emberfl_agent.trainer.loop import Learner
from emberfl_agent.trainer_messages import Work
from emberfl_shared import codec
from emberfl_shared.errors import BadBlobError
from emberfl_shared.wire.data_trouble import DataTrouble


@dataclass
class _Outputs:
    """A data set whose inputs have passed through the front."""

    parcel: Callable[[int], Any]
    rows: list[tuple[int, int] | None]  # None for a sample that the device could not read
    ids: list[str] | None = None
    weights: list[float] | None = None
    trouble: DataTrouble | None = None

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, position: int) -> tuple[Any, ...]:
        if (place := self.rows[position]) is None:
            raise FileNotFoundError
        outputs, labels = self.parcel(place[0])
        return outputs[place[1]], *labels[place[1]]


def stand_in(work: Work, learner: Learner) -> None:
    """It does nothing, unless the work has been handed over to this agent."""
    handover, secret = work.assignment.handover, bytes.fromhex(work.sealing_secret)
    if handover is None or handover.helper_key != parcels.helper_key(secret):
        return
    job = work.assignment.job
    gc.collect()  # The last attempt's outputs hang on its task's class, which only this frees.

    @functools.cache
    def parcel(number: int) -> Any:
        path = parcels.folder_for(work.spool, work.device, job) / handover.parcels[number]
        try:
            decoder = codec.Decoder(parcels.read(path, secret), {})
            return state_tree.unflatten(json.loads(decoder.note), dict(decoder.tensors()))
        except (BadBlobError, OSError) as error:
            path.unlink(missing_ok=True)
            raise WorkError("damaged_spool", f"{path} is unusable: {error}") from error

    index, task = parcel(-1), learner.task
    training, held_out = (
        index[name] and _Outputs(parcel, **index[name]) for name in ("training", "held_out")
    )
    training.trouble = index["trouble"] and DataTrouble.model_validate_json(index["trouble"])
    answers = {
        "dataset": lambda *_: training,
        "validation_dataset": lambda *_: held_out,
        "sample_ids": lambda *_: training.ids,
        "sample_weights": lambda *_: training.weights,
    }
    task.__class__ = type(type(task).__name__, (type(task),), answers)
    Front(learner.model, index["front"]).replace(lambda outputs: outputs)
