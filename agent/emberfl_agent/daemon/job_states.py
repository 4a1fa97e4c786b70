"""Keeps each job's lasting state in step with what the aggregator has accepted."""

import asyncio
import logging
from contextlib import suppress
from pathlib import Path

from emberfl_agent.storage.front_store import LIFE_HOURS, drop_stores, stores_in
from emberfl_agent.storage.job_state import JobState
from emberfl_shared.client.link import Link, RefusedError
from emberfl_shared.wire.job_updates import JobStart, JobUpdates
from emberfl_shared.wire.protocol import Assignment

log = logging.getLogger(__name__)

SWEEP_SECONDS = 24 * 3600.0


class JobStates:
    def __init__(self, folder: Path, link: Link, spool: Path, helped: str | None = None) -> None:
        """A helper has one more of these for each device that it has `helped`."""
        self._folder, self._link, self._spool = folder, link, spool
        self._address = f"/device/helped/{helped}" if helped else "/device"
        self._settling, self._due = asyncio.Lock(), asyncio.Event()
        self._latest_job: str | None = None
        for state in self._held():
            with suppress(OSError):
                state.drop_unfinished()

    def folder_of(self, job: str) -> Path:
        return self._folder / job

    async def begin(self, assignment: Assignment) -> JobStart:
        """Call this before an assignment's first try."""
        if self._latest_job not in (None, assignment.job) and stores_in(self._spool):
            self.sweep_soon()  # The job before may be over, and its cache in this one's way.
        self._latest_job = assignment.job
        # The lock makes sure that no answer from before the assignment is acted on after this.
        async with self._settling:
            if not (assignment.local_start or self.folder_of(assignment.job).exists()):
                return JobStart()
            start = assignment.starts_from
            number = max(assignment.round - 1, 0) if start is None else start
            return await self._settle(assignment.job, f"?round={number}")

    def sweep_soon(self) -> None:
        self._due.set()

    async def run(self) -> None:
        """Until it is cancelled. It sees to the jobs that give this device no more work."""
        while True:
            self._due.clear()
            drop_stores(self._spool, LIFE_HOURS)
            for state in self._held():
                try:
                    async with self._settling:
                        if state.staged():
                            await self._settle(state.path.name)
                except (RefusedError, OSError) as error:
                    log.warning("cannot tidy %s: %s", state.path, error)
            for store in stores_in(self._spool):
                try:
                    if (await self._updates(store.name)).over:
                        store.unlink()
                except (RefusedError, OSError) as error:
                    log.warning("cannot tidy %s: %s", store, error)
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._due.wait(), SWEEP_SECONDS)

    def _held(self) -> list[JobState]:
        return [JobState(path) for path in self._folder.glob("*")]

    async def _updates(self, job: str, query: str = "") -> JobUpdates:
        link, path = self._link, f"{self._address}/jobs/{job}/updates{query}"
        return await link.persist(lambda: link.ask("GET", path, None, JobUpdates))

    async def _settle(self, job: str, query: str = "") -> JobStart:
        updates = await self._updates(job, query)
        if (folder := self.folder_of(job)).exists():
            JobState(folder).settle(updates)
        return updates.start
