"""Downloads that resume from a byte offset, with `Range: bytes=N-`."""

import re
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Annotated

from fastapi import APIRouter, Header, HTTPException
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import StreamingResponse
from starlette.background import BackgroundTask

from emberfl_aggregator.service.devices import code_offers
from emberfl_aggregator.service.jobs import promoted_models
from emberfl_aggregator.service.refusals import BusyError
from emberfl_aggregator.service.transfers import downloads
from emberfl_aggregator.service.transfers.uploads import Upload
from emberfl_aggregator.web import connections, workers
from emberfl_aggregator.web.callers import CallingDevice, Service
from emberfl_aggregator.web.device_api.admission import Admission
from emberfl_aggregator.web.problems import DATABASE_AWAY
from emberfl_shared.fields import Name, Sha256
from emberfl_shared.wire.promotion_parts import PromotionParts

# The downloads under way share this much memory; larger reads cost fewer turns of a thread.
BUFFER_BYTES = 4 << 20
# TLS keeps buffers as large as a write, and gives a closing connection's last one only 30 s.
FEW_DOWNLOADS, WRITE_AMONG_FEW, WRITE_AMONG_MANY = 4, 128 << 10, 32 << 10

ByteRange = Annotated[str, Header(alias="Range")]

router = APIRouter(prefix="/device", tags=["device"])
_leaving: set[Iterator[bytes]] = set()
_admission = Admission()


@router.get("/assignments/{assignment}/models/{sha256}")
async def download_model(
    aggregator: Service,
    device: CallingDevice,
    assignment: Name,
    sha256: Sha256,
    base: Sha256 | None = None,
    byte_range: ByteRange = "",
) -> StreamingResponse:
    """In the codec's format, as a difference from `base` if one is named."""
    stored = await workers.models.run(downloads.model, aggregator, device, assignment, sha256, base)
    return send(stored, byte_range, partial(downloads.count_sent, aggregator, assignment))


@router.get("/assignments/{assignment}/checkpoints/{sha256}")
async def download_checkpoint(
    aggregator: Service,
    device: CallingDevice,
    assignment: Name,
    sha256: Sha256,
    byte_range: ByteRange = "",
) -> StreamingResponse:
    upload = Upload(device, assignment, sha256)
    stored = await workers.checkpoints.run(downloads.checkpoint, aggregator, upload)
    return send(stored, byte_range, partial(downloads.count_sent, aggregator, assignment))


@router.get("/promotions/{sha256}")
async def download_promotion(
    aggregator: Service, device: CallingDevice, sha256: Sha256, byte_range: ByteRange = ""
) -> StreamingResponse:
    """A safetensors file."""
    found = await workers.models.run(promoted_models.model, aggregator, device, sha256)
    return send(found.content, byte_range, partial(promoted_models.count_sent, aggregator, found))


@router.get("/jobs/{job}/promotion")
async def get_promotion_parts(
    aggregator: Service, device: CallingDevice, job: Name
) -> PromotionParts:
    """What this device has to add to the job's promoted model."""
    return await workers.brief.run(promoted_models.parts, aggregator, device, job)


@router.get("/jobs/{job}/promotion/frozen")
async def download_promotion_frozen(
    aggregator: Service, device: CallingDevice, job: Name, byte_range: ByteRange = ""
) -> StreamingResponse:
    """A safetensors file, for a device that neither holds its tensors nor can build them."""
    found = await workers.models.run(promoted_models.frozen, aggregator, device, job)
    return send(found.content, byte_range, partial(promoted_models.count_sent, aggregator, found))


@router.get("/publications/{sha256}")
async def download_task(
    aggregator: Service, device: CallingDevice, sha256: Sha256, byte_range: ByteRange = ""
) -> StreamingResponse:
    """A zip file of a task's code."""
    stored = await workers.brief.run(code_offers.archive, aggregator, device, sha256)
    return send(stored, byte_range, lambda _: None)


def send(
    stored: promoted_models.Content, byte_range: str, count: Callable[[int], None]
) -> StreamingResponse:
    # HTTP lets a server ignore any other form of range.
    wanted = re.fullmatch(r"bytes=([0-9]{1,18})-", byte_range)
    start, length = int(wanted[1]) if wanted else 0, stored.length
    if wanted and start >= length:
        raise HTTPException(
            416, f"there are {length} bytes", {"Content-Range": f"bytes */{length}"}
        )
    headers = {"Accept-Ranges": "bytes", "Content-Length": str(length - start)}
    headers |= connections.closing_after(length - start)
    if wanted:
        headers["Content-Range"] = f"bytes {start}-{length - 1}/{length}"
    sent = 0

    async def counted() -> AsyncIterator[memoryview]:
        nonlocal sent
        await _admission.admit(chunks := stored.stream(start), length - start)
        _leaving.add(chunks)
        try:
            while start + sent < length:
                share = BUFFER_BYTES // max(len(_leaving), 2)
                size = WRITE_AMONG_FEW if len(_leaving) <= FEW_DOWNLOADS else WRITE_AMONG_MANY
                with _admission.waiting_for_store():
                    parts = await run_in_threadpool(_read_ahead, chunks, share, size)
                _admission.has_started(chunks)
                if not parts:
                    break
                while parts:
                    sent += len(parts[0])
                    yield parts.pop(0)
        finally:
            _leaving.discard(chunks)

    async def record() -> None:
        with suppress(BusyError, *DATABASE_AWAY):  # It is only a statistic.
            await workers.brief.run(count, sent)

    return StreamingResponse(
        counted(),
        206 if wanted else 200,
        headers,
        "application/octet-stream",
        BackgroundTask(record),
    )


def _read_ahead(chunks: Iterator[bytes], wanted: int, size: int) -> list[memoryview]:
    parts: list[memoryview] = []
    for chunk in chunks:
        parts += (memoryview(chunk)[at : at + size] for at in range(0, len(chunk), size))
        if (wanted := wanted - len(chunk)) <= 0:
            break
    return parts
