"""A site in this process, whose uplink is taken one exchange at a time.

Each of its scripted devices adds 1 to a place of its own in the model, so a job's model shows how
often, and with what weight, each one's work has counted.
"""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx

from emberfl_aggregator.service.access import memberships
from emberfl_aggregator.service.devices.sites import UPSTREAM
from emberfl_aggregator.service.upstream import series
from emberfl_aggregator.service.upstream.assignment_relay import AssignmentRelay
from emberfl_aggregator.service.upstream.context import Site
from emberfl_aggregator.service.upstream.uplink import Uplink
from emberfl_shared.client.link import Link
from emberfl_shared.wire.trust import Trust, new_secret
from tests.support.scripted import Scripted, ok, weights

ADDRESS = "https://localhost"
PLACES = "abcd"


class IdleError(Exception):
    """The site waits for devices that have nothing to give."""


class _NoTls(Trust):
    def ssl_context(self):
        return None


def work(device, samples=1, **result):
    """Whether it had an assignment."""
    if not (assignment := device.assignment()):
        return False
    if assignment.kind == "initialize":
        ok(device.initialize(weights(), {}))
    elif assignment.kind == "train":
        model = {name: tensor.copy() for name, tensor in device.base(assignment).items()}
        model["w"][PLACES.index(device.name)] += 1
        ok(device.deliver(model, samples, **result))
    else:
        ok(device.put(assignment, "result", **result))
    return True


class ScriptedSite(Scripted):
    def __init__(self, state, upstream=None, name="north"):
        super().__init__(state)
        self.name, self.work, self.around = name, work, lambda request, send: send()
        if upstream:
            ok(self.enrol_at(upstream))

    def enrol_at(self, upstream):
        self.upstream, self.credential = upstream, new_secret()
        known = {"name": self.name, "credential": self.credential}
        self.joined = memberships.Joined(
            ca=None, server_name=None, addresses=[ADDRESS], token_sha256="", **known
        )
        with self.aggregator.database.write() as session:
            own = {"site": memberships.own_id(session), "tasks": []}
            memberships.save(session, UPSTREAM, self.joined)
        body = known | own | {"join_secret": upstream.token().secret}
        return upstream.http.post("/enrolment", json=body)

    def visit(self, *, working=True):
        """Reports and checks in, and sees any assignment through. Returns the orders."""
        with ThreadPoolExecutor(1) as worker:
            return asyncio.run(self._visit(worker, working))

    def local_round(self, *, cut_off=False):
        """Whether any device had work."""
        series.go_on(self.aggregator, cut_off=cut_off)
        had_work = [self.work(device) for device in self.devices]
        self.settle()
        return any(had_work)

    async def _visit(self, worker, working):
        link = Link(_NoTls(ca=None, server_name=None), [ADDRESS], self.credential)
        headers = {"authorization": f"Bearer {self.credential}"}
        transport = httpx.MockTransport(lambda it: self.around(it, lambda: self._send(it)))
        link._clients[ADDRESS] = httpx.AsyncClient(transport=transport, headers=headers)
        site = Site(self.aggregator, link, worker)
        site.next_tick = self._tick
        uplink = Uplink(site, self.joined)
        await uplink._report()
        await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()})
        orders = await uplink._check_in()
        if orders.assignment and working and not uplink._in_a_loop:
            with suppress(IdleError):
                await AssignmentRelay(site, orders.assignment).run()
        self.upstream.settle()
        return orders

    async def _tick(self):
        if not await asyncio.to_thread(self.local_round):
            raise IdleError

    def _send(self, request):
        reply = self.upstream.http.request(
            request.method, str(request.url), headers=dict(request.headers), content=request.content
        )
        stream = httpx.ByteStream(reply.content)
        return httpx.Response(reply.status_code, headers=reply.headers, stream=stream)
