"""The daemon's two main loops: one checks in, the other keeps the work in step with the orders."""

import asyncio
import logging
import os
import secrets
import signal
from http import HTTPStatus

from pydantic import Field

from emberfl_agent import status
from emberfl_agent.daemon.capabilities import Reporter
from emberfl_agent.daemon.context import DaemonContext
from emberfl_agent.daemon.fault_counts import Faults, this_boot
from emberfl_agent.daemon.job_states import JobStates
from emberfl_agent.daemon.key_holding import KeyHolding, SumOfMasks
from emberfl_agent.daemon.leftovers import Leftovers
from emberfl_agent.daemon.net.newer_orders import ReceivedOrders
from emberfl_agent.daemon.power.energy import RESTING, Activity
from emberfl_agent.daemon.power.watch import PowerWatch
from emberfl_agent.daemon.work.assignment_runner import AssignmentRunner
from emberfl_agent.daemon.work.bases import BaseSender
from emberfl_agent.daemon.work.code_updates import CodeUpdates
from emberfl_agent.daemon.work.gpu_probe import keep_probing
from emberfl_agent.daemon.work.promotions import Promotions
from emberfl_agent.daemon.work.splitting import Splitting
from emberfl_agent.storage.home import CACHE_VARIABLE, Home
from emberfl_agent.storage.model_files import ModelFiles
from emberfl_agent.storage.mounts import is_in_memory
from emberfl_agent.storage.published_tasks import PublishedTasks
from emberfl_agent.storage.state_file import StateFile
from emberfl_agent.system import hardware
from emberfl_shared.client.joining import Membership
from emberfl_shared.client.link import LONGEST_BACKOFF, Link, RefusedError
from emberfl_shared.client.transfers import Transfers
from emberfl_shared.fields import Message
from emberfl_shared.system.logs import event
from emberfl_shared.system.service_manager import keep_notified
from emberfl_shared.wire.protocol import Assignment, CheckIn, Failure, Orders, Progress
from emberfl_shared.wire.troubles import ERROR_MEANINGS

log = logging.getLogger(__name__)

LEAST_SLACK_SECONDS = 5.0  # beyond the time that a reply may be held, before it counts as lost
CACHED_JOBS = 3
# Lets the reply to a delivery arrive, so that its connection can be used again.
SETTLE_SECONDS = 1.0


class Learned(Message):
    addresses: list[str] = Field(default_factory=list)


def run_agent(home: Home, sum_of_masks: SumOfMasks) -> None:
    membership = home.membership()
    os.environ[CACHE_VARIABLE] = str(home.cache)  # for the trainer's tasks
    with home.lock():
        asyncio.run(_run(home, membership, sum_of_masks))


async def _run(home: Home, membership: Membership, sum_of_masks: SumOfMasks) -> None:
    identity, settings = home.identity(), home.settings()
    learned = StateFile(home.state / "addresses.json", Learned())
    addresses = list(dict.fromkeys([*learned.value.addresses, *membership.addresses]))
    home.spool.drop_unfinished()
    faults = Faults(home.state / "faults.json", this_boot())
    power = PowerWatch(settings, home.state, faults.counters().brown_outs)
    await power.look(lambda: None)  # so that the first check-in can already decline
    async with Link(membership, addresses, identity.credential) as link:
        link.on_bytes = power.count_bytes
        device = DaemonContext(
            membership.name,
            identity,
            settings,
            home.spool,
            link,
            Transfers(link),
            faults,
            power,
            JobStates(home.job_states, link, home.spool.path),
            PublishedTasks(home.published, settings.trusted_keys),
            ledger=None if is_in_memory(home.ledger) else home.ledger,
        )
        agent = Agent(device, home, learned, membership.addresses, KeyHolding(link, sum_of_masks))
        for stop in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(stop, agent.stop)
        offers = [*settings.tasks, *["to hold keys"] * home.key_holder.exists()]
        offers += (f"to help {name}" for name in settings.helps)
        tasks = ", ".join(offers) or "no task"
        log.info("%s is up, offering %s", device.name, tasks, extra=event("up"))
        await agent.run()


