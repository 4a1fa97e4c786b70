import asyncio
import gc
import hashlib
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import numpy as np
import pytest
from sqlalchemy.exc import OperationalError

from emberfl_aggregator.service.devices import check_ins
from emberfl_aggregator.service.transfers import downloads, uploads
from emberfl_aggregator.web import batching, connections, workers
from emberfl_aggregator.web.device_api import admission, download_routes
from emberfl_aggregator.web.device_api.check_in_routes import CheckInHandler
from emberfl_aggregator.web.middleware import limits
from emberfl_shared.client.link import UnreachableError, backoff
from emberfl_shared.wire.protocol import CheckIn
from emberfl_shared.wire.trust import hash_secret
from tests.support.fleet import wait_for
from tests.support.scripted import ok
from tests.support.served import Served


def test_a_caller_that_floods_is_told_when_to_return_and_others_are_served(server, monkeypatch):
    flooding, other = server.join("a", "b")
    monkeypatch.setattr(limits, "REQUESTS_A_WINDOW", 3)
    monkeypatch.setattr(limits, "WINDOW_SECONDS", 1000)
    server.restart()
    replies = [flooding.call("GET", f"/promotions/{'0' * 64}") for _ in range(4)]
    assert [reply.status_code for reply in replies] == [404, 404, 404, 429]
    assert 0 < int(replies[-1].headers["retry-after"]) <= 1000
    other.check_in()


def test_overload_answers_with_a_retry_time(server, monkeypatch):
    (device,) = server.join("a")
    monkeypatch.setattr(batching, "LONGEST_QUEUE", 0)
    reply = device.call("POST", "/check-in", json={"run": "r", "tasks": [], "telemetry": {}})
    assert (reply.status_code, reply.headers["retry-after"]) == (503, "3")
    monkeypatch.undo()
    monkeypatch.setattr(workers, "LONGEST_QUEUE", 0)
    reply = device.call("GET", f"/promotions/{'0' * 64}")
    assert (reply.status_code, reply.headers["retry-after"]) == (503, "3")


def test_agents_spread_their_return_over_the_wait_that_they_were_given():
    refusal = UnreachableError()
    refusal.retry_after = 10
    attempt = SimpleNamespace(attempt_number=1, outcome=SimpleNamespace(exception=lambda: refusal))
    waits = [backoff(attempt) for _ in range(200)]
    assert 10 <= min(waits) < 12 and 18 < max(waits) <= 20


def test_one_check_in_that_breaks_does_not_fail_its_batch():
    def serve(numbers):
        return [1 / number for number in numbers]

    async def ask_together():
        batcher = batching.Batcher(serve)
        return await asyncio.gather(*map(batcher.ask, (1, 0, 2)), return_exceptions=True)

    first, broken, last = asyncio.run(ask_together())
    assert (first, type(broken), last) == (1, ZeroDivisionError, 0.5)


def test_a_batch_takes_first_those_that_cannot_wait_and_is_bounded_by_weight(monkeypatch):
    monkeypatch.setattr(batching, "LARGEST_BATCH", 4)
    batches = []

    def serve(names):
        batches.append("".join(names))
        return names

    async def ask_together():
        ask = batching.Batcher(serve).ask
        patient = [ask(name, can_wait=True, weight=2) for name in "abcd"]
        return await asyncio.gather(*patient, ask("Y"), ask("Z"))

    assert "".join(asyncio.run(ask_together())) == "abcdYZ"
    assert batches == ["YZa", "bc", "d"]


def test_a_check_in_is_written_ahead_of_the_writers_that_wait(server):
    database, order = server.aggregator.database, []

    def write(name, **options):
        with database.write(**options):
            order.append(name)

    with ThreadPoolExecutor(2) as pool, database._queue:  # as the one next in line does
        ordinary = pool.submit(write, "upload")
        pool.submit(write, "check-in", urgent=True).result(20)
    ordinary.result()
    assert order == ["check-in", "upload"]


