"""Keeps at what the upstream asks for, through faults that may pass."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from functools import partial
from itertools import count
from typing import Generic, TypeVar

from sqlalchemy.exc import DBAPIError

from emberfl_shared.client.link import LONGEST_BACKOFF, RefusedError
from emberfl_shared.errors import EmberError

log = logging.getLogger(__name__)

T = TypeVar("T")

AGAIN_SECONDS = 5.0


class StandingOrder(Generic[T]):
    """One thing at a time, for as long as it is asked for. The one before gets `grace` to end."""

    def __init__(self, do: Callable[[T], Awaitable[None]], grace: float = 0) -> None:
        self._do, self._grace = do, grace
        self._wanted: T | None = None
        self._task: asyncio.Task[None] | None = None

    def follow(self, wanted: T | None) -> None:
        if wanted != self._wanted:
            self._wanted = wanted
            self._task = asyncio.create_task(self._replace(self._task, wanted))

    async def _replace(self, before: "asyncio.Task[None] | None", wanted: T | None) -> None:
        if before:
            try:
                await asyncio.wait([before], timeout=self._grace)
            finally:
                before.cancel()
        if wanted is not None and wanted is self._wanted:
            await until_done(partial(self._do, wanted))
            # An upstream that has come back from a backup asks again in the same words.
            asyncio.get_running_loop().call_later(AGAIN_SECONDS, self._forget, wanted)

    def _forget(self, done: T) -> None:
        if self._wanted is done:
            self._wanted = None


async def until_done(do: Callable[[], Awaitable[None]]) -> None:
    """A full disk or a refusal may pass, and must not stop the rest of the site."""
    for failures in count():
        try:
            await do()
            return
        except (OSError, DBAPIError, EmberError, RefusedError) as error:
            log.warning("the uplink will try again: %s", getattr(error, "orig", error))
        except Exception:
            log.exception("the uplink failed, and will try again")
        await asyncio.sleep(min(2.0 ** min(failures, 10), LONGEST_BACKOFF))
