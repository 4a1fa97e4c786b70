"""By default a real agent keeps its saves to itself, until its spool is seen not to last."""

import shutil

import pytest

from tests.support.fleet import events, wait_for


@pytest.mark.slow
def test_saves_are_uploaded_once_the_spool_has_been_lost_twice(fleet):
    def trusts_its_spool():
        return "% of faults lose its spool" in (fleet.device("a").interval_reason or "")

    def lose_spool():
        resumed = len(events(agent, "resumed"))
        agent.cut()
        shutil.rmtree(agent.home / "spool")
        agent.start()
        wait_for(lambda: len(events(agent, "resumed")) > resumed)

    agent = fleet.add("a")
    fleet.submit(steps=10**5, deadline="10h", checkpoint="adaptive", params={"step_seconds": 0.02})
    wait_for(lambda: events(agent, "uploaded", step=0) and trusts_its_spool())

    lose_spool()
    lose_spool()
    wait_for(lambda: not trusts_its_spool())
    wait_for(lambda: any(sent["step"] for sent in events(agent, "uploaded")))
