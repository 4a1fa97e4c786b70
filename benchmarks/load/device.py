"""One virtual device. It checks in, backs off and transfers as the agent does."""

import asyncio
import base64
import ssl
import time
from collections.abc import Awaitable, Callable

import tenacity

from benchmarks.load.models import Blob, Trainer
from benchmarks.load.wire import Reply, Wire
from emberfl_shared.client.link import UnreachableError, backoff
from emberfl_shared.client.transfers import LARGEST_BULK_PART, LARGEST_PART, part_size
from emberfl_shared.wire.protocol import TUS_CONTENT_TYPE, TUS_VERSION
from emberfl_shared.wire.trust import new_secret

TASK = "load"
_TUS = {"tus-resumable": TUS_VERSION}


class CalledOffError(Exception):
    pass


class LoadDevice:
    def __init__(self, name: str, ports: list[int], tls: ssl.SSLContext, trainer: Trainer) -> None:
        self.name, self.trainer = name, trainer
        self.step_seconds = 0.0  # It takes one step, and checkpoints before it if that takes time.
        self.answered_at, self.checkpoints = 0.0, 0
        self.assignment: dict | None = None
        self._credential = new_secret()
        self._polls, self._transfers = (Wire(ports, tls, self._credential) for _ in range(2))
        self._has_model: str | None = None
        self._in_trouble = True
        self._part_size, self._bytes, self._seconds = LARGEST_PART, 0.0, 0.0

    async def enrol(self, secret: str) -> None:
        body = {
            "join_secret": secret,
            "name": self.name,
            "credential": self._credential,
            "tasks": [TASK],
        }
        _expect(await self._persist(lambda: self._polls.call("POST", "/enrolment", body)), 204)

    async def run(self, *, works: bool = True) -> None:
        work: asyncio.Task | None = None
        try:
            while True:
                orders = await self._persist(self.check_in)
                new = orders.get("assignment")
                if (new and new["id"]) != (self.assignment and self.assignment["id"]):
                    if work and not work.cancel():
                        work.result()
                    work = asyncio.create_task(self._work(new)) if new and works else None
                self.assignment = new
        finally:
            if work:
                work.cancel()
            self._polls.close()
            self._transfers.close()

    async def check_in(self, *, wait: bool = True) -> dict:
        message = {
            "run": "run",
            "tasks": [TASK],
            "telemetry": {"battery_percent": 100 - time.monotonic() // 60 % 50, "on_mains": False},
            "wait_seconds": 3600 if wait and not self._in_trouble else 0,
            "progress": self.assignment and {"assignment": self.assignment["id"]},
        }
        self._in_trouble = True
        wire = self._polls if wait else self._transfers
        reply = _expect(await wire.call("POST", "/device/check-in", message), 200)
        self._in_trouble, self.answered_at = False, time.monotonic()
        return reply.json()

    async def send_checkpoint(self, assignment: dict, blob: Blob, step: int) -> None:
        note = {
            "checkpoint": {"step": step, "sha256": blob.sha256},
            "progress": {"assignment": assignment["id"], "step": step, "saved_step": step},
            "telemetry": {},
        }
        await self._hand_in(assignment, blob, "checkpoint", note)
        self.checkpoints += 1

    async def _work(self, assignment: dict) -> None:
        trainer = self.trainer
        try:
            if assignment["kind"] == "initialize":
                blob = await asyncio.to_thread(trainer.first_model)
                result = {"layout": trainer.layout, "task_version": "1"}
            else:
                blob, result = await self._train(assignment), {"samples": 100, "loss": 1.0}
            await self._hand_in(assignment, blob, "result", result | {"sha256": blob.sha256})
        except CalledOffError:
            pass

    async def _train(self, assignment: dict) -> Blob:
        trainer, model = self.trainer, assignment["model"]

        async def download(base: str | None, *, keep_body: bool) -> bytes:
            query = f"?base={base}" if base in assignment.get("bases", ()) else ""
            path = f"/device/assignments/{assignment['id']}/models/{model}{query}"
            reply = await self._persist(
                lambda: self._transfers.call("GET", path, keep_body=keep_body)
            )
            return _expect(reply, 200).body

        async with trainer.lock:
            if is_first := trainer.held != model:
                packed = await download(trainer.held, keep_body=True)
                await asyncio.to_thread(trainer.train, model, packed)
        if not is_first:
            await download(self._has_model, keep_body=False)
        self._has_model, update = model, trainer.update
        if self.step_seconds:
            await self.send_checkpoint(assignment, Blob.of(update.content[::-1]), 0)
            await asyncio.sleep(self.step_seconds)
        return update

    async def _hand_in(self, assignment: dict, blob: Blob, what: str, message: dict) -> None:
        call, path = self._transfers.call, f"/device/assignments/{assignment['id']}"
        named = f"sha256 {base64.b64encode(blob.sha256.encode()).decode()}"
        creation = {
            "upload-length": str(len(blob.content)),
            "upload-metadata": named + ",checkpoint" * (what == "checkpoint"),
        }

        async def attempt() -> None:
            reply = _expect(await call("POST", f"{path}/uploads", b"", _TUS | creation), 201)
            while (offset := int(reply.headers["upload-offset"])) < len(blob.content):
                place = {"upload-offset": str(offset), "content-type": TUS_CONTENT_TYPE}
                part = memoryview(blob.content)[offset : offset + self._part_size]
                began = time.monotonic()
                reply = _expect(
                    await call("PATCH", f"{path}/uploads/{blob.sha256}", part, _TUS | place), 204
                )
                self._bytes += len(part)
                self._seconds += time.monotonic() - began
                size = part_size(self._bytes / self._seconds)
                self._part_size = min(max(size, LARGEST_PART), LARGEST_BULK_PART)
            _expect(await call("PUT", f"{path}/{what}", message), 200, 204)

        await self._persist(attempt)

    async def _persist(self, attempt: Callable[[], Awaitable]):
        async def call():
            return await attempt()

        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception_type(UnreachableError), wait=backoff
        )
        return await retrying(call)


def _expect(reply: Reply, *statuses: int) -> Reply:
    if reply.status == 410:
        raise CalledOffError
    if reply.status == 409:
        raise UnreachableError("an upload lost its place")
    if reply.status not in statuses:
        raise SystemExit(f"the aggregator answered {reply.status}: {reply.body[:300]!r}")
    return reply