class Agent:
    def __init__(
        self,
        device: DaemonContext,
        home: Home,
        learned: StateFile[Learned],
        joined_at: list[str],
        key_holding: KeyHolding,
    ) -> None:
        self._device, self._learned, self._joined_at = device, learned, joined_at
        self._home, self._key_holding = home, key_holding
        self._promotions = Promotions(device, ModelFiles(home.models, home.path))
        self._base_sender = BaseSender(device)
        self._leftovers = Leftovers(device, home.state)
        self._splitting = Splitting(device)
        self._run_id = secrets.token_hex(6)
        self._orders: Orders | None = None
        self._wanted: AssignmentRunner | None = None
        self._runners: dict[str, AssignmentRunner] = {}  # also those that have made way for another
        self._reporter = Reporter(device.settings.tasks, home.job_states, device.published)
        self._changed = asyncio.Event()
        self._code = CodeUpdates(device, home.state, self._changed.set)
        self._stopping = False
        self._refusal: str | None = None
        self._models_by_job: dict[str, list[str | None]] = {}
        device.power.on_change = self._pauses_changed

    def stop(self) -> None:
        self._stopping = True
        self._changed.set()

    async def run(self) -> None:
        loops = [asyncio.create_task(self._check_in_loop()), asyncio.create_task(self._work_loop())]
        loops.append(asyncio.create_task(keep_notified()))
        loops.append(asyncio.create_task(self._device.power.run(self._in_a_job, self._activity)))
        loops.append(asyncio.create_task(self._promotions.run()))
        loops.append(asyncio.create_task(self._device.job_states.run()))
        loops.append(asyncio.create_task(self._base_sender.run()))
        loops.append(asyncio.create_task(self._leftovers.run()))
        loops.append(asyncio.create_task(self._key_holding.run()))
        loops.append(asyncio.create_task(self._code.run()))
        loops.append(asyncio.create_task(keep_probing(self._device, self._is_idle)))
        loops.append(asyncio.create_task(status.serve(self._home.state, self._status)))
        try:
            done, _ = await asyncio.wait(loops, return_when=asyncio.FIRST_COMPLETED)
            done.pop().result()  # A bug ends the process, for its service manager to restart.
        finally:
            for loop in loops:
                loop.cancel()
            if data_use := self._device.power.data_use:
                data_use.save()
            await self._device.supervisor.close()

    def _pauses_changed(self) -> None:
        self._changed.set()
        self._device.has_news.set()
        self._promotions.reconsider()
        self._code.reconsider()

    def _in_a_job(self) -> bool:
        return bool(self._orders and self._orders.job_running and not self._device.power.pause)

    def _is_idle(self) -> bool:
        return not (self._wanted or self._in_a_job() or self._device.power.pause)

    def _activity(self) -> Activity | None:
        runner = self._wanted
        doing = Activity(bool(runner and runner.training), self._device.transfers.sending)
        transferring = self._promotions.installed.awaited or self._base_sender.request
        preparing = ((runner or self._code.offer) and not self._device.power.pause) or transferring
        return None if doing == RESTING and preparing else doing

    def _status(self) -> status.Status:
        device, runner, power = self._device, self._wanted, self._device.power
        return status.Status(
            name=device.name,
            running=True,
            tasks=list(device.settings.tasks),
            holds_keys=self._home.key_holder.exists(),
            split=self._splitting.roles,
            task_codes=self._code.codes,
            models=self._promotions.installed.held,
            aggregator=device.link.addresses[0],
            link_trouble=self._refusal or device.link.trouble,
            pauses=power.pauses,
            work=runner and status.WorkStatus.of(runner.assignment, runner.progress, runner.error),
            telemetry=device.telemetry(),
            processor_detail=device.supervisor.gpu.detail,
            memory_limit=hardware.memory_limit(),
            concerns=device.concerns,
            sensors={name: report.detail for name, report in power.reports.items()},
            bytes_today=power.data_use.today() if power.data_use else None,
        )

    async def _check_in_loop(self) -> None:
        device = self._device
        while True:
            device.has_news.clear()
            asking = asyncio.create_task(device.link.persist(self._check_in))
            news = asyncio.create_task(device.has_news.wait())
            try:
                await asyncio.wait([asking, news], return_when=asyncio.FIRST_COMPLETED)
                if asking.done():
                    self._obey(orders := asking.result())
                    await self._key_holding.answer(orders.sets, orders.heartbeat_seconds)
            except RefusedError as refusal:
                log.error("the aggregator refuses this device: %s", refusal, extra=event("barred"))
                self._refusal = f"refused: {refusal}"
                # One that merely cannot read a check-in, being older, has called nothing off.
                if refusal.status != HTTPStatus.UNPROCESSABLE_ENTITY:
                    self._orders = self._wanted = None
                    self._changed.set()
                await asyncio.sleep(LONGEST_BACKOFF)
            finally:
                asking.cancel()
                news.cancel()

    async def _check_in(self) -> Orders:
        device, orders, runner = self._device, self._orders, self._wanted
        wait, patience = 0.0, 6 * LEAST_SLACK_SECONDS
        if orders and not device.link.in_trouble:
            working = runner and not device.power.pause
            wait = orders.heartbeat_seconds if working else orders.idle_seconds
        if orders:
            patience = wait + max(2 * orders.heartbeat_seconds, LEAST_SLACK_SECONDS)
        if device.link.in_trouble:  # The aggregator may be coming back from a backup.
            self._promotions.retell()
        progress, error = (runner.progress, runner.error) if runner else (None, None)
        if other := self._other_work():  # The aggregator hands out the one that a device names.
            begun = self._runners.get(other)
            progress, error, wait = begun.progress if begun else Progress(assignment=other), None, 0
        capabilities = self._reporter.current()
        message = CheckIn(
            run=self._run_id,
            tasks=list(device.settings.tasks),
            capabilities=capabilities if self._reporter.is_news(capabilities) else None,
            capabilities_digest=capabilities.digest(),
            task_codes=self._code.codes,
            telemetry=device.telemetry(),
            progress=progress,
            error=error,
            pause=device.power.pause,
            shelf=self._promotions.news(),
            sending_base=self._base_sender.request,
            trying=self._code.offer.id if self._code.offer else None,
            split=self._splitting.roles,
            wait_seconds=wait,
        )
        answer = await device.link.ask(
            "POST", "/device/check-in", message, ReceivedOrders, patience
        )
        self._reporter.hear(capabilities, asked_again=answer.send_capabilities)
        self._promotions.hear(message.shelf, answer.promotions)
        await self._promotions.remove(answer.withdrawn)
        if runner and other:
            runner.asked_instead.add(other)
        if answer.unknown_work:
            await self._decline(answer.unknown_work, answer.heartbeat_seconds)
        return answer

    async def _decline(self, assignment: str, heartbeat: float) -> None:
        """An aggregator gives out such work only while it is mistaken about this agent."""
        log.error("declined: %s", ERROR_MEANINGS["needs_upgrade"], extra=event("declined"))
        path = f"/device/assignments/{assignment}/failure"
        try:
            await self._device.link.tell("PUT", path, Failure(error="needs_upgrade"))
        except RefusedError:
            await asyncio.sleep(heartbeat)  # The next reply may bring it again, and at once.

    def _other_work(self) -> str | None:
        """An assignment to get on with while the one in hand is backing off."""
        if not (self._orders and self._wanted and self._wanted.backing_off):
            return None
        waiting = {name for name, runner in self._runners.items() if runner.backing_off}
        passed = waiting | self._wanted.asked_instead
        others = [name for name in self._orders.keep if name not in passed]
        # One that is yet to be tried goes before those that have failed.
        return min(others, key=lambda name: name in self._runners, default=None)

    def _obey(self, orders: Orders) -> None:
        link = self._device.link
        link.mark_restored()
        self._refusal = None
        self._device.power.keep_pace(orders.heartbeat_seconds)
        link.learn([*orders.addresses, *self._joined_at])
        self._learned.update(addresses=link.addresses)
        self._base_sender.hear(orders.send_base)
        self._leftovers.hear(orders)
        self._code.hear(orders)
        if self._orders and self._orders.job_running and not orders.job_running:
            self._device.job_states.sweep_soon()
        self._orders, assignment = orders, orders.assignment
        self._runners = {name: e for name, e in self._runners.items() if name in orders.keep}
        self._wanted = None
        if assignment:
            known = self._runners.get(assignment.id)
            self._wanted = self._splitting.runner_for(assignment, orders, known)
            self._wanted.refresh(assignment)
            self._runners[assignment.id] = self._wanted
        self._changed.set()

    async def _work_loop(self) -> None:
        running: tuple[AssignmentRunner, asyncio.Task[None]] | None = None
        while True:
            await self._changed.wait()
            self._changed.clear()
            if running and self._must_yield(running[0]):
                await self._call_off(*running)
                running = None
            if self._stopping:
                return
            if running is None and self._code.wants_turn:
                self._code.turn.set()
            elif running is None:
                await self._tidy()
                if runner := self._allowed():
                    self._keep_models_for(runner.assignment)
                    running = (runner, asyncio.create_task(runner.run()))
                    running[1].add_done_callback(lambda _: self._changed.set())
            elif running[1].done():
                running[1].result()

    def _must_yield(self, runner: AssignmentRunner) -> bool:
        """Work that keeps failing makes way for a trial of new code, which may be its cure."""
        for_trial = self._code.wants_turn and runner.backing_off
        return self._stopping or for_trial or runner is not self._allowed()

    def _allowed(self) -> AssignmentRunner | None:
        return None if self._device.power.pause else self._wanted

    async def _call_off(self, runner: AssignmentRunner, task: asyncio.Task[None]) -> None:
        may_count = self._orders is not None and runner.assignment.id in self._orders.keep
        if runner.delivering:
            await asyncio.wait([task], timeout=SETTLE_SECONDS)
        unfinished = task.cancel()
        await asyncio.wait([task])
        await runner.wind_down(save=may_count)
        if unfinished:
            runner.log(logging.INFO, "stopped", "set aside" if may_count else "called off")

    async def _tidy(self) -> None:
        if self._orders:
            self._device.spool.keep_work(self._orders.keep)
        if self._orders or self._refusal:  # A revoked helper keeps nothing.
            self._splitting.tidy(self._orders.splits if self._orders else {})
        if not self._in_a_job():
            await self._device.supervisor.close()

    def _keep_models_for(self, assignment: Assignment) -> None:
        """Keep this job's models, and the latest ones of a few other jobs."""
        spool, recent = self._device.spool, self._models_by_job
        base = next(iter(spool.bases_for(assignment)), None)
        spool.mark_model(assignment)
        recent.pop(assignment.job, None)
        own = [assignment.model, assignment.frozen, assignment.local_start, base]
        recent[assignment.job] = [*own, assignment.rival.model if assignment.rival else None]
        self._models_by_job = dict(list(recent.items())[-CACHED_JOBS:])
        spool.keep_models({sha256 for kept in self._models_by_job.values() for sha256 in kept})
