"""The agent's `Link` and `Transfers`, and plain tus, against a real aggregator process."""

import asyncio
import base64
import hashlib
import itertools
import random
import ssl
from contextlib import contextmanager
from functools import partial

import httpx
import pytest

from emberfl_shared.client import transfers
from emberfl_shared.client.link import Link, RefusedError, UnreachableError
from emberfl_shared.client.transfers import Transfers, is_sync_due, part_size
from emberfl_shared.wire.protocol import (
    TUS_CONTENT_TYPE,
    CheckIn,
    CheckpointNote,
    Enrolment,
    Orders,
    Plan,
    Progress,
    RemoteCheckpoint,
    Result,
    Telemetry,
)
from emberfl_shared.wire.trust import JoinToken, new_secret
from tests.support.fleet import Fleet, wait_for
from tests.support.proxies import Proxy, Relay

MB = 1_000_000
RESENT_AT_MOST = 300_000
TUS = {"tus-resumable": "1.0.0"}
_numbers = itertools.count()


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with Fleet(tmp_path_factory.mktemp("transfers"), heartbeat=10) as running:
        yield running


class Caller:
    """A device with an assignment, behind a relay. Its checkpoints are random bytes."""

    def __init__(self, fleet, relay, folder):
        self.relay, self.folder = relay, folder
        self.name, self.credential = f"device-{next(_numbers)}", new_secret()
        self.trust = fleet.client.profile
        self.secret = JoinToken.decode(fleet.token()).secret
        self.run(self._enrol)
        fleet.submit(self.name, task=self.name, devices_per_round=1)
        self.assignment = self.run(self.check_in).assignment.id
        self.path = f"/device/assignments/{self.assignment}"
        self.target = folder / "downloaded"

    def run(self, scenario):
        async def linked():
            async with Link(self.trust, [self.relay.url], self.credential) as self.link:
                self.transfers = Transfers(self.link)
                return await asyncio.wait_for(scenario(), 240)

        return asyncio.run(linked())

    def make(self, length):
        self.content = random.Random(length).randbytes(length)
        self.sha256 = hashlib.sha256(self.content).hexdigest()
        (self.folder / "checkpoint").write_bytes(self.content)

    async def check_in(self, patience=90):
        message = CheckIn(run="run", tasks=[self.name], telemetry=Telemetry())
        return await self.link.ask("POST", "/device/check-in", message, Orders, patience)

    async def upload_once(self):
        with (self.folder / "checkpoint").open("rb") as file:
            await self.transfers.upload(self.assignment, self.sha256, file)

    async def note(self):
        """The aggregator checks the upload's hash."""
        note = CheckpointNote(
            checkpoint=RemoteCheckpoint(step=1, sha256=self.sha256),
            progress=Progress(assignment=self.assignment),
            telemetry=Telemetry(),
        )
        await self.link.ask("PUT", f"{self.path}/checkpoint", note, Plan)

    async def download_once(self):
        await self.transfers.download(f"{self.path}/checkpoints/{self.sha256}", self.target)

    async def up(self):
        await self.link.persist(self.upload_once)
        await self.link.persist(self.note)

    async def down(self):
        self.target.unlink(missing_ok=True)
        await self.link.persist(self.download_once)
        assert hashlib.sha256(self.target.read_bytes()).hexdigest() == self.sha256

    async def _enrol(self):
        enrolment = Enrolment(
            join_secret=self.secret, name=self.name, credential=self.credential, tasks=[self.name]
        )
        await self.link.tell("POST", "/enrolment", enrolment)


@pytest.fixture
def relay(fleet):
    with Relay(fleet.aggregator.port) as running:
        yield running


