"""The daemon's two loops: one checks in, the other keeps the work in step with the orders."""

import asyncio
import logging
import secrets
import signal

from pydantic import Field

from emberfl_agent.daemon.device import Device
from emberfl_agent.daemon.errand import Errand
from emberfl_agent.daemon.faults import Faults, this_boot
from emberfl_agent.daemon.link import LONGEST_BACKOFF, Link, RefusedError
from emberfl_agent.daemon.state_file import StateFile
from emberfl_agent.daemon.transfers import Transfers
from emberfl_agent.home import Home, Membership
from emberfl_shared.fields import Message
from emberfl_shared.logs import event
from emberfl_shared.protocol import Assignment, CheckIn, Orders

log = logging.getLogger(__name__)

LEAST_SLACK_SECONDS = 5.0  # beyond the time that a reply may be held, before it counts as lost
CACHED_JOBS = 3
# Lets the reply to a delivery arrive, so that its connection can be used again.
SETTLE_SECONDS = 1.0


class Learned(Message):
    addresses: list[str] = Field(default_factory=list)


def run_agent(home: Home) -> None:
    membership = home.membership()
    with home.lock():
        asyncio.run(_run(home, membership))


async def _run(home: Home, membership: Membership) -> None:
    identity, settings = home.identity(), home.settings()
    learned = StateFile(home.state / "addresses.json", Learned())
    addresses = list(dict.fromkeys([*learned.value.addresses, *membership.addresses]))
    home.spool.drop_unfinished()
    faults = Faults(home.state / "faults.json", this_boot())
    async with Link(membership, addresses, identity.credential) as link:
        device = Device(
            membership.name, identity, settings, home.spool, link, Transfers(link), faults
        )
        agent = Agent(device, learned, membership.addresses)
        for stop in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(stop, agent.stop)
        tasks = ", ".join(settings.tasks) or "no task"
        log.info("%s is up, offering %s", device.name, tasks, extra=event("up"))
        await agent.run()


class Agent:
    def __init__(self, device: Device, learned: StateFile[Learned], joined_at: list[str]) -> None:
        self._device, self._learned, self._joined_at = device, learned, joined_at
        self._run_id = secrets.token_hex(6)
        self._orders: Orders | None = None
        self._wanted: Errand | None = None
        self._changed = asyncio.Event()
        self._stopping = False
        self._models_by_job: dict[str, list[str | None]] = {}

    def stop(self) -> None:
        self._stopping = True
        self._changed.set()

    async def run(self) -> None:
        loops = [asyncio.create_task(self._check_in_loop()), asyncio.create_task(self._work_loop())]
        try:
            done, _ = await asyncio.wait(loops, return_when=asyncio.FIRST_COMPLETED)
            done.pop().result()  # A bug ends the process, for its service manager to restart.
        finally:
            for loop in loops:
                loop.cancel()
            await self._device.supervisor.close()

    async def _check_in_loop(self) -> None:
        device = self._device
        while True:
            device.has_news.clear()
            asking = asyncio.create_task(device.link.persist(self._check_in))
            news = asyncio.create_task(device.has_news.wait())
            try:
                await asyncio.wait([asking, news], return_when=asyncio.FIRST_COMPLETED)
                if asking.done():
                    self._obey(asking.result())
            except RefusedError as refusal:
                log.error("the aggregator refuses this device: %s", refusal, extra=event("barred"))
                self._orders = self._wanted = None
                self._changed.set()
                await asyncio.sleep(LONGEST_BACKOFF)
            finally:
                asking.cancel()
                news.cancel()

    async def _check_in(self) -> Orders:
        device, orders, errand = self._device, self._orders, self._wanted
        wait, patience = 0.0, 6 * LEAST_SLACK_SECONDS
        if orders and not device.link.in_trouble:
            wait = orders.heartbeat_seconds if errand else orders.idle_seconds
        if orders:
            patience = wait + max(2 * orders.heartbeat_seconds, LEAST_SLACK_SECONDS)
        message = CheckIn(
            run=self._run_id,
            tasks=list(device.settings.tasks),
            telemetry=device.telemetry(),
            progress=errand.progress if errand else None,
            error=errand.error if errand else None,
            wait_seconds=wait,
        )
        return await device.link.ask("POST", "/device/check-in", message, Orders, patience)

    def _obey(self, orders: Orders) -> None:
        link = self._device.link
        link.mark_restored()
        link.learn([*orders.addresses, *self._joined_at])
        self._learned.update(addresses=link.addresses)
        self._orders, assignment = orders, orders.assignment
        if assignment and self._wanted and self._wanted.assignment.id == assignment.id:
            self._wanted.refresh(assignment)
        else:
            self._wanted = Errand(self._device, assignment) if assignment else None
        self._changed.set()

    async def _work_loop(self) -> None:
        running: tuple[Errand, asyncio.Task[None]] | None = None
        while True:
            await self._changed.wait()
            self._changed.clear()
            if running and (self._stopping or running[0] is not self._wanted):
                await self._call_off(*running)
                running = None
            if self._stopping:
                return
            if running is None:
                await self._tidy()
                if errand := self._wanted:
                    self._keep_models_for(errand.assignment)
                    running = (errand, asyncio.create_task(errand.run()))
                    running[1].add_done_callback(lambda _: self._changed.set())
            elif running[1].done():
                running[1].result()

    async def _call_off(self, errand: Errand, task: asyncio.Task[None]) -> None:
        may_count = self._orders is not None and errand.assignment.id in self._orders.keep
        if errand.delivering:
            await asyncio.wait([task], timeout=SETTLE_SECONDS)
        unfinished = task.cancel()
        await asyncio.wait([task])
        await errand.wind_down(save=may_count)
        if unfinished:
            errand.log(logging.INFO, "stopped", "set aside" if may_count else "called off")

    async def _tidy(self) -> None:
        if self._orders:
            self._device.spool.keep_work(self._orders.keep)
        if not (self._orders and self._orders.job_running):
            await self._device.supervisor.close()

    def _keep_models_for(self, assignment: Assignment) -> None:
        """Keep this job's models, and the latest ones of a few other jobs."""
        spool, recent = self._device.spool, self._models_by_job
        base = next((b for b in assignment.bases if spool.model_path(b).exists()), None)
        recent.pop(assignment.job, None)
        recent[assignment.job] = [assignment.model, assignment.frozen, base]
        self._models_by_job = dict(list(recent.items())[-CACHED_JOBS:])
        spool.keep_models({sha256 for kept in self._models_by_job.values() for sha256 in kept})
