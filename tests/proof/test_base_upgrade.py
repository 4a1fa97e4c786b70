"""A job with frozen tensors goes through an upgrade from 0.1.0, and an old agent works on."""

import pytest

from emberfl_cli.local import LocalAgent
from tests.proof.test_upgrade import PLAIN, OldFleet
from tests.support.fleet import events, wait_for
from tests.support.released import released, released_environment
from tests.support.samples import write_samples

pytestmark = [pytest.mark.long, pytest.mark.local_stores]

FROZEN = PLAIN | {"task": "frozen-backbone", "steps": 5, "checkpoint": "never"}


def join(fleet, name):
    agent = LocalAgent(fleet.folder / name, name, released_environment())
    write_samples(agent.home / "data", 40, seed=name)
    task = f"{released()}/tests/support/tasks.py:FrozenBackbone"
    agent.join(fleet.call("POST", "/tokens", {}).json()["token"], task, agent.home / "data")
    return fleet.run(agent)


@pytest.mark.timeout(900)
def test_old_jobs_keep_their_base_and_old_agents_fetch_a_new_one(tmp_path):
    with OldFleet(tmp_path) as fleet:
        a, b = join(fleet, "a"), join(fleet, "b")
        old = fleet.model("old", FROZEN)
        fleet.submit("begun", FROZEN)
        wait_for(lambda: any(events(each, "delivered", job="begun", round=0) for each in (a, b)))
        b.cut()
        wait_for(lambda: events(a, "delivered", job="begun", round=1))

        fleet.upgrade_aggregator()
        a = fleet.upgrade(a)
        assert fleet.call("GET", "/jobs/old/model").content == old
        wait_for(lambda: fleet.call("GET", "/devices/b").json()["state"] == "offline")
        fleet.submit("new", FROZEN | {"seed": 1, "reproducible": False})
        wait_for(lambda: events(a, "delivered", job="new", round=0))
        b.start()
        assert fleet.model("begun") == old
        assert fleet.model("new") != old and events(a, "base_sent") and not events(b, "failed")
