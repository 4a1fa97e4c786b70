"""Resumable uploads: tus 1.0 with its creation extension."""

import asyncio
import base64
import re
from collections.abc import AsyncIterator
from typing import Annotated

from fastapi import APIRouter, Depends, Header, HTTPException, Request, Response
from fastapi.concurrency import run_in_threadpool

from emberfl_aggregator.api.callers import Device, Service
from emberfl_aggregator.service import uploads
from emberfl_aggregator.service.refusals import TooLargeError
from emberfl_shared.errors import EmberError
from emberfl_shared.fields import SHA256_PATTERN, Name, Sha256
from emberfl_shared.protocol import TUS_CONTENT_TYPE, TUS_VERSION

SEGMENT_BYTES = 1 << 20
# A device that loses power closes no connection, so a pause is reason to save what has come.
PAUSE_SECONDS = 1.0
STALL_SECONDS = 120.0

_TUS = {"Tus-Resumable": TUS_VERSION, "Cache-Control": "no-store"}
ByteCount = Annotated[int, Header(ge=0, lt=2**63)]

router = APIRouter(prefix="/device/assignments/{assignment}/uploads", tags=["device"])


async def _speaks_tus(tus_resumable: Annotated[str, Header()] = "") -> None:
    if tus_resumable != TUS_VERSION:
        raise HTTPException(412, f"send Tus-Resumable: {TUS_VERSION}", {"Tus-Version": TUS_VERSION})


Tus = Annotated[None, Depends(_speaks_tus)]


@router.options("", status_code=204)
def upload_options(_device: Device, assignment: Name) -> Response:
    return _reply(204, {"Tus-Version": TUS_VERSION, "Tus-Extension": "creation"})


@router.post("", status_code=201)
def create_upload(
    aggregator: Service,
    device: Device,
    _tus: Tus,
    assignment: Name,
    upload_length: ByteCount,
    upload_metadata: Annotated[str, Header()],
) -> Response:
    """The metadata's `sha256` names the upload, so creating it again finds it again."""
    upload = uploads.Upload(device, assignment, _sha256_in(upload_metadata))
    offset = uploads.create(aggregator, upload, upload_length)
    return _reply(201, {"Location": f"uploads/{upload.sha256}", "Upload-Offset": str(offset)})


@router.head("/{sha256}")
def upload_offset(
    aggregator: Service, device: Device, _tus: Tus, assignment: Name, sha256: Sha256
) -> Response:
    offset, length = uploads.position(aggregator, uploads.Upload(device, assignment, sha256))
    return _reply(200, {"Upload-Offset": str(offset), "Upload-Length": str(length)})


@router.patch("/{sha256}", status_code=204)
async def append_to_upload(
    request: Request,
    aggregator: Service,
    device: Device,
    _tus: Tus,
    assignment: Name,
    sha256: Sha256,
    upload_offset: ByteCount,
) -> Response:
    if request.headers.get("content-type") != TUS_CONTENT_TYPE:
        raise HTTPException(415, f"send Content-Type: {TUS_CONTENT_TYPE}")
    upload = uploads.Upload(device, assignment, sha256)
    offset, length = await run_in_threadpool(uploads.position, aggregator, upload)
    uploads.require_offset(offset, upload_offset)
    async for segment in _segments(request):
        if offset + len(segment) > length:
            raise TooLargeError(f"the body runs past the upload's length of {length}")
        await run_in_threadpool(uploads.append, aggregator, upload, offset, segment)
        offset += len(segment)
    return _reply(204, {"Upload-Offset": str(offset)})


async def _segments(request: Request) -> AsyncIterator[bytes]:
    """The body in pieces worth saving. What arrived before a cut or a stall is not lost."""
    pending: list[bytes] = []
    more = True
    while more:
        try:
            patience = PAUSE_SECONDS if pending else STALL_SECONDS
            message = await asyncio.wait_for(request.receive(), patience)
        except asyncio.TimeoutError:
            if not pending:
                raise HTTPException(408, "the upload stalled") from None
        else:
            more = message.get("more_body", False)
            if body := message.get("body"):
                pending.append(body)
            if more and sum(map(len, pending)) < SEGMENT_BYTES:
                continue
        if pending:
            yield b"".join(pending)
            pending = []


def _sha256_in(metadata: str) -> str:
    try:
        pairs = dict(pair.strip().partition(" ")[::2] for pair in metadata.split(","))
        sha256 = base64.b64decode(pairs["sha256"]).decode()
    except (KeyError, ValueError):
        sha256 = ""
    if not re.fullmatch(SHA256_PATTERN, sha256):
        raise EmberError("Upload-Metadata needs `sha256`: the content's hex digest, in base64")
    return sha256


def _reply(status: int, headers: dict[str, str]) -> Response:
    return Response(status_code=status, headers=_TUS | headers)