def test_a_held_check_in_keeps_none_of_its_request_and_hears_of_work(server):
    (device,) = server.join("a")
    waiting = server.aggregator.wakeups._waiting

    def is_held():
        kept = (it for it in gc.get_objects() if type(it) is CheckIn and it.wait_seconds == 49.5)
        return "a" in waiting and not any(kept)

    with ThreadPoolExecutor(1) as pool:
        held = pool.submit(device.check_in, wait_seconds=49.5)
        wait_for(is_held)
        ok(server.submit())
        assert held.result(40).assignment.kind == "initialize"


def test_a_device_s_check_ins_are_heard_in_the_order_of_their_coming(server):
    (device,) = server.join("a")
    handler = CheckInHandler(server.aggregator, None)

    def call(battery, wait):
        telemetry = {"battery_percent": battery}
        message = CheckIn(run="run-0", tasks=[], telemetry=telemetry, wait_seconds=wait)
        return handler.answer(check_ins.Call("a", hash_secret(device.credential), message))

    async def overtake():
        await asyncio.gather(call(90, wait=30), call(20, wait=0))

    asyncio.run(overtake())
    assert ok(server.call("GET", "/devices/a")).json()["battery_percent"] == 20


def test_a_part_is_refused_if_its_upload_has_moved_on_at_another_replica(server):
    (device,) = server.join("a")
    server.start()
    assignment, sha256 = device.assignment(), "0" * 64
    ok(device.begin_upload(assignment, sha256, 8))
    upload = uploads.Upload("a", assignment.id, sha256)
    elsewhere = uploads.store(server.aggregator, upload, 0, [b"ab"], is_checkpoint=False)
    assert uploads.record(server.aggregator, [elsewhere]) == [None]
    assert device.patch(assignment, sha256, 0, b"abcd").status_code == 409
    assert ok(device.patch(assignment, sha256, 2, b"cd")).headers["upload-offset"] == "4"
    assert len([key for key in server.blobs() if key.startswith("uploads")]) == 2


def test_an_upload_in_countless_crumbs_is_refused(server, monkeypatch):
    monkeypatch.setattr(uploads, "SPARE_SEGMENTS", 2)
    (device,) = server.join("a")
    server.start()
    assignment = device.assignment()
    ok(device.begin_upload(assignment, "0" * 64, 100))
    statuses = [device.patch(assignment, "0" * 64, n, b"x").status_code for n in range(3)]
    assert statuses == [204, 204, 413]
    assert len([key for key in server.blobs() if key.startswith("uploads")]) == 2


@pytest.mark.parametrize(
    ("sent", "answer"),
    [
        (b"", b""),
        (b"POST /v1/enrolment HT", b""),
        (b"POST /v1/enrolment HTTP/1.1\r\nHost: x\r\nContent-Length: 9\r\n\r\n{", b"HTTP/1.1 408"),
    ],
)
def test_a_stalled_request_is_hung_up_on(tmp_path, monkeypatch, sent, answer):
    monkeypatch.setattr(connections, "STALL_SECONDS", 0.2)
    served = Served(tmp_path)
    try:
        loop = served._uvicorn.servers[0].get_loop()
        reaper = connections.close_stalled(served._uvicorn.server_state.connections)
        with socket.create_connection(("127.0.0.1", served.port), timeout=60) as connection:
            connection.sendall(sent)
            reaping = asyncio.run_coroutine_threadsafe(reaper, loop)
            assert connection.makefile("rb").read()[:12] == answer
        reaping.cancel()
    finally:
        served.close()


def test_a_large_upload_waits_while_others_wait_for_the_store_and_a_small_one_does_not():
    async def scenario():
        entrance, begun = admission.Admission(), []

        async def begin(length):
            await entrance.admit(str(length), length)
            begun.append(length)

        with ExitStack() as backlog:
            for _ in range(admission.MOST_WAITING):
                backlog.enter_context(entrance.waiting_for_store())
            large = asyncio.gather(begin(5_000_000), begin(6_000_000))
            await asyncio.sleep(0.05)
            await begin(1000)
            assert begun == [1000]
        await large
        assert begun == [1000, 5_000_000, 6_000_000]

    asyncio.run(scenario())


