"""Owners pin and admit keys with the command, and a real key holder meets a cheating aggregator."""

import json
import re

import pytest

from emberfl_agent.storage.home import Home
from emberfl_shared.wire.privacy import Privacy
from tests.support.fleet import Fleet, events, wait_for
from tests.support.proxies import Proxy, Relay
from tests.support.warm import WarmAgent, run_agent

pytestmark = pytest.mark.slow

SECURE = {"privacy": Privacy(secure_aggregation=True), "steps": 2, "final_evaluation": False}


def keys(agent, *arguments):
    return run_agent("keys", *arguments, "--home", agent.home)


def key_of(agent, role):
    return re.search(rf"^{role} +([0-9a-f]{{64}})", keys(agent, "show").stdout, re.MULTILINE)[1]


def test_pinned_devices_and_a_key_holder_that_admits_them(tmp_path):
    tricks = []

    def rewrite(path, _, reply):
        if "/sets/" not in path or not tricks:
            return reply
        return json.dumps(tricks.pop()(json.loads(reply))).encode()

    with Relay() as relay, Fleet(tmp_path, "--advertise", relay.url) as fleet:
        relay.target = fleet.aggregator.port
        devices = [fleet.add(name, start=False) for name in "abc"]
        holder = WarmAgent(tmp_path / "holder", "holder")
        fleet.agents.append(holder)
        joining = ("join", fleet.token(), "--home", holder.home, "--name", "holder")
        told = run_agent(*joining, "--key-holder").stdout
        key = key_of(holder, "key holder")
        assert key in told and key in run_agent(*joining).stdout  # Joining again keeps it.
        assert Home(holder.home).key_holder.stat().st_mode & 0o077 == 0

        assert "64 hex digits" in keys(devices[0], "pin", key[:-1]).stdout
        assert "no key holder's home" in keys(devices[0], "admit", key, "b").stdout
        assert keys(devices[0], "pin", key, "--least-count", 3).returncode == 0
        assert key_of(devices[0], "pinned") == key
        for device in devices:
            assert keys(holder, "admit", key_of(device, "device"), device.name).returncode == 0
        assert keys(holder, "dismiss", "c").returncode == 0
        assert "no device was admitted as 'c'" in keys(holder, "dismiss", "c").stdout

        with Proxy(fleet.aggregator) as proxy:
            proxy.rewrite, relay.target = rewrite, proxy.port
            for agent in fleet.agents:
                agent.start()
            fleet.submit("strangers", devices_per_round=3, **SECURE)
            wait_for(lambda: fleet.client.job("strangers").state == "failed")
            assert "keys admit" in fleet.client.job("strangers").reason

            # It needs no restart. The first set that it sees is one device's alone.
            keys(holder, "admit", key_of(devices[2], "device"), "c")
            tricks.append(lambda frozen: frozen | {"members": frozen["members"][:1]})
            fleet.submit(devices_per_round=3, **SECURE)
            assert fleet.finish().rounds[0].delivered == ["a", "b", "c"]
            doctor = run_agent("doctor", "--home", holder.home)
            assert doctor.returncode == 0 and key in doctor.stdout, doctor.stdout
            assert "torch" not in doctor.stdout
            assert "holds keys" in run_agent("status", "--home", holder.home).stdout
    (refused,) = events(holder, "set_refused", job="job")
    assert "fewer devices than the least count" in refused["message"]
