"""A job's models, each a safetensors blob named by its hash, and their packed forms."""

import hashlib
import threading
from collections.abc import Collection
from functools import lru_cache

from pydantic import TypeAdapter

from emberfl_aggregator.store.blobs import BlobStore
from emberfl_shared import codec
from emberfl_shared.errors import BadBlobError
from emberfl_shared.layout import Layout, TensorSpec, layout_sha256
from emberfl_shared.tensors import Tensors, from_safetensors, to_safetensors

_LAYOUT = TypeAdapter(dict[str, TensorSpec])


class ModelStore:
    def __init__(self, blobs: BlobStore) -> None:
        self._blobs = blobs
        self._packing = threading.Lock()
        # A round needs the model that it starts from, and the one before for differences.
        self.load = lru_cache(maxsize=2)(self.read)
        self.layout = lru_cache(maxsize=16)(self._layout)

    def save(self, job: str, tensors: Tensors) -> str:
        content = to_safetensors(tensors)
        sha256 = hashlib.sha256(content).hexdigest()
        self._blobs.put(_key(job, sha256), content)
        return sha256

    def save_layout(self, job: str, layout: Layout) -> str:
        sha256 = layout_sha256(layout)
        self._blobs.put(f"jobs/{job}/layouts/{sha256}", _LAYOUT.dump_json(dict(layout)))
        return sha256

    def packed(self, job: str, sha256: str, base: str | None) -> str:
        """The key of this model as a difference from `base`, which is made on first use."""
        key = f"{_key(job, sha256)}.from-{base or 'nothing'}"
        if self._blobs.size(key) is None:
            with self._packing:
                if self._blobs.size(key) is None:
                    earlier = self.load(job, base) if base else {}
                    self._blobs.put(key, codec.encode(self.load(job, sha256), earlier))
        return key

    def drop_packed(self, job: str) -> None:
        for name in self._blobs.children(f"jobs/{job}/models"):
            if "." in name:
                self._blobs.delete(_key(job, name))

    def keep_only(self, job: str, models: Collection[str], downloadable: Collection[str]) -> None:
        for name in self._blobs.children(f"jobs/{job}/models"):
            sha256, packed, _ = name.partition(".")
            if sha256 not in (downloadable if packed else models):
                self._blobs.delete(_key(job, name))

    def read(self, job: str, sha256: str) -> Tensors:
        content = self._blobs.get(_key(job, sha256))
        if hashlib.sha256(content).hexdigest() != sha256:
            raise BadBlobError(f"the stored model {sha256[:12]} of job {job!r} is damaged")
        return from_safetensors(content)

    def _layout(self, job: str, sha256: str) -> Layout:
        return _LAYOUT.validate_json(self._blobs.get(f"jobs/{job}/layouts/{sha256}"))


def _key(job: str, name: str) -> str:
    return f"jobs/{job}/models/{name}"