def test_a_rush_of_large_uploads_begins_a_few_at_a_time_and_slow_ones_hold_nobody_up(monkeypatch):
    monkeypatch.setattr(admission, "MOST_STARTING", 2)
    clock = SimpleNamespace(monotonic=lambda: 0.0)
    monkeypatch.setattr(admission, "time", clock)

    async def scenario():
        entrance = admission.Admission()
        a, b, c, d, e = (asyncio.create_task(entrance.admit(name, 5_000_000)) for name in "abcde")
        await asyncio.gather(a, b)
        assert not c.done()
        entrance.has_started("a")
        await c
        assert not d.done()
        clock.monotonic = lambda: admission.STARTING_SECONDS
        await asyncio.gather(d, e)

    asyncio.run(asyncio.wait_for(scenario(), 20))


def test_a_large_download_waits_while_others_wait_for_the_store_and_then_comes_whole():
    content = np.random.default_rng(0).bytes(3_000_000)
    stored = SimpleNamespace(length=len(content), stream=lambda start: iter([content[start:]]))

    async def fetch(byte_range):
        reply = download_routes.send(stored, byte_range, lambda _: None)
        return b"".join([part async for part in reply.body_iterator])

    async def scenario():
        with ExitStack() as backlog:
            for _ in range(admission.MOST_WAITING):
                backlog.enter_context(download_routes._admission.waiting_for_store())
            large = asyncio.create_task(fetch(""))
            assert await fetch("bytes=2999000-") == content[-1000:]
            await asyncio.sleep(0.05)
            assert not large.done()
        assert await large == content

    asyncio.run(scenario())


@pytest.mark.parametrize(("others", "last"), [(2, None), (1000, "close")])
def test_only_the_end_of_a_large_transfer_among_many_closes_its_connection(
    server, monkeypatch, others, last
):
    monkeypatch.setattr(connections.Http, "all_open", range(others))
    (device,) = server.join("a")
    server.start()
    assignment, half = device.assignment(), bytes(connections.LARGE_TRANSFER)
    sha256 = hashlib.sha256(2 * half).hexdigest()
    ok(device.begin_upload(assignment, sha256, 2 * len(half)))
    replies = [ok(device.patch(assignment, sha256, offset, half)) for offset in (0, len(half))]
    replies.append(device.call("GET", f"/assignments/{assignment.id}/models/{assignment.model}"))
    assert [reply.headers.get("connection") for reply in replies] == [None, last, None]


def test_a_restarted_agent_offers_the_tasks_that_it_has_now(server):
    (device,) = server.join("a")
    for task in ("task", "other", "task"):
        device.task = task
        device.reboot()
        assert server.fleet()["a"]["tasks"] == [task]


def test_a_database_that_is_away_is_tried_once_for_a_batch():
    tries = []

    def serve(requests):
        tries.append(len(requests))
        raise OperationalError("connect", None, OSError())

    async def scenario():
        batcher = batching.Batcher(serve)
        return await asyncio.gather(*map(batcher.ask, range(5)), return_exceptions=True)

    assert [type(answer) for answer in asyncio.run(scenario())] == [OperationalError] * 5
    assert tries == [5]


def test_a_busy_aggregator_is_still_ready(server, monkeypatch):
    monkeypatch.setattr(limits, "REQUESTS_A_WINDOW", 0)
    monkeypatch.setattr(limits, "_is_overloaded", lambda: True)
    assert server.http.get("/ready").status_code == 204


def test_a_download_ends_well_though_its_bytes_cannot_be_counted(server, monkeypatch):
    def fail(*_):
        raise OperationalError("connect", None, OSError())

    (device,) = server.join("a")
    server.start()
    monkeypatch.setattr(downloads, "count_sent", fail)
    assert "w" in device.base(device.assignment())
