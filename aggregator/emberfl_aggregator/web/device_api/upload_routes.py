"""Resumable uploads: tus 1.0 with its creation extension."""

import asyncio
import base64
import re
from collections.abc import AsyncIterator
from dataclasses import replace
from typing import Annotated

from fastapi import APIRouter, Depends, Header, HTTPException, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.routing import APIRoute
from starlette.datastructures import MutableHeaders
from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive, Scope, Send

from emberfl_aggregator.service.transfers import uploads
from emberfl_aggregator.web import connections, workers
from emberfl_aggregator.web.callers import CallingDevice, Service
from emberfl_shared.errors import EmberError
from emberfl_shared.fields import SHA256_PATTERN, Name, Sha256
from emberfl_shared.wire.protocol import TUS_CONTENT_TYPE, TUS_VERSION

# The uploads under way share this much memory; larger segments cost fewer syncs.
BUFFER_BYTES, SMALLEST_SEGMENT, LARGEST_SEGMENT = 24 << 20, 128 << 10, 4 << 20
# A device that loses power closes no connection, so a pause is reason to save what has come.
PAUSE_SECONDS = 0.5

ByteCount = Annotated[int, Header(ge=0, lt=2**63)]


class _TusRoute(APIRoute):
    """tus wants its version on every reply, refusals included."""

    async def handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def stamped(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.update({"Tus-Resumable": TUS_VERSION, "Cache-Control": "no-store"})
            await send(message)

        await super().handle(scope, receive, stamped)


class _Body:
    """Read ahead from the start, since uvicorn drops unread bytes when a connection closes."""

    def __init__(self, receive: Receive) -> None:
        self._pending: list[bytes] = []
        self._waiting = self._arrived = 0
        self._ready, self._taken = asyncio.Event(), asyncio.Event()
        self._reader = asyncio.create_task(self._read(receive))
        self._reader.add_done_callback(lambda _: self._ready.set())
        self.saved = asyncio.Event()

    def stop_reading(self) -> None:
        self._reader.cancel()

    async def segments(self) -> AsyncIterator[list[bytes]]:
        """Pieces worth saving. What arrived before a cut or a stall is not lost."""
        while self._pending or not self._reader.done():
            if not self._ready.is_set():
                self._watch_for_pause(-1)
                try:
                    await self._ready.wait()
                finally:
                    self._timer.cancel()
            if segment := self._take():
                yield segment
        if not self._reader.cancelled():
            self._reader.result()

    def _watch_for_pause(self, arrived: int) -> None:
        if self._pending and self._arrived == arrived:
            self._ready.set()
        later = asyncio.get_running_loop().call_later
        self._timer: asyncio.TimerHandle = later(
            PAUSE_SECONDS, self._watch_for_pause, self._arrived
        )

    def _take(self) -> list[bytes]:
        segment, self._pending, self._waiting = self._pending, [], 0
        if not self._reader.done():
            self._ready.clear()
        self._taken.set()
        return segment

    async def _read(self, receive: Receive) -> None:
        while True:
            message = await receive()
            if chunk := message.get("body"):
                self._pending.append(chunk)
                self._waiting += len(chunk)
                self._arrived += len(chunk)
            if not message.get("more_body"):
                return
            share = BUFFER_BYTES // max(len(_arriving), 1)
            if self._waiting >= min(max(share, SMALLEST_SEGMENT), LARGEST_SEGMENT):
                self._ready.set()
                self._taken.clear()
                await self._taken.wait()


router = APIRouter(
    prefix="/device/assignments/{assignment}/uploads", tags=["device"], route_class=_TusRoute
)
_arriving: dict[tuple[str, str], _Body] = {}  # by device and assignment
# Where each device's upload was left here. It spares a query, as `uploads.record` checks again.
_left_at: dict[str, tuple[uploads.Upload, uploads.Position]] = {}


async def _body(request: Request) -> AsyncIterator[_Body]:
    body = _Body(request.receive)
    try:
        yield body
    finally:
        body.stop_reading()


async def _end_earlier_request(device: str, assignment: str) -> None:
    """A device that asks again has given it up. What it brought counts towards the offset."""
    while earlier := _arriving.get((device, assignment)):
        earlier.stop_reading()
        await earlier.saved.wait()


async def _speaks_tus(tus_resumable: Annotated[str, Header()] = "") -> None:
    if tus_resumable != TUS_VERSION:
        raise HTTPException(412, f"send Tus-Resumable: {TUS_VERSION}", {"Tus-Version": TUS_VERSION})


Tus = Annotated[None, Depends(_speaks_tus)]


@router.options("", status_code=204)
def upload_options(_device: CallingDevice, assignment: Name) -> Response:
    return _reply(204, {"Tus-Version": TUS_VERSION, "Tus-Extension": "creation"})


@router.post("", status_code=201)
async def create_upload(
    request: Request,
    aggregator: Service,
    device: CallingDevice,
    _tus: Tus,
    assignment: Name,
    upload_length: ByteCount,
    upload_metadata: Annotated[str, Header()],
) -> Response:
    """The metadata's `sha256` names the upload, so creating it again finds it again."""
    sha256, is_checkpoint = _read_metadata(upload_metadata)
    upload = uploads.Upload(device, assignment, sha256)
    admission = request.app.state.admission
    await _end_earlier_request(device, assignment)
    await admission.admit(device, upload_length)
    if await request.is_disconnected():
        raise ClientDisconnect  # Beginning it would drop what the device has sent since.
    with admission.waiting_for_store():
        known = await workers.brief.run(
            uploads.create, aggregator, upload, upload_length, is_checkpoint=is_checkpoint
        )
    _left_at[device] = upload, known
    return _reply(201, {"Location": f"uploads/{sha256}", "Upload-Offset": str(known.offset)})


@router.head("/{sha256}")
async def upload_offset(
    aggregator: Service, device: CallingDevice, _tus: Tus, assignment: Name, sha256: Sha256
) -> Response:
    upload = uploads.Upload(device, assignment, sha256)
    await _end_earlier_request(device, assignment)
    known = await workers.brief.run(uploads.position, aggregator, upload)
    metadata = f"sha256 {base64.b64encode(sha256.encode()).decode()}"
    headers = {"Upload-Offset": str(known.offset), "Upload-Length": str(known.length)}
    return _reply(200, headers | {"Upload-Metadata": metadata})


@router.patch("/{sha256}", status_code=204)
async def append_to_upload(
    request: Request,
    body: Annotated[_Body, Depends(_body)],  # First, so that it reads while the others wait.
    aggregator: Service,
    device: CallingDevice,
    _tus: Tus,
    assignment: Name,
    sha256: Sha256,
    upload_offset: ByteCount,
) -> Response:
    if request.headers.get("content-type") != TUS_CONTENT_TYPE:
        raise HTTPException(415, f"send Content-Type: {TUS_CONTENT_TYPE}")
    upload = uploads.Upload(device, assignment, sha256)
    await _end_earlier_request(device, assignment)
    _arriving[device, assignment], admission = body, request.app.state.admission
    try:
        last, known = _left_at.pop(device, (None, None))
        has_body = int(request.headers.get("content-length", 0)) > 0
        if not (known and has_body and last == upload and known.offset == upload_offset):
            with admission.waiting_for_store():
                known = await workers.brief.run(uploads.position, aggregator, upload)
        offset, length = known.offset, known.length
        uploads.require_offset(offset, upload_offset)
        async for segment in body.segments():
            uploads.require_room(length, offset + sum(map(len, segment)))
            with admission.waiting_for_store():
                stored = await run_in_threadpool(
                    uploads.store,
                    aggregator,
                    upload,
                    offset,
                    segment,
                    is_checkpoint=known.is_checkpoint,
                )
                await request.app.state.recording.ask(stored)
            admission.has_started(device)
            offset += stored.piece.length
        if offset < length:
            _left_at[device] = upload, replace(known, offset=offset)
    finally:
        del _arriving[device, assignment]
        body.saved.set()
    closing = connections.closing_after(length) if offset == length else {}
    return _reply(204, {"Upload-Offset": str(offset)} | closing)


def _read_metadata(metadata: str) -> tuple[str, bool]:
    """The SHA-256, and whether the key `checkpoint` is there."""
    try:
        pairs = dict(pair.strip().partition(" ")[::2] for pair in metadata.split(","))
        sha256 = base64.b64decode(pairs["sha256"]).decode()
    except (KeyError, ValueError):
        sha256 = ""
    if not re.fullmatch(SHA256_PATTERN, sha256):
        raise EmberError("Upload-Metadata needs `sha256`: the content's hex digest, in base64")
    return sha256, "checkpoint" in pairs


def _reply(status: int, headers: dict[str, str]) -> Response:
    return Response(status_code=status, headers=headers)
