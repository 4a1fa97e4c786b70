"""On a weak device: runs the frozen front once over the data, and seals the outputs to its helper.

Beside each parcel lie the digests of its samples, so only what is new or lost is made again.
"""

import copy
import hashlib
import json
import logging
from collections.abc import Iterator, Mapping
from numbers import Real
from pathlib import Path
from typing import Any, NoReturn

import torch

from emberfl_agent import parcels
from emberfl_agent.parcels import PACKING_LIST, PackingList
from emberfl_agent.storage.spool import is_intact
from emberfl_agent.task import Dataset, Task
from emberfl_agent.tasks.classifier import inherits
from emberfl_agent.trainer import hooks, state_tree, weights
from emberfl_agent.trainer.attempt import Attempt
from emberfl_agent.trainer.failures import NoSamplesError, kind_of
from emberfl_agent.trainer.front.finding import find_front
from emberfl_agent.trainer.front.front import Front
from emberfl_agent.trainer.front.prepacking import prepacked
from emberfl_agent.trainer.loading import needs_of
from emberfl_agent.trainer.loop import Learner
from emberfl_agent.trainer.samples import first_samples, ids_of, read_samples
from emberfl_agent.trainer.seeding import seed_everything
from emberfl_agent.trainer.skipped_data import trouble_with
from emberfl_shared import codec
from emberfl_shared.system.durable import write_by_hash, write_durably
from emberfl_shared.tensors import Array
from emberfl_shared.wire.layout import kept
from emberfl_shared.wire.protocol import Result
from emberfl_shared.wire.split import MOST_PARCELS, Unsplit

# These bound the device's memory, and what a cut makes it do again.
PARCEL_BYTES, PARCEL_SAMPLES = 8 << 20, 2000
_DIGEST_BYTES = 16
log = logging.getLogger(__name__)

Place = tuple[str, int]  # a parcel, and a row of it


class _UnsplitError(Exception):
    def __init__(self, kind: Unsplit, detail: str) -> None:
        super().__init__(detail)
        self.kind = kind


def pack(attempt: Attempt, key: str) -> Result:
    work = attempt.work
    folder = parcels.folder_for(work.spool, work.device, attempt.assignment.job)
    only_round = attempt.assignment.round if "task.context" in needs_of(work.source.task) else None
    try:
        made = PackingList(parcels=_pack(attempt, folder, key), only_round=only_round)
    except _UnsplitError as error:
        log.warning("Cannot split the task: %s", error)
        made = PackingList(unsplit=error.kind)
    write_durably(folder / PACKING_LIST, made.model_dump_json().encode())
    parcels.keep_only(folder, made.parcels)
    return Result()


