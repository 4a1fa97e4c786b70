"""Fetches the frozen sets that await this key holder, and sends its answers."""

import asyncio
import hashlib
import itertools
import logging
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

from emberfl_agent.pieces import pieces_of
from emberfl_shared.client.link import Link, RefusedError
from emberfl_shared.errors import EmberError
from emberfl_shared.system.logs import event
from emberfl_shared.wire.masking import PART_BYTES, Answer, FrozenSet, RefusedSetError

log = logging.getLogger(__name__)

SumOfMasks = Callable[[FrozenSet], Iterator[bytes]]
RETRY_SECONDS = 5.0


class KeyHolding:
    def __init__(self, link: Link, sum_of_masks: SumOfMasks) -> None:
        self._link, self._sum_of_masks = link, sum_of_masks
        self._awaiting: list[str] = []
        self._asked, self._done = asyncio.Event(), asyncio.Event()

    async def answer(self, sets: list[str], patience: float) -> None:
        """Waits for the work, since no check-in is held while a set awaits its answer."""
        self._awaiting = list(sets)
        if sets:
            self._done.clear()
            self._asked.set()
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._done.wait(), patience)

    async def run(self) -> None:
        while True:
            await self._asked.wait()
            self._asked.clear()
            if not all([await self._settled(name) for name in self._awaiting]):
                await asyncio.sleep(RETRY_SECONDS)
            self._done.set()

    async def _settled(self, name: str) -> bool:
        try:
            await self._link.persist(partial(self._answer, f"/device/sets/{name}"))
        except (RefusedError, EmberError, OSError) as error:
            if isinstance(error, RefusedError) and error.status in (404, 410):
                return True
            log.error("cannot answer the set %s: %s", name, error, extra=event("unanswered"))
            return False
        return True

    async def _answer(self, path: str) -> None:
        frozen = await self._link.ask("GET", path, None, FrozenSet)
        title, place = f"{frozen.job}, round {frozen.round}", {"job": frozen.job}
        try:
            chunks = await asyncio.to_thread(self._sum_of_masks, frozen)
        except RefusedSetError as error:
            log.error("%s: refused: %s", title, error, extra=event("set_refused", **place))
            answer = Answer(refusal=error.refusal, devices=error.devices)
        else:
            answer = Answer(sha256=await self._send(path, chunks, frozen.parts_held))
            story = f"unmasked the sum of {len(frozen.members)} devices"
            log.info("%s: %s", title, story, extra=event("unmasked", **place))
        await self._link.tell("PUT", f"{path}/answer", answer)

    async def _send(self, path: str, chunks: Iterator[bytes], parts_held: int) -> str:
        digest, parts = hashlib.sha256(), pieces_of(chunks, itertools.repeat(PART_BYTES))
        headers = {"content-type": "application/octet-stream"}
        for number in itertools.count():
            if not (part := await asyncio.to_thread(next, parts, b"")):
                break
            digest.update(part)
            if number >= parts_held:
                address = f"{path}/parts/{number}"
                async with self._link.request("PUT", address, part, headers, expect=(204,)) as sent:
                    await sent.aread()
        return digest.hexdigest()