@pytest.fixture
def caller(fleet, relay, tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    return Caller(fleet, relay, tmp_path)


@pytest.fixture
def proxy(fleet, relay, caller):
    with Proxy(fleet.aggregator) as running:
        relay.target = running.port
        yield running


@contextmanager
def disturbed(caller, direction, at, fault, resent=RESENT_AT_MOST):
    relay = caller.relay
    before = relay.passed[direction]

    def once_the_aggregator_has_caught_up():
        """On loopback a whole part can pass before a busy aggregator has begun to read it."""
        profile, headers = caller.trust, {"authorization": f"Bearer {caller.credential}"}
        url = f"{profile.url}/v1/device/jobs/{caller.name}/updates"
        options = {"verify": profile.ssl_context(), "trust_env": False, "timeout": 120}
        httpx.get(url, headers=headers, **options).raise_for_status()
        fault()

    relay.after(at, direction, once_the_aggregator_has_caught_up if direction == "up" else fault)
    yield
    assert relay.tripped.is_set()
    assert 0 < relay.passed[direction] - before - len(caller.content) < resent


@pytest.mark.parametrize("at", [60_000, 1_100_000, 2_000_000, 2_700_000])
def test_a_closed_connection_costs_little_either_way(caller, relay, at):
    caller.make(3 * MB)
    for direction in ("up", "down"):
        with disturbed(caller, direction, at, relay.cut):
            caller.run(getattr(caller, direction))


def test_a_lost_check_in_frees_a_transfer_from_a_silent_cut(caller, relay):
    caller.make(3 * MB)

    async def scenario(transfer):
        await asyncio.gather(caller.check_in(), caller.check_in())  # opens two connections
        moving = asyncio.create_task(transfer())
        await asyncio.to_thread(relay.tripped.wait, 60)
        with pytest.raises(UnreachableError, match="Timeout"):
            await caller.check_in(patience=0.3)
        await asyncio.wait_for(moving, 60)  # Left alone, it would wait for longer than this.

    with disturbed(caller, "up", 2 * MB, relay.swallow):
        caller.run(lambda: scenario(caller.up))
    with disturbed(caller, "down", 2 * MB, relay.swallow):
        caller.run(lambda: scenario(caller.down))


def test_a_cut_that_only_the_device_notices_costs_little(caller, relay):
    """The aggregator still holds the first request open when the second arrives."""
    caller.make(3 * MB)

    async def interrupted():
        moving = asyncio.create_task(caller.up())
        await asyncio.to_thread(relay.tripped.wait, 60)
        moving.cancel()

    with disturbed(caller, "up", 1_000_000, relay.swallow):
        caller.run(interrupted)
        caller.run(caller.up)


def test_a_transfer_gives_up_on_a_silent_connection_by_itself(caller, relay):
    caller.make(3 * MB)

    async def impatiently(transfer):
        caller.link.request = partial(caller.link.request, patience=0.5)
        await transfer()

    for direction in ("up", "down"):
        with disturbed(caller, direction, 2 * MB, relay.swallow):
            caller.run(partial(impatiently, getattr(caller, direction)))


@pytest.mark.slow
def test_a_large_checkpoint_passes_a_body_limit_and_a_cut_near_its_end(caller, relay, proxy):
    proxy.body_limit = MB
    caller.make(50 * MB)
    # The proxy refuses one bulk part, and drops the one that was cut. TLS adds a little.
    resent = transfers.LARGEST_BULK_PART + MB + RESENT_AT_MOST
    with disturbed(caller, "up", 45 * MB, relay.cut, resent):
        caller.run(caller.up)
    with disturbed(caller, "down", 45 * MB, relay.cut):
        caller.run(caller.down)
    assert [status for *_, status in proxy.seen].count(413) <= 1


def test_parts_outgrow_a_megabyte_only_on_a_very_fast_link():
    assert [part_size(bits / 8) for bits in (1e4, 1e6, 1e7, 4e7)] == [16_000, 125_000, MB, MB]
    assert part_size(1e8 / 8) > 2 * MB


def test_only_a_very_fast_download_is_synced_less_often():
    assert is_sync_due(300_000, 0.25) and not is_sync_due(100_000, 5)
    assert is_sync_due(110 * MB, 1.1) and not is_sync_due(25 * MB, 0.25)


@pytest.mark.parametrize("hangs_up", [False, True])
def test_one_bulk_part_that_fails_is_the_last(caller, relay, proxy, monkeypatch, hangs_up):
    monkeypatch.setattr(transfers, "BULK_SECONDS", 1e6)  # Any link is then fast enough.
    caller.make(4 * MB)
    if hangs_up:
        relay.after(2 * MB, "up", relay.cut)
    else:
        proxy.body_limit = MB
    caller.run(caller.up)
    parts = [(length, status) for method, _, length, status in proxy.seen if method == "PATCH"]
    assert [status for length, status in parts if length > MB] == ([] if hangs_up else [413])
    assert (MB, 204) in parts


def test_parts_shrink_to_fit_a_tighter_body_limit(caller, proxy):
    proxy.body_limit = 50_000
    caller.make(300_000)
    caller.run(caller.up)
    assert [status for *_, status in proxy.seen].count(413) == 2


def test_a_body_limit_that_nothing_fits_is_named(caller, proxy):
    proxy.body_limit = 2_000
    caller.make(300_000)
    with pytest.raises(RefusedError, match="a proxy limits the size"):
        caller.run(caller.up)


@pytest.mark.parametrize("trick", ["502", "login"])
def test_a_proxys_answer_is_never_taken_for_the_aggregators(caller, proxy, trick):
    caller.make(200_000)

    async def deliver():
        await caller.link.tell("PUT", f"{caller.path}/result", Result())

    def fails(method, call):
        proxy.meddle = lambda asked, _: trick if asked == method else None
        with pytest.raises(UnreachableError, match="a proxy or login page"):
            caller.run(call)
        proxy.meddle = lambda *_: None

    fails("POST", caller.check_in)
    fails("POST", caller.upload_once)
    fails("PATCH", caller.upload_once)
    fails("PUT", caller.note)
    fails("PUT", deliver)
    caller.run(caller.up)

    begun = caller.target.with_suffix(".partial")
    begun.write_bytes(caller.content[:1000])
    fails("GET", caller.download_once)
    assert begun.read_bytes() == caller.content[:1000]
    assert not caller.target.exists()
    caller.run(caller.down)


def test_a_part_whose_reply_was_lost_is_not_sent_again(caller, proxy):
    caller.make(MB)
    tricks = ["lose reply"]
    proxy.meddle = lambda method, _: tricks.pop() if method == "PATCH" and tricks else None
    caller.run(caller.up)
    assert not tricks
    assert sum(length for method, _, length, _ in proxy.seen if method == "PATCH") == MB


def test_a_download_cut_after_its_last_byte_is_not_fetched_again(caller, relay):
    caller.make(MB)
    caller.run(caller.up)
    caller.target.with_suffix(".partial").write_bytes(caller.content)
    before = relay.passed["down"]
    caller.run(caller.down)
    assert relay.passed["down"] - before < 10_000


@pytest.mark.parametrize(
    ("length", "rate"), [(40_000, 40_000), pytest.param(MB, 8_000, marks=pytest.mark.slow)]
)
def test_a_slow_link_needs_no_retry_and_is_measured(caller, relay, length, rate):
    caller.make(length)
    relay.rates = {"up": rate, "down": rate}
    caller.run(caller.upload_once)
    assert 0 < caller.transfers.bandwidth < 1.1 * rate  # which the relay enforces
    caller.run(caller.note)


class TestTus:
    @pytest.fixture
    def http(self, fleet, caller):
        with httpx.Client(
            base_url=f"{caller.relay.url}/v1{caller.path}",
            verify=ssl.create_default_context(cadata=caller.trust.ca),
            headers={"authorization": f"Bearer {caller.credential}"},
        ) as client:
            yield client

    def test_an_upload_as_the_standard_has_it(self, http, caller):
        caller.make(100)
        metadata = "sha256 " + base64.b64encode(caller.sha256.encode()).decode()
        creation = {"upload-length": "100", "upload-metadata": metadata}
        octets = {"content-type": TUS_CONTENT_TYPE}

        def answered(status, method, url, headers, content=None):
            reply = http.request(method, url, headers=TUS | headers, content=content)
            assert reply.status_code == status, reply.text
            assert reply.headers["tus-resumable"] == "1.0.0"
            return reply.headers

        options = answered(204, "OPTIONS", "/uploads", {})
        assert (options["tus-version"], options["tus-extension"]) == ("1.0.0", "creation")
        assert "upload-offset" not in answered(404, "HEAD", f"/uploads/{caller.sha256}", {})
        answered(413, "POST", "/uploads", creation | {"upload-length": str(2**62)})
        answered(422, "POST", "/uploads", creation | {"upload-metadata": "sha256 !"})
        location = answered(201, "POST", "/uploads", creation)["location"]
        url = http.base_url.join("uploads").join(location)
        answered(409, "POST", "/uploads", creation | {"upload-length": "101"})

        first, rest = caller.content[:70], caller.content[70:]
        at = lambda offset: octets | {"upload-offset": str(offset)}  # noqa: E731
        assert answered(204, "PATCH", url, at(0), first)["upload-offset"] == "70"
        answered(409, "PATCH", url, at(0), first)
        answered(409, "PATCH", url, at(71), rest[1:])
        answered(415, "PATCH", url, at(70) | {"content-type": "text/plain"}, rest)
        answered(413, "PATCH", url, at(70), rest + b"!")
        answered(401, "PATCH", url, at(70) | {"authorization": "Bearer wrong"}, rest)
        for method, target in (("POST", "/uploads"), ("HEAD", url), ("PATCH", url)):
            other_version = creation | at(70) | {"tus-resumable": "0.2.2"}
            assert answered(412, method, target, other_version)["tus-version"] == "1.0.0"
        assert http.head(url).status_code == 412

        state = answered(200, "HEAD", url, {})
        assert (state["upload-offset"], state["upload-length"]) == ("70", "100")
        assert (state["cache-control"], state["upload-metadata"]) == ("no-store", metadata)
        assert answered(204, "PATCH", url, at(70), rest)["upload-offset"] == "100"
        caller.run(caller.note)

    @pytest.mark.slow
    @pytest.mark.local_stores
    def test_what_came_before_a_silent_cut_outlives_the_aggregator(self, fleet, caller, relay):
        caller.make(3 * MB)

        def stored():
            blobs = (fleet.aggregator.state / "blobs/uploads" / caller.assignment).glob("[0-9]*")
            return sum(path.stat().st_size for path in blobs)

        async def interrupted():
            moving = asyncio.create_task(caller.up())
            await asyncio.to_thread(wait_for, lambda: stored() > 950_000)
            moving.cancel()

        with disturbed(caller, "up", MB, relay.swallow):
            caller.run(interrupted)
            assert fleet.aggregator.stop() == 0
            fleet.aggregator.start()
            caller.run(caller.up)
