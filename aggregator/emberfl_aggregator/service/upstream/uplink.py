"""A site's thread. It checks in as a device does, and keeps the work in step with the orders."""

import asyncio
import logging
import secrets
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from http import HTTPStatus

from emberfl_aggregator.decisions.sites.mirror import UPLINK
from emberfl_aggregator.service.access import memberships
from emberfl_aggregator.service.access.memberships import Joined
from emberfl_aggregator.service.context import Aggregator
from emberfl_aggregator.service.devices import sites
from emberfl_aggregator.service.upstream import arrivals, following, passing, series, standing
from emberfl_aggregator.service.upstream.assignment_relay import AssignmentRelay
from emberfl_aggregator.service.upstream.context import Site
from emberfl_aggregator.service.upstream.standing_orders import StandingOrder, until_done
from emberfl_aggregator.store.tables import ConstantRow
from emberfl_shared.client.link import LONGEST_BACKOFF, RefusedError, UnreachableError
from emberfl_shared.wire.protocol import CheckIn, Orders, TaskCode, Telemetry
from emberfl_shared.wire.sites import SiteNews

log = logging.getLogger(__name__)

TICK_SECONDS, TICK_SHARE = 0.5, 0.02  # between looks at the site; and at most this share of time
SETTLE_SECONDS = 1.0  # for a delivery's reply, and between answers that say nothing new
LEAST_SLACK_SECONDS = 5.0  # beyond the time that a reply may be held, before it counts as lost
IN_A_LOOP = (
    "the upstreams above this site lead back to it, so it takes no work from them; start the "
    "topmost with --upstream none"
)
_REMEDIES: dict[int, str] = {
    HTTPStatus.UNAUTHORIZED: "; its work is kept, and a new token for --upstream joins it again",
    HTTPStatus.NOT_FOUND: "; it needs emberfl 0.4.0 or later to have sites",
}


class Uplink:
    def __init__(self, site: Site, joined: Joined) -> None:
        self._site, self._joined = site, joined
        self._standing = standing.read(site.aggregator)
        self._orders: Orders | None = None
        self._relay: AssignmentRelay | None = None
        self._work = StandingOrder(AssignmentRelay.run, grace=SETTLE_SECONDS)
        self._promotion = StandingOrder(partial(passing.take_promoted, site))
        self._code = StandingOrder(partial(passing.try_code, site))
        self._base = StandingOrder(partial(passing.send_base, site))
        self._run = ""
        self._run_began_with: object = None
        self._told_capabilities: str | None = None
        self._spent_codes: dict[str, list[str]] = {}
        self._in_a_loop = self._is_name_taken = False
        self._failing_since: float | None = None

    async def run(self) -> None:
        bases = partial(passing.fetch_bases, self._site)
        await asyncio.gather(
            until_done(self._check_ins), until_done(self._ticks), until_done(bases)
        )

    async def _ticks(self) -> None:
        site, wakeups = self._site, self._site.aggregator.wakeups
        while True:
            with wakeups.listen(UPLINK) as waiter:
                await site.call(series.go_on, cut_off=self._is_cut_off())
                site.tick()
                began, now = time.process_time(), await site.call(standing.read)
                if now != self._standing:
                    self._standing = now
                    site.has_news.set()
                took = min(time.process_time() - began, 0.1)
                await waiter.wait(max(TICK_SECONDS, took / TICK_SHARE))

    def _is_cut_off(self) -> bool:
        """A restart above is over sooner."""
        patience = self._site.aggregator.heartbeats.silence_allowed(working=True)
        return bool(self._failing_since and time.monotonic() - self._failing_since > patience)

    async def _check_ins(self) -> None:
        site = self._site
        while True:
            site.has_news.clear()
            began, before = time.monotonic(), self._gist()
            try:
                await site.link.persist(self._exchange)
            except RefusedError as refusal:
                self._failing_since = self._orders = None
                self._obey(None)
                remedy = _REMEDIES.get(refusal.status, "")
                await site.call(_note, trouble=f"the upstream refuses this site: {refusal}{remedy}")
                await asyncio.sleep(min(site.aggregator.heartbeats.idle, LONGEST_BACKOFF))
            if self._gist() == before and time.monotonic() - began < SETTLE_SECONDS:
                with suppress(asyncio.TimeoutError):
                    await asyncio.wait_for(site.has_news.wait(), SETTLE_SECONDS)

    def _gist(self) -> object:
        return self._orders and self._orders.model_dump(exclude={"assignment"})

    async def _exchange(self) -> None:
        try:
            await self._report()
            asking = asyncio.create_task(self._check_in())
            news = asyncio.create_task(self._site.has_news.wait())
            try:
                # A first answer must get through, however much news there is.
                awaited = [asking, news] if self._orders else [asking]
                await asyncio.wait(awaited, return_when=asyncio.FIRST_COMPLETED)
                if asking.done():
                    self._obey(asking.result())
            finally:
                asking.cancel()
                news.cancel()
        except UnreachableError as error:
            self._failing_since, self._orders = self._failing_since or time.monotonic(), None
            if not self._site.link.in_trouble:
                await self._site.call(_note, trouble=f"it cannot be reached: {error}")
            raise

    async def _report(self) -> None:
        site, report = self._site, self._standing.report
        news = await site.link.ask(
            "POST", "/device/site", report, SiteNews, 6 * LEAST_SLACK_SECONDS
        )
        self._failing_since = None
        site.link.mark_restored()
        self._in_a_loop = await site.call(_note_contact, news.chain, site.link.addresses)
        await site.call(following.follow, {name: news.jobs.get(name) for name in report.jobs})
        for name in news.withdrawn:
            await site.call(passing.withdraw, name)
        welcome = await site.call(arrivals.welcome, news.lacked)
        self._is_name_taken = welcome != news.lacked
        self._promotion.follow(None if self._in_a_loop else next(iter(welcome), None))

    async def _check_in(self) -> Orders:
        site, own, orders, relay = self._site, self._standing, self._orders, self._relay
        tasks, members = [] if self._in_a_loop else own.tasks, own.report.members
        # The upstream reads a device's tasks as it starts, and ends its rests after failures.
        if (tasks, own.stalled) != self._run_began_with:
            self._run, self._run_began_with = secrets.token_hex(6), (tasks, own.stalled)
        pause = "site_dark" if tasks and not members.online else None
        wait, patience = 0.0, 6 * LEAST_SLACK_SECONDS
        if orders:
            wait = orders.heartbeat_seconds if relay and not pause else orders.idle_seconds
            patience = wait + max(2 * orders.heartbeat_seconds, LEAST_SLACK_SECONDS)
        digest, bandwidth = own.capabilities.digest(), site.transfers.bandwidth
        awaited = [p for p in (orders.promotions if orders else ()) if p not in own.shelf.held]
        shelf_error = "name_taken" if self._is_name_taken else own.shelf.error
        message = CheckIn(
            run=self._run,
            tasks=tasks,
            capabilities=None if digest == self._told_capabilities else own.capabilities,
            capabilities_digest=digest,
            task_codes={task: self._unspent(task, code) for task, code in own.task_codes.items()},
            telemetry=Telemetry(bandwidth=bandwidth and round(bandwidth)),
            progress=relay.progress if relay else None,
            pause=pause,
            shelf=own.shelf.model_copy(update={"awaited": awaited, "error": shelf_error}),
            sending_base=orders.send_base if orders else None,
            trying=orders.code.id if orders and orders.code else None,
            wait_seconds=wait,
        )
        answer = await site.link.ask("POST", "/device/check-in", message, Orders, patience)
        self._told_capabilities = None if answer.send_capabilities else digest
        return answer

    def _unspent(self, task: str, code: TaskCode) -> TaskCode:
        """Its devices drop earlier code when the jobs here no longer need it."""
        spent = self._spent_codes.get(task, ())
        return code.model_copy(update={"kept": tuple(m for m in code.kept if m not in spent)})

    def _obey(self, orders: Orders | None) -> None:
        site, self._orders = self._site, orders
        wanted = None if self._in_a_loop else orders
        work = wanted.assignment if wanted else None
        if orders:
            site.link.learn([*orders.addresses, *self._joined.addresses])
            for task, marks in orders.spent_codes.items():
                self._spent_codes[task] = [*self._spent_codes.get(task, ()), *marks]
        if not (work and self._relay and self._relay.work.id == work.id):
            self._relay = AssignmentRelay(site, work) if work else None
        self._work.follow(self._relay)
        self._code.follow(wanted.code if wanted else None)
        self._base.follow(wanted.send_base if wanted else None)


