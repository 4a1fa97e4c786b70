"""Models, each a safetensors blob named by its hash, and their packed forms.

A job's frozen tensors are a base, which jobs share and which is never loaded.
"""

import hashlib
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import lru_cache, partial

from pydantic import TypeAdapter

from emberfl_aggregator.store.blobs import BlobStore, read
from emberfl_aggregator.store.differences import Differences
from emberfl_aggregator.store.held_updates import HeldUpdates
from emberfl_shared import codec
from emberfl_shared.codec.stream import encode_lazily
from emberfl_shared.errors import BadBlobError
from emberfl_shared.lazy_tensors import LazyTensors, file_of, tensors_in
from emberfl_shared.system.durable import sha256_of
from emberfl_shared.tensors import Tensors, from_safetensors, packed, safetensors_chunks
from emberfl_shared.wire.layout import Layout, TensorSpec, layout_sha256

# Beside the model in use, the one before stays in memory for differences if it is this small.
SPARE_BYTES = 64 << 20
BASES, PROMOTED = "bases", "promoted"
_LAYOUT = TypeAdapter(dict[str, TensorSpec])


class ModelStore:
    def __init__(self, blobs: BlobStore) -> None:
        self._blobs = blobs
        self._packing, self._loading = threading.Lock(), threading.Lock()
        self._loaded: dict[tuple[str, str], Tensors] = {}
        self._workers: ThreadPoolExecutor | None = None
        self.differences = Differences(blobs)
        self.held_updates = HeldUpdates()
        self.layout = lru_cache(maxsize=16)(self._layout)

    def save(self, job: str, tensors: Tensors) -> str:
        sha256 = sha256_of(safetensors_chunks(tensors))
        self._blobs.put(model_key(job, sha256), safetensors_chunks(tensors))
        return sha256

    def save_next(self, job: str, tensors: Tensors, base: str | None) -> str:
        """A round's model, which stays in memory. Devices will ask for it against `base`."""
        if self._workers and base:
            hashing = self._workers.submit(sha256_of, safetensors_chunks(tensors))
            encode = partial(codec.encode, tensors, self.load(job, base))
            self._workers.submit(self._pack_ahead, job, hashing, base, encode)
            sha256 = hashing.result()
        else:
            sha256 = sha256_of(safetensors_chunks(tensors))
        self._cached(job, sha256, lambda: {name: packed(tensors[name]) for name in sorted(tensors)})
        self._blobs.put(model_key(job, sha256), safetensors_chunks(tensors))
        return sha256

    @contextmanager
    def packing_ahead(self) -> Iterator[None]:
        """Meanwhile a thread packs what `save_next` saves, and the end waits for it."""
        try:
            with ThreadPoolExecutor(2, "packer") as self._workers:
                yield
        finally:
            self._workers = None

    def save_lazily(
        self, job: str, tensors: LazyTensors, metadata: Mapping[str, str] | None = None
    ) -> str:
        sha256 = sha256_of(file_of(tensors, metadata))
        self._blobs.put(model_key(job, sha256), file_of(tensors, metadata))
        return sha256

    def save_base(self, tensors: LazyTensors) -> str:
        sha256 = sha256_of(file_of(tensors))
        self._blobs.put(base_key(sha256), file_of(tensors))
        return sha256

    def save_promoted(self, job: str, sha256: str, metadata: Mapping[str, str]) -> tuple[str, int]:
        """The hash and size of a copy that outlives the job."""
        tensors = self.open(job, sha256)[0]
        copy = sha256_of(file_of(tensors, metadata))
        self._blobs.put(promoted_key(copy), file_of(tensors, metadata))
        return copy, self._blobs.size(promoted_key(copy)) or 0

    def take_promoted(self, job: str, sha256: str) -> str:
        """Makes it one of the job's models."""
        return self.save_lazily(job, self._open(promoted_key(sha256))[0])

    def share_base(self, job: str, sha256: str) -> None:
        """Of a job that has a copy of its own, as those of 0.2.0 do."""
        self._blobs.put(base_key(sha256), self._blobs.stream(model_key(job, sha256)))

    def open(self, job: str, sha256: str) -> tuple[LazyTensors, dict[str, str]]:
        """With its metadata."""
        return self._open(model_key(job, sha256))

    def open_base(self, sha256: str) -> LazyTensors:
        return self._open(base_key(sha256))[0]

    def verified_size(self, key: str) -> int:
        """Of a model or a base. It is read once through, and raises BadBlobError if damaged."""
        sha256 = key[-64:]
        if sha256_of(self._blobs.stream(key)) != sha256:
            raise BadBlobError(f"the stored model {sha256[:12]} is damaged")
        return self._blobs.size(key) or 0

    def load(self, job: str, sha256: str) -> Tensors:
        return self._cached(job, sha256, partial(self.read, job, sha256))

    def read(self, job: str, sha256: str) -> Tensors:
        """Past the cache."""
        return from_safetensors(self.content(job, sha256))

    def content(self, job: str, sha256: str) -> memoryview:
        content, digest = bytearray(), hashlib.sha256()
        for chunk in self._blobs.stream(model_key(job, sha256)):
            content += chunk
            digest.update(chunk)
        if digest.hexdigest() != sha256:
            raise BadBlobError(f"the stored model {sha256[:12]} of job {job!r} is damaged")
        return memoryview(content).toreadonly()

    def unload(self, job: str) -> None:
        self.held_updates.drop(job)
        with self._loading:
            self._loaded = {key: tensors for key, tensors in self._loaded.items() if key[0] != job}

    def save_layout(self, job: str, layout: Layout) -> str:
        sha256 = layout_sha256(layout)
        self._blobs.put(layout_key(job, sha256), _LAYOUT.dump_json(dict(layout)))
        return sha256

    def packed(self, job: str, sha256: str, base: str | None) -> tuple[str, int]:
        """The key and size of this model as a difference from `base`, made on first use."""

        def encoded() -> Iterable[bytes]:
            earlier = self.load(job, base) if base else {}
            return codec.encode(self.load(job, sha256), earlier)

        return self._made_once(_packed_key(job, sha256, base), encoded)

    def packed_base(self, key: str) -> tuple[str, int]:
        return self._made_once(f"{key}.from-nothing", lambda: encode_lazily(self._open(key)[0]))

    def drop_packed(self, job: str) -> None:
        self.differences.drop_damaged(job)
        for folder in (models_folder(job), BASES):
            for name in self._blobs.children(folder):
                if "." in name:
                    self._blobs.delete(f"{folder}/{name}")

    def unneeded(
        self, folder: str, models: Collection[str], downloadable: Collection[str]
    ) -> list[str]:
        """The keys of all in that folder but these."""
        names = (name.partition(".") for name in self._blobs.children(folder))
        return [
            f"{folder}/{sha256}{dot}{packed}"
            for sha256, dot, packed in names
            if sha256 not in (downloadable if packed else models)
        ]

    def _cached(self, job: str, sha256: str, make: Callable[[], Tensors]) -> Tensors:
        with self._loading:
            tensors = self._loaded.pop((job, sha256), None)
            self._loaded = dict(filter(_is_small, list(self._loaded.items())[-1:]))
            self._loaded[job, sha256] = make() if tensors is None else tensors
            return self._loaded[job, sha256]

    def _open(self, key: str) -> tuple[LazyTensors, dict[str, str]]:
        return tensors_in(partial(self._blobs.stream, key), self.verified_size(key))

    def _made_once(self, key: str, make: Callable[[], Iterable[bytes]]) -> tuple[str, int]:
        if (size := self._blobs.size(key)) is None:
            with self._packing:
                if self._blobs.size(key) is None:
                    self._blobs.put(key, make())
        return key, size or self._blobs.size(key) or 0

    def _pack_ahead(
        self, job: str, sha256: Future[str], base: str, encode: Callable[[], Iterable[bytes]]
    ) -> None:
        """It begins before the hash is known. If it fails, the first download packs again."""
        with self._packing:
            content = list(encode())
            self._blobs.put(_packed_key(job, sha256.result(), base), content)

    def _layout(self, job: str, sha256: str) -> Layout:
        return _LAYOUT.validate_json(read(self._blobs, layout_key(job, sha256)))


def models_folder(job: str) -> str:
    return f"jobs/{job}/models"


def model_key(job: str, name: str) -> str:
    return f"{models_folder(job)}/{name}"


def base_key(sha256: str) -> str:
    return f"{BASES}/{sha256}"


def promoted_key(sha256: str) -> str:
    return f"{PROMOTED}/{sha256}"


def layout_key(job: str, sha256: str) -> str:
    return f"jobs/{job}/layouts/{sha256}"


def _packed_key(job: str, sha256: str, base: str | None) -> str:
    return f"{model_key(job, sha256)}.from-{base or 'nothing'}"


def _is_small(entry: tuple[object, Tensors]) -> bool:
    return sum(tensor.nbytes for tensor in entry[1].values()) <= SPARE_BYTES