def _pack(attempt: Attempt, folder: Path, key: str) -> list[str]:
    learner = attempt.new_learner(_refuse_lazy)
    weights.require_fit(kept(learner.layout), attempt.frozen, "frozen")
    attempt.require_same_layout(learner)
    learner.begin(attempt.frozen)
    task, bare = learner.task, copy.copy(learner.task)  # The helper's never sees the data.
    attempt.require_data_folder()
    if not len(training := attempt.dataset(task)):
        raise NoSamplesError(f"there are no samples in {attempt.work.source.data}")
    held_out = attempt.validation_dataset(task)
    learner.require_unchanged(attempt.frozen, "dataset()")
    front, row_bytes = _checked_front(learner, bare, first_samples(training, 4))
    size = min(max(PARCEL_BYTES // row_bytes, 1), PARCEL_SAMPLES)
    if (count := len(training) + len(held_out or ())) > size * (MOST_PARCELS // 2):
        raise _UnsplitError("too_large", f"{count} samples give {row_bytes} bytes each")
    assignment = attempt.assignment
    set_up = (key, assignment.frozen, assignment.task_digest, attempt.recipe.params, front.names)
    packer = _Packer(attempt, learner, front, folder, key, repr(set_up).encode(), size)
    digests = [packer.add(dataset or ()) for dataset in (training, held_out)]
    packer.flush()
    used = sorted({packer.places[digest][0] for each in digests for digest in each if digest})
    numbers = {parcel: number for number, parcel in enumerate(used)}
    places = {d: (numbers[p], row) for d, (p, row) in packer.places.items() if p in numbers}
    rows = [[digest and places[digest] for digest in each] for each in digests]
    trouble = trouble_with(training)
    index = {
        "front": front.names,
        "trouble": trouble and trouble.model_dump_json(),
        "training": {"rows": rows[0], **_about(task, training)},
        "held_out": None if held_out is None else {"rows": rows[1]},
    }
    return [*used, parcels.write(folder, _encoded(index), key)]


def _refuse_lazy(_task: Task) -> NoReturn:
    raise _UnsplitError("no_front", "its model is lazy, and the helper has no inputs to shape it")


def _checked_front(learner: Learner, bare: Task, samples: list[Any]) -> tuple[Front, int]:
    """With the bytes of one output. The task must give the same figures from outputs alone."""
    task, model, first = learner.task, learner.model, samples[0]
    is_plain = isinstance(first, tuple | list) and isinstance(first[0], torch.Tensor)
    is_usual = inherits(task, Task, "collate") and not hooks.uses(type(task), "train_step")
    if not (hooks.has_fixed_inputs(task) and is_plain and is_usual):
        why = "it needs fixed_inputs, samples like (tensor, label), no collate() or train_step()"
        raise _UnsplitError("no_front", why)
    inputs, *rest = learner.batch_of(samples)
    weights.enter_training_mode(model)
    if (front := find_front(model, (inputs,))) is None:
        raise _UnsplitError("no_front", "its model does not begin with frozen modules")
    outputs = front.outputs(inputs)

    def untouched(passed: torch.Tensor) -> torch.Tensor:
        _require_close(passed, outputs, 0)
        return passed

    with torch.no_grad():
        before: dict[str, Array] = {}
        state = learner.capture(before)
        try:
            whole = _figures(task, learner, [inputs, *rest])
            learner.restore(state, before)
            front.replace(untouched)
            split = _figures(bare, learner, [outputs.clone(), *rest])
            for found, wanted in zip(split, whole, strict=True):
                _require_close(found, wanted, 1e-3)
        except Exception as error:
            if kind_of(error) == "out_of_memory":
                raise
            why = f"loss(), predictions() or metrics() needs more than the front's outputs: {error}"
            raise _UnsplitError("no_front", why) from error
    return front, max(outputs[0].nbytes, 1)


def _require_close(found: torch.Tensor, wanted: torch.Tensor, tolerance: float) -> None:
    """torch.testing would take longer to import than hundreds of samples take to pack."""
    if found.shape != wanted.shape or not torch.allclose(
        found.double(), wanted.double(), tolerance, tolerance / 10, equal_nan=True
    ):
        raise ValueError("the outputs alone give other values")


def _figures(task: Task, learner: Learner, batch: list[Any]) -> list[torch.Tensor]:
    model = learner.model
    weights.enter_training_mode(model)
    seed_everything("split")
    figures: list[Any] = [task.loss(model, copy.deepcopy(batch))]
    model.eval()
    for hook in (task.predictions, task.metrics):
        given = hook(model, copy.deepcopy(batch)) if callable(hook) else None
        figures += given.values() if isinstance(given, Mapping) else given or ()
    return [torch.as_tensor(one) for one in figures if isinstance(one, torch.Tensor | Real)]


class _Packer:
    def __init__(
        self,
        attempt: Attempt,
        learner: Learner,
        front: Front,
        folder: Path,
        key: str,
        set_up: bytes,
        size: int,
    ) -> None:
        self._tick, self._learner, self._front = attempt.control.raise_if_stopped, learner, front
        self._folder, self._key, self._set_up, self._size = folder, key, set_up, size
        self._kernels = prepacked(front.parameters)
        self._waiting: dict[bytes, tuple[torch.Tensor, list[Any]]] = {}
        self.places: dict[bytes, Place] = {}
        # Data that trickles in makes many small parcels. The smallest are made again as one.
        listings = sorted(folder.glob("*.samples-*"), key=lambda path: -path.stat().st_size)
        for listing in listings[: MOST_PARCELS // 2 - 1]:
            if is_intact(folder / listing.name[:64]) and is_intact(listing):
                self._note(listing.name[:64], listing.read_bytes())

    def add(self, dataset: Dataset) -> list[bytes | None]:
        """Each sample's digest, or None if it cannot be read."""
        digests: list[bytes | None] = []
        for position in range(len(dataset)):
            self._tick()
            found = read_samples(dataset, [position])[0]
            digests.append(digest := self._digest_of(found[0]) if found else None)
            if digest and digest not in self.places and digest not in self._waiting:
                row = self._learner.batch_of(found)[0][0]
                with self._kernels:
                    output = self._front.output(row)
                self._waiting[digest] = (output.cpu(), list(found[0][1:]))
            if len(self._waiting) >= self._size:
                self.flush()
        return digests

    def flush(self) -> None:
        if self._waiting:
            outputs, labels = zip(*self._waiting.values(), strict=True)
            parcel = parcels.write(
                self._folder, _encoded((torch.stack(outputs), labels)), self._key
            )
            digests, self._waiting = b"".join(self._waiting), {}
            write_by_hash(self._folder, f"{parcel}.samples-", [digests])
            self._note(parcel, digests)

    def _note(self, parcel: str, digests: bytes) -> None:
        for row, at in enumerate(range(0, len(digests), _DIGEST_BYTES)):
            self.places.setdefault(digests[at : at + _DIGEST_BYTES], (parcel, row))

    def _digest_of(self, sample: Any) -> bytes:
        arrays: dict[str, Array] = {}
        tree = state_tree.flatten(sample, arrays, "")
        digest = hashlib.sha256(self._set_up + json.dumps(tree).encode())
        for array in arrays.values():
            digest.update(f"{array.dtype}{array.shape}".encode() + array.tobytes())
        return digest.digest()[:_DIGEST_BYTES]


def _about(task: Task, dataset: Dataset) -> dict[str, Any]:
    """What the helper cannot ask the task, as it has no data set."""
    names = None
    if (ids := ids_of(task, dataset)) is not None:
        ranked = [ids[rank] for rank in range(len(ids))]
        names = [name for _, name in sorted(zip(ids.positions(ranked), ranked, strict=True))]
    given: Any = task.sample_weights(dataset) if hooks.uses(type(task), "sample_weights") else None
    return {"ids": names, "weights": None if given is None else [float(w) for w in given]}


def _encoded(content: object) -> Iterator[bytes]:
    arrays: dict[str, Array] = {}
    tree = state_tree.flatten(content, arrays, "")
    return codec.encode(arrays, {}, note=json.dumps(tree).encode())