def _note_contact(aggregator: Aggregator, chain: list[str], addresses: list[str]) -> bool:
    """Whether this site is in a loop. It then names no chain, which would grow with each turn."""
    with aggregator.database.read() as session:
        is_loop = memberships.own_id(session) in chain
    found = {"chain": [] if is_loop else chain, "reached_at": aggregator.clock()}
    _note(aggregator, IN_A_LOOP if is_loop else None, list(addresses), **found)
    return is_loop


def _note(
    aggregator: Aggregator,
    /,
    trouble: str | None,
    addresses: list[str] | None = None,
    **found: object,
) -> None:
    with aggregator.transaction() as tx:
        before, joined = sites.contact(tx.session), memberships.read(tx.session, sites.UPSTREAM)
        contact = before.model_copy(update={"trouble": trouble, **found})
        tx.session.merge(ConstantRow(name=sites.CONTACT, value=contact.model_dump_json()))
        if joined and addresses and addresses != joined.addresses:
            moved = joined.model_copy(update={"addresses": addresses})
            memberships.save(tx.session, sites.UPSTREAM, moved)
        if trouble != before.trouble:
            tx.tell("notice", f"uplink: {trouble or 'the upstream is reached again'}")


async def _run(aggregator: Aggregator, joined: Joined, stopping: asyncio.Event) -> None:
    with ThreadPoolExecutor(1, "site") as worker:
        async with joined.link() as link:
            task = asyncio.create_task(Uplink(Site(aggregator, link, worker), joined).run())
            await stopping.wait()
            for other in asyncio.all_tasks() - {asyncio.current_task()}:
                other.cancel()
            await asyncio.wait([task])


@contextmanager
def running(aggregator: Aggregator) -> Iterator[None]:
    """Does nothing unless this aggregator has joined an upstream."""
    with aggregator.database.read() as session:
        joined = memberships.read(session, sites.UPSTREAM)
    if joined is None:
        yield
        return
    log.info("this is the site %s of the upstream at %s", joined.name, joined.addresses[0])
    loop, stopping = asyncio.new_event_loop(), asyncio.Event()
    main = _run(aggregator, joined, stopping)
    thread = threading.Thread(target=loop.run_until_complete, args=[main], name="uplink")
    thread.start()
    try:
        yield
    finally:
        loop.call_soon_threadsafe(stopping.set)
        thread.join()
        loop.close()
