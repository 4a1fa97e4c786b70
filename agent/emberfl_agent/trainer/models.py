"""Reads the job's models from the spool, trusting nothing there."""

from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np

from emberfl_agent.storage.spool import Spool
from emberfl_agent.trainer.failures import WorkError
from emberfl_agent.trainer_messages import Packed
from emberfl_shared.errors import BadBlobError
from emberfl_shared.system.durable import read_chunks, sha256_of
from emberfl_shared.tensors import Tensors, from_safetensors, safetensors_chunks
from emberfl_shared.updates.downloads import unpacked

_saving: list[Future[None]] = []


def read_models(
    spool: Spool, downloads: Iterable[Packed], hashes: Iterable[str | None]
) -> list[Tensors]:
    """What it unpacks is written to the spool while the caller goes on: see `finish_saving`."""
    finish_saving()
    fresh: dict[str | None, Tensors] = {}
    for packed in downloads:
        if (tensors := _unpack(spool, packed)) is not None:
            fresh[packed.sha256] = tensors
    return [fresh[sha256] if sha256 in fresh else _read(spool, sha256) for sha256 in hashes]


def finish_saving() -> None:
    """Returns once the unpacked model is durable, or raises why it is not."""
    if _saving:
        _saving.pop().result()


def _unpack(spool: Spool, packed: Packed) -> Tensors | None:
    finish_saving()
    path = spool.packed_path(packed.sha256, packed.base)
    if not path.exists():  # Earlier work may have unpacked it.
        return None
    try:
        # The new model's hash vouches for the base too.
        base = from_safetensors(_content(spool.model_path(packed.base))) if packed.base else {}
        tensors = unpacked(read_chunks(path), base)
        if sha256_of(safetensors_chunks(tensors)) != packed.sha256:
            raise BadBlobError("it unpacks to another model")
    except (WorkError, BadBlobError, OSError) as error:
        damage = _damaged(path, str(error))
        _read(spool, packed.base)  # which drops the base, if that is to blame
        raise damage from error

    def save() -> None:
        spool.save_model(packed.sha256, safetensors_chunks(tensors))
        path.unlink(missing_ok=True)

    writer = ThreadPoolExecutor(1)
    _saving.append(writer.submit(save))
    writer.shutdown(wait=False)
    return tensors


def _read(spool: Spool, sha256: str | None) -> Tensors:
    if sha256 is None:
        return {}
    path = spool.model_path(sha256)
    content = _content(path)
    if sha256_of([content]) != sha256:
        raise _damaged(path, "its content has another hash")
    return from_safetensors(content)


def _content(path: Path) -> memoryview:
    try:
        with path.open("rb") as file:
            # NumPy asks for huge pages, which fill several times as fast.
            content = np.empty(path.stat().st_size, np.uint8).data
            return content[: file.readinto(content)].toreadonly()
    except OSError as error:
        raise _damaged(path, str(error.strerror)) from error


def _damaged(path: Path, why: str) -> WorkError:
    path.unlink(missing_ok=True)
    return WorkError("damaged_spool", f"{path} is unusable: {why}")
