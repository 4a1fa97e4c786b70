"""`emberfl job delete`, with a real aggregator and a real agent."""

import os

import pytest

from emberfl_agent.storage.home import Home
from tests.support.fleet import Fleet, run, wait_for
from tests.system.test_personal_parts import add, installed


@pytest.mark.long
def test_a_device_that_was_off_frees_a_deleted_job_and_keeps_its_promoted_model(tmp_path):
    with Fleet(tmp_path) as fleet:
        agent = add(fleet, "a")
        home, blobs = Home(agent.home), fleet.aggregator.state
        fleet.submit(task="personal", steps=4, rounds=3)
        fleet.finish()
        fleet.client.export("job", tmp_path / "export")
        fleet.client.promote("job", 2)
        model = installed(fleet, agent, "job", 2)
        agent.cut()
        assert len(list(home.job_states.glob("job/*"))) == 3 and list(blobs.rglob("jobs/job"))
        assert list(home.spool.path.glob("models/*"))

        profile = os.environ | {"EMBERFL_PROFILE": str(fleet.aggregator.state)}
        assert run("emberfl", "job", "delete", "job", env=profile).returncode == 0
        assert not fleet.client.jobs() and not list(blobs.rglob("jobs/job"))
        agent.start()
        wait_for(lambda: len(list(home.job_states.glob("job/*"))) == 1)
        wait_for(lambda: not list(home.spool.path.glob("models/*")))
        assert installed(fleet, agent, "job", 2).keys() == model.keys()

        fleet.submit(task="personal", steps=4)
        assert fleet.finish().rounds_done == 1
