"""A frozen front's cache, on a real agent."""

import pytest

from emberfl_agent.storage.front_store import stores_in
from tests.support.fleet import TASKS, Fleet, events, wait_for
from tests.support.fronts import write_pictures

FRONTS = TASKS.with_name("fronts.py")


@pytest.mark.slow
def test_the_cache_outlasts_a_cut_and_goes_with_its_job(tmp_path):
    with Fleet(tmp_path) as fleet:
        agent = fleet.add("pi", f"{FRONTS}:Fixed")
        spool = agent.home / "spool"
        write_pictures(agent.home / "data")
        fleet.submit("repeatable", task="fixed", reproducible=True, rounds=10_000)
        wait_for(lambda: fleet.client.job("repeatable").rounds_done)
        assert not stores_in(spool)
        fleet.client.steer_job("repeatable", "cancel")

        fleet.submit(task="fixed", steps=1_000_000, checkpoint=50)
        wait_for(lambda: events(agent, "saved", job="job", step=50))
        agent.cut()
        agent.start()
        wait_for(lambda: events(agent, "resumed", job="job"))
        assert [store.name for store in stores_in(spool)] == ["job"]
        fleet.client.steer_job("job", "cancel")
        wait_for(lambda: not stores_in(spool), 20)


@pytest.mark.slow
def test_a_cache_gives_way_when_the_disk_is_full(tmp_path):
    with Fleet(tmp_path) as fleet:
        agent = fleet.add("pi", f"{FRONTS}:Crowded")
        data, store = write_pictures(agent.home / "data"), agent.home / "spool/fronts/job"
        (data / "in-the-way").write_text(str(store))
        fleet.submit(task="fixed", rounds=2, steps=10)
        wait_for(lambda: fleet.client.job("job").state == "finished")
        assert events(agent, "failed", error="disk_full")
