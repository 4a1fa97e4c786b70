"""Whole agents on a network that fails."""

import os
import threading
from collections import Counter
from pathlib import Path

import pytest

from tests.support.first_models import one_given_bias
from tests.support.fleet import Fleet, events, wait_for
from tests.support.proxies import Proxy, Relay

LARGE = {"steps": 3, "learning_rate": 1e-4, "checkpoint": "never", "params": {"hidden": 30_000}}
LARGE["reproducible"] = True  # or else two jobs would draw their samples differently
FAKETIME = next(Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1"), None)
# libfaketime 0.9.10 shifts the absolute monotonic deadline that time.sleep uses since Python 3.11,
# so the test task's pause would last for years.
PLAIN_SLEEP = "import select, time; time.sleep = lambda s: select.select([], [], [], s)"


@pytest.fixture
def relay():
    with Relay() as running:
        yield running


@pytest.fixture
def fleet(tmp_path, relay):
    with Fleet(tmp_path, "--advertise", relay.url) as running:
        relay.target = running.aggregator.port
        yield running


@pytest.fixture
def large(tmp_path):
    return LARGE | {"initial_weights": one_given_bias(tmp_path)}


def complaints(agent, text="cannot reach the aggregator"):
    return [entry for entry in agent.log if text in entry["message"]]


def model_of(view):
    assert not any(closed.failed or closed.problems for closed in view.rounds)
    return view.rounds[-1].model_sha256


def forget_models(agent):
    for path in (agent.home / "spool" / "models").iterdir():
        path.unlink()


@pytest.mark.slow
def test_the_aggregator_is_down_at_the_start_and_dies_in_each_transfer(fleet, relay, large):
    agent = fleet.add("pi", start=False)
    fleet.submit(**large)
    fleet.aggregator.cut()
    agent.start()
    wait_for(lambda: complaints(agent))

    def die():
        fleet.aggregator.cut()
        relay.cut()

    for direction in ("up", "down"):
        relay.after(1_000_000, direction, die)
        fleet.aggregator.start()
        wait_for(relay.tripped.is_set)
    fleet.aggregator.start()
    disturbed = model_of(fleet.finish())

    fleet.submit("calm", **large)
    assert disturbed == model_of(fleet.finish("calm"))
    assert not events(agent, "failed")


@pytest.mark.slow
def test_transfers_resume_after_a_killed_agent_and_after_a_silent_cut(fleet, relay, large):
    agent = fleet.add("pi")
    relay.rates = {"up": 4e6, "down": 4e6}

    def kill():
        relay.swallow()
        agent.cut()

    def run_job(name, fault=None):
        before = Counter(relay.passed)
        for direction in ("up", "down") if fault else ():
            relay.after(1_500_000, direction, fault)
            if direction == "up":
                fleet.submit(name, **large)
            elif not agent.running:
                agent.start()
            wait_for(relay.tripped.is_set)
        if not fault:
            fleet.submit(name, **large)
        if not agent.running:
            agent.start()
        model = model_of(fleet.finish(name))
        forget_models(agent)
        return model, Counter(relay.passed) - before

    expected, undisturbed = run_job("calm")
    for name, fault in (("killed", kill), ("silent", relay.swallow)):
        model, passed = run_job(name, fault)
        assert model == expected
        assert max((passed - undisturbed).values()) < 500_000  # a third of starting again


@pytest.mark.long
def test_a_job_passes_a_lying_proxy_and_a_swallowed_idle_connection(fleet, relay):
    """Each kind of call is first answered by a 502 or a login page, or loses its reply."""
    agent = fleet.add("pi", start=False)
    calls, counting = Counter(), threading.Lock()

    def meddle(method, path):
        kind = (method, *(word for word in path.split("/") if word.replace("-", "").isalpha()))
        with counting:
            calls[kind] += 1
            return {1: "login", 2: "502", 3: "lose reply"}.get(calls[kind])

    with Proxy(fleet.aggregator) as proxy:
        proxy.meddle, relay.target = meddle, proxy.port
        agent.start()
        wait_for(lambda: complaints(agent, "reached the aggregator"))
        relay.swallow()
        fleet.submit()
        view = fleet.finish()
    assert view.rounds[-1].delivered == ["pi"]
    assert model_of(view)
    assert {method for method, *_ in calls} == {"POST", "PATCH", "PUT", "GET"}
    assert complaints(agent, "login page") and complaints(agent, "Timeout")
    assert not events(agent, "failed")


def test_an_aggregator_that_moves_keeps_its_devices(tmp_path, relay):
    """The token knows only the old address. The new one is advertised for a while beforehand."""
    with Relay() as new, Fleet(tmp_path, "--advertise", relay.url, heartbeat=0.1) as fleet:
        aggregator = fleet.aggregator
        relay.target = aggregator.port
        agent = fleet.add("pi")

        def checks_in():
            last_seen = fleet.device("pi").last_seen
            wait_for(lambda: fleet.device("pi").last_seen > last_seen)

        aggregator.cut()
        aggregator.command[aggregator.command.index(relay.url)] = new.url
        aggregator.start()
        learned = agent.home / "state" / "addresses.json"
        wait_for(lambda: learned.exists() and new.url in learned.read_text())
        unmoved = learned.read_bytes()

        relay.target, new.target = None, aggregator.port
        relay.cut()
        wait_for(lambda: complaints(agent, f"reached the aggregator at {new.url}"))
        checks_in()

        agent.cut()
        learned.write_bytes(unmoved)  # as for a device that was off during the move
        agent.start()
        wait_for(lambda: len(complaints(agent, f"reached the aggregator at {new.url}")) == 2)
        checks_in()


@pytest.mark.long
@pytest.mark.skipif(FAKETIME is None, reason="needs Debian's libfaketime package")
def test_the_devices_clock_changes_nothing(fleet, tmp_path):
    clock = tmp_path / "clock"

    def set_clock(setting):
        clock.with_suffix(".new").write_text(setting)
        clock.with_suffix(".new").replace(clock)

    def run_job(name, *steps):
        fleet.submit(name, steps=40, deadline=120, reproducible=True, params={"step_seconds": 0.03})
        for number, setting in enumerate(steps, 1):
            wait_for(lambda: events(agent, "saved", job=name, step=5 * number))  # noqa: B023
            set_clock(setting)
        return model_of(fleet.finish(name))

    epoch = "@1970-01-01 00:00:10"
    set_clock(epoch)
    (tmp_path / "sitecustomize.py").write_text(PLAIN_SLEEP)
    environment = {
        "PYTHONPATH": os.fspath(tmp_path),
        "LD_PRELOAD": os.fspath(FAKETIME),
        "FAKETIME_TIMESTAMP_FILE": os.fspath(clock),
        "FAKETIME_NO_CACHE": "1",
        "FAKETIME_DONT_FAKE_MONOTONIC": "1",
        "TZ": "UTC",
    }
    agent = fleet.add("pi", environment=environment)
    models = {run_job("epoch")}
    assert events(agent, "delivered", job="epoch")[0]["time"].startswith("1970-01-01")
    for name, setting in (("right", "+0"), ("ahead", "+1"), ("behind", "-3d")):
        set_clock(setting)
        models.add(run_job(name))
    models.add(run_job("stepping", "+10y", epoch, "+0"))

    assert len({entry["time"][:4] for entry in events(agent, "saved", job="stepping")}) >= 3
    assert len(models) == 1
    assert not complaints(agent) and not events(agent, "failed") and not events(agent, "stopped")
    assert fleet.device("pi").faults == 0
