"""Two aggregators on one PostgreSQL and one bucket."""

import errno
import hashlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from emberfl_aggregator.decisions.merging import merge
from emberfl_aggregator.service.upkeep import background
from emberfl_cli.local import LocalAggregator
from tests.support.fleet import Fleet, events, wait_for
from tests.support.scripted import Scripted, ok, weights
from tests.support.servers import free_ports


@pytest.fixture
def pair(tmp_path, shared_stores):
    one = Scripted(tmp_path, **shared_stores)
    two = Scripted(tmp_path, replica_of=one)
    yield one, two
    for replica in (one, two):
        replica.aggregator.database.close()


def closings(server):
    told = ok(server.call("GET", "/events", params={"limit": 1000})).json()
    return [event["round"] for event in told if event["kind"] == "round_closed"]


def test_an_upload_goes_on_at_another_replica(pair):
    one, two = pair
    (device,) = one.join("a")
    one.start()
    assignment, content = device.assignment(), b"first half, second half"
    sha256 = hashlib.sha256(content).hexdigest()
    ok(device.begin_upload(assignment, sha256, len(content), ",checkpoint"))
    ok(device.patch(assignment, sha256, 0, content[:11]))
    device.server = two
    assert device.begin_upload(assignment, sha256, len(content)).headers["upload-offset"] == "11"
    ok(device.checkpoint(assignment, 5, content))
    device.server = one
    assert (
        device.call("GET", f"/assignments/{assignment.id}/checkpoints/{sha256}").content == content
    )


@pytest.mark.slow
def test_racing_replicas_close_each_round_once(pair):
    one, two = pair
    a, b = one.join("a", "b")
    one.start(rounds=5)
    b.server = two

    def deliver(device, gain):
        ok(device.deliver({"w": device.base(device.assignment())["w"] + gain}))

    with ThreadPoolExecutor() as pool:
        for _ in range(5):
            list(pool.map(deliver, (a, b), (1, 3)))
            one.now += 5  # Both now think that it is theirs to close.
            list(pool.map(background.do_chores, (one.aggregator, two.aggregator)))
    assert closings(two) == [1, 2, 3, 4, 5]
    assert two.model()["w"].tolist() == [10] * 4


def test_a_replica_that_hangs_while_averaging_is_overtaken_and_does_no_harm(pair, monkeypatch):
    one, two = pair
    (device,) = one.join("a")
    one.start(rounds=2)
    ok(device.deliver(weights(1)))
    hung, wakes, average = threading.Event(), threading.Event(), merge.average

    def hanging(updates):
        updates = [(weight, list(update)) for weight, update in updates]
        if not hung.is_set():
            hung.set()
            assert wakes.wait(60)
        return average(updates)

    monkeypatch.setattr(merge, "average", hanging)
    with ThreadPoolExecutor() as pool:
        stale = pool.submit(background.do_chores, one.aggregator)
        assert hung.wait(60)
        two.settle()
        assert closings(two) == [], "its claim is still fresh"
        two.wait(5)
        device.server = two
        ok(device.deliver(weights(2)))
        two.settle()
        wakes.set()
        stale.result()
    assert (closings(one), one.model()["w"].tolist()) == ([1, 2], [2] * 4)


def test_a_replica_that_cannot_store_the_model_is_overtaken(pair, monkeypatch):
    one, two = pair
    (device,) = one.join("a")
    one.start(rounds=2)
    ok(device.deliver(weights(1)))

    def failing(*_):
        one.now += 2
        background.sweep(one.aggregator)
        raise OSError(errno.EHOSTUNREACH, "no route")

    monkeypatch.setattr(one.aggregator.models, "save", failing)
    for _ in range(4):
        one.settle()
    two.settle()
    assert closings(two) == [1]


def test_news_reaches_a_device_that_waits_at_another_replica(pair):
    one, two = pair
    one.join("a")
    heard = []
    with two.aggregator.database.listening(heard.append):
        wait_for(lambda: heard == [None])
        ok(one.submit())
        wait_for(lambda: heard == [None, ["a"]])


@pytest.mark.slow
def test_real_agents_finish_a_round_whose_replica_is_killed(tmp_path, shared_stores, monkeypatch):
    monkeypatch.delenv("EMBERFL_TEST_STORES", raising=False)
    options = [f"--{key}={url}" for key, url in shared_stores.items()]
    spare = LocalAggregator(tmp_path / "spare", "--heartbeat=0.5", *options)
    (port,) = free_ports(1)
    addresses = [f"--advertise=127.0.0.1:{port}"]
    spare.start()
    with Fleet(
        tmp_path, *options, *addresses, f"--advertise=127.0.0.1:{spare.port}", port=port
    ) as fleet:
        fleet.callback(spare.cut)
        agent = fleet.add("a")
        fleet.submit(rounds=2, steps=40, params={"step_seconds": 0.02})
        wait_for(lambda: events(agent, "uploaded"))
        fleet.aggregator.cut()
        fleet.client = fleet.enter_context(spare.client())
        assert [round_.delivered for round_ in fleet.finish().rounds] == [["a"], ["a"]]
