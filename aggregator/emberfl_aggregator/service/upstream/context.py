"""The parts of the uplink that outlive any one assignment."""

import asyncio
import tempfile
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import BinaryIO, Concatenate, ParamSpec, TypeVar

from emberfl_aggregator.service.context import Aggregator
from emberfl_shared.client.link import Link
from emberfl_shared.client.transfers import Transfers
from emberfl_shared.system.durable import make_folder

P = ParamSpec("P")
T = TypeVar("T")


class Site:
    def __init__(self, aggregator: Aggregator, link: Link, worker: ThreadPoolExecutor) -> None:
        self.aggregator, self.link, self.transfers = aggregator, link, Transfers(link)
        self.has_news = asyncio.Event()  # cuts a held check-in short
        self._worker, self._ticked = worker, asyncio.Event()

    async def call(
        self, step: Callable[Concatenate[Aggregator, P], T], /, *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """On one thread, so that a step that is called off ends before the next begins."""
        bound = partial(step, self.aggregator, *args, **kwargs)
        return await asyncio.get_running_loop().run_in_executor(self._worker, bound)

    def tick(self) -> None:
        self._ticked.set()
        self._ticked = asyncio.Event()

    async def next_tick(self) -> None:
        """Soon after a local round has closed, and otherwise about twice a second."""
        await self._ticked.wait()

    def scratch(self) -> BinaryIO:
        return tempfile.TemporaryFile(dir=self.aggregator.state)  # /tmp may be in memory.

    @asynccontextmanager
    async def download(self, purpose: str, path: str, name: str) -> AsyncIterator[Path]:
        """It resumes after a cut. Each `purpose` has one at a time, so nothing piles up."""
        target = self.aggregator.state / "downloads" / purpose / name
        make_folder(target.parent)
        for other in target.parent.iterdir():
            if other.name.removesuffix(".partial") != name:
                other.unlink()
        if not target.exists():
            await self.link.persist(lambda: self.transfers.download(path, target))
        try:
            yield target
        finally:
            target.unlink(missing_ok=True)
