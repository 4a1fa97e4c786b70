"""Uploads and downloads that go on from where they stopped, and time the link as they do."""

import base64
import os
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from emberfl_shared.client.link import Link, RefusedError, UnreachableError
from emberfl_shared.system.durable import make_folder
from emberfl_shared.wire.protocol import TUS_CONTENT_TYPE, TUS_VERSION

# A part takes about a second, and fits through a proxy that allows bodies of 1 MB.
PART_SECONDS = 1.0
SMALLEST_PART, FIRST_PART, LARGEST_PART = 16_000, 128_000, 1_000_000
# On a link so fast that each part's round trip and syncs would take longer than its bytes, they
# grow further, until one fails.
BULK_SECONDS, LARGEST_BULK_PART = 0.2, 8_000_000
_CHUNK_BYTES = 1 << 18
SYNC_BYTES = 1 << 18  # of a download, at most this much is lost to a power cut on a slow link
SYNC_SECONDS = 0.2
FAST_LINK, FAST_SYNC_SECONDS = 20e6, 1.0  # bytes a second, at which syncing rivals downloading
_MEMORY = 0.9  # the weight that earlier parts keep in the bandwidth
_TUS = {"tus-resumable": TUS_VERSION}


@dataclass(frozen=True)
class _Part:
    """Read as it is sent, since TLS keeps buffers as large as its largest write."""

    file: BinaryIO
    start: int
    end: int

    def __len__(self) -> int:
        return self.end - self.start

    async def __aiter__(self) -> AsyncIterator[bytes]:
        for start in range(self.start, self.end, _CHUNK_BYTES):
            size = min(_CHUNK_BYTES, self.end - start)
            if len(chunk := os.pread(self.file.fileno(), size, start)) < size:
                raise OSError(f"{self.file.name} has shrunk")
            yield chunk


def part_size(bandwidth: float) -> int:
    usual = min(bandwidth * PART_SECONDS, LARGEST_PART)
    return int(max(SMALLEST_PART, usual, bandwidth * BULK_SECONDS))


def is_sync_due(size: int, seconds: float) -> bool:
    """Of a download that has brought `size` bytes since the last sync."""
    is_fast = size > FAST_LINK * seconds
    return size >= SYNC_BYTES and seconds > (FAST_SYNC_SECONDS if is_fast else SYNC_SECONDS)


class Transfers:
    def __init__(self, link: Link) -> None:
        self._link = link
        self.sending = False
        self._bytes = self._seconds = 0.0
        self._part_size, self._largest_part = FIRST_PART, LARGEST_BULK_PART

    @property
    def bandwidth(self) -> float | None:
        """Bytes a second upwards. A link's nominal speed says little, and is 0 on WiFi."""
        return self._bytes / self._seconds if self._seconds else None

    async def upload(
        self, assignment: str, sha256: str, file: BinaryIO, *, is_checkpoint: bool = False
    ) -> None:
        """One attempt. Another, even after a reboot, sends only what the aggregator lacks."""
        path = f"/device/assignments/{assignment}/uploads"
        length = os.fstat(file.fileno()).st_size
        metadata = f"sha256 {base64.b64encode(sha256.encode()).decode()}"
        creation = {
            "upload-length": str(length),
            "upload-metadata": metadata + ",checkpoint" * is_checkpoint,
        }
        offset = await self._offset_after("POST", path, None, creation, expect=201)
        while offset < length:
            end = min(offset + min(self._part_size, self._largest_part), length)
            offset = await self._send_part(f"{path}/{sha256}", _Part(file, offset, end))

    async def download(self, path: str, target: Path) -> None:
        """One attempt, which adds to what an earlier one left. The caller checks the content."""
        partial = target.with_name(f"{target.name}.partial")
        make_folder(target.parent)
        partial.touch(mode=0o600)
        with partial.open("ab") as file:
            try:
                await self._receive(path, file)
            except RefusedError as refusal:
                if refusal.status != 416:  # Nothing was left to send.
                    raise
        partial.replace(target)

    async def _receive(self, path: str, file: BinaryIO) -> None:
        headers = {"range": f"bytes={file.tell()}-"} if file.tell() else {}
        async with self._link.request("GET", path, None, headers, expect=(200, 206)) as reply:
            if reply.headers.get("content-type") != "application/octet-stream":
                raise UnreachableError("a proxy or login page answered a download")
            if reply.status_code == 200:
                file.seek(file.truncate(0))
            synced, synced_at = file.tell(), time.monotonic()
            async for chunk in reply.aiter_raw():
                file.write(chunk)
                file.flush()
                self._link.count(len(chunk))
                if is_sync_due(file.tell() - synced, time.monotonic() - synced_at):
                    os.fsync(file.fileno())
                    synced, synced_at = file.tell(), time.monotonic()

    async def _send_part(self, path: str, part: _Part) -> int:
        headers = {"upload-offset": str(part.start), "content-type": TUS_CONTENT_TYPE}
        began, self.sending = time.monotonic(), True
        try:
            reached = await self._offset_after("PATCH", path, part, headers, expect=204)
        except RefusedError as refusal:
            if refusal.status == 413 and len(part) > SMALLEST_PART:
                self._largest_part = LARGEST_PART if len(part) > LARGEST_PART else len(part) // 2
                return part.start
            if refusal.status in (404, 409):
                raise UnreachableError(f"an upload lost its place: {refusal}") from None
            raise
        except UnreachableError:
            # The link may have slowed, or a proxy may hang up on large bodies.
            self._part_size = max(SMALLEST_PART, min(self._part_size, len(part) // 2))
            if len(part) > LARGEST_PART:
                self._largest_part = LARGEST_PART
            raise
        finally:
            self.sending = False
        self._bytes = self._bytes * _MEMORY + len(part)
        self._seconds = self._seconds * _MEMORY + time.monotonic() - began
        self._part_size = part_size(self._bytes / self._seconds)
        return reached

    async def _offset_after(
        self, method: str, path: str, body: _Part | None, headers: dict[str, str], *, expect: int
    ) -> int:
        async with self._link.request(
            method, path, body, _TUS | headers, expect=(expect,)
        ) as reply:
            await reply.aread()
            offset = reply.headers.get("upload-offset", "")
            if not offset.isdecimal():
                raise UnreachableError("a proxy answered an upload, or dropped its headers")
            return int(offset)
