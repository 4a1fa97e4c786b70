"""Blobs in a bucket. Its address and credentials come from the usual AWS_* variables."""

import errno
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta

from obstore.exceptions import BaseError, NotFoundError
from obstore.store import S3Store

from emberfl_shared.durable import Chunk
from emberfl_shared.errors import EmberError

PART_BYTES = 8 << 20
RANGE_BYTES = 1 << 20


class BucketStore:
    def __init__(self, url: str) -> None:
        self.title = url
        location, _, endpoint = url.partition("?endpoint=")
        try:
            self._bucket = S3Store.from_url(
                location,
                config={"endpoint": endpoint} if endpoint else {},
                client_options={
                    "connect_timeout": timedelta(seconds=3),
                    **({"allow_http": True} if endpoint.startswith("http:") else {}),
                },
                # Devices try again for ever, so a store that is down should say so soon.
                retry_config={"max_retries": 2, "retry_timeout": timedelta(seconds=10)},
            )
        except (BaseError, ValueError) as error:
            raise EmberError(f"cannot use the store {url}: {_first_line(error)}") from None

    def put(self, key: str, content: bytes | Iterable[Chunk]) -> None:
        with self._as_os_errors():
            self._bucket.put(key, content, chunk_size=PART_BYTES, max_concurrency=4)

    def stream(self, key: str, start: int = 0) -> Iterator[bytes]:
        """In ranges, so that a slow reader holds neither a connection nor much memory."""
        with self._as_os_errors():
            reply = self._bucket.get(key, options={"range": (start, start + RANGE_BYTES)})
            size = reply.meta["size"]
            yield bytes(reply.bytes())
            for offset in range(start + RANGE_BYTES, size, RANGE_BYTES):
                yield bytes(self._bucket.get_range(key, start=offset, length=RANGE_BYTES))

    def size(self, key: str) -> int | None:
        with suppress(FileNotFoundError), self._as_os_errors():
            return self._bucket.head(key)["size"]
        return None

    def children(self, prefix: str) -> dict[str, float]:
        with self._as_os_errors():
            listed = self._bucket.list_with_delimiter(prefix)
        written = {blob["path"]: blob["last_modified"].timestamp() for blob in listed["objects"]}
        paths = dict.fromkeys(listed["common_prefixes"], 0.0) | written
        return {path.rpartition("/")[2]: at for path, at in paths.items()}

    def delete(self, key: str) -> None:
        with suppress(FileNotFoundError), self._as_os_errors():
            self._bucket.delete(key)

    def delete_below(self, prefix: str) -> None:
        with self._as_os_errors():
            for blobs in self._bucket.list(prefix):
                self._bucket.delete([blob["path"] for blob in blobs])

    def settle(self, prefix: str) -> None:
        pass

    @contextmanager
    def _as_os_errors(self) -> Iterator[None]:
        try:
            yield
        except (FileNotFoundError, NotFoundError):
            raise FileNotFoundError(
                errno.ENOENT, f"{self.title} has no such bucket or blob"
            ) from None
        except BaseError as error:
            raise OSError(errno.EIO, f"{self.title}: {_first_line(error)}") from None


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0][:300]
