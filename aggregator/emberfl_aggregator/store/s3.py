"""Blobs in a bucket. Its address and credentials come from the usual AWS_* variables."""

import errno
import os
import re
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import timedelta

from obstore.exceptions import BaseError, NotFoundError
from obstore.store import S3Store

from emberfl_shared.errors import EmberError
from emberfl_shared.system.durable import Chunk

MEBIBYTE = 1 << 20
PART_BYTES, PARTS_AT_ONCE = 5 * MEBIBYTE, 4  # S3 takes no smaller part.
RANGE_BYTES = MEBIBYTE
# obstore's timeout covers a whole request, so grows with the bytes under way: 280 kbit/s.
SECONDS_A_MEBIBYTE = 30.0
_KEYS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
_ENDPOINT_VARIABLES = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
_ENDPOINT = re.compile(r"https?://(?:[\w.-]+|\[[\w:.]+\])(?::(\d+))?(?:/[\w./-]*)?", re.ASCII)


class BucketStore:
    def __init__(self, url: str) -> None:
        self.title = url
        location, _, endpoint = url.partition("?endpoint=")
        endpoint = endpoint or next(filter(None, map(os.environ.get, _ENDPOINT_VARIABLES)), "")
        _check(endpoint)
        long = SECONDS_A_MEBIBYTE * PARTS_AT_ONCE * PART_BYTES / MEBIBYTE
        try:
            # Devices try again for ever, so a store that is down should say so soon.
            self._bucket = _open(location, endpoint, timeout=SECONDS_A_MEBIBYTE, retry_within=10)
            self._patient = _open(location, endpoint, timeout=long, retry_within=2 * long)
        except (BaseError, ValueError) as error:
            raise EmberError(f"cannot use the store {url}: {_cause(error)}") from None

    def put(self, key: str, content: bytes | Iterable[Chunk]) -> None:
        content = b"".join(content) if isinstance(content, list) else content
        is_small = isinstance(content, bytes) and len(content) <= 2 * MEBIBYTE
        if not is_small:
            self.size(key)  # A store that is silent is not given the long wait.
        with self._as_os_errors():
            bucket = self._bucket if is_small else self._patient
            content = content if isinstance(content, bytes) else _made_aside(content)
            bucket.put(key, content, chunk_size=PART_BYTES, max_concurrency=PARTS_AT_ONCE)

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
            raise OSError(errno.EIO, f"{self.title}: {_cause(error)}") from None


def _made_aside(content: Iterable[Chunk]) -> Iterator[Chunk]:
    """They may be read from a bucket, and obstore panics at a call from within a call."""
    chunks = iter(content)
    with ThreadPoolExecutor(1) as aside:
        while (chunk := aside.submit(lambda: next(chunks, None)).result()) is not None:
            yield chunk


def _check(endpoint: str) -> None:
    """obstore panics at what a request cannot hold."""
    for name in _KEYS:
        if not re.fullmatch(r"[ -~]*", os.environ.get(name, "")):
            raise EmberError(f"{name} holds a line break or another odd character")
    if endpoint and not ((parts := _ENDPOINT.fullmatch(endpoint)) and int(parts[1] or 0) < 1 << 16):
        raise EmberError(
            "the store's endpoint, in its URL or in AWS_ENDPOINT_URL, must look like "
            "https://HOST:PORT; credentials go in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
        )


def _open(location: str, endpoint: str, *, timeout: float, retry_within: float) -> S3Store:
    return S3Store.from_url(
        location,
        # Not every server has the bulk call, which obstore would use even for one blob.
        config={"disable_bulk_delete": True, **({"endpoint": endpoint} if endpoint else {})},
        client_options={
            "connect_timeout": timedelta(seconds=3),
            "timeout": timedelta(seconds=timeout),
            **({"allow_http": True} if endpoint.startswith("http:") else {}),
        },
        retry_config={"max_retries": 2, "retry_timeout": timedelta(seconds=retry_within)},
    )


def _cause(error: Exception) -> str:
    """Of S3's answer only the code and the message: the rest may repeat the request's keys."""
    text, _, details = str(error).partition("\n\nDebug source:")
    said = re.findall(r"<(?:Code|Message)>([^<]*)", text)[:2]
    reasons = said or re.findall(r'(?:message: |InvalidCertificate\(\s*)"?([\w ]+)', details)[-1:]
    summary = re.split("[<\n]", text)[0].rstrip(": ")
    return ": ".join([summary[:400], *(reason[:200] for reason in reasons)])
