"""Real agents meeting the operator's actions and their own failures."""

import shutil

import psutil
import pytest

from tests.support.fleet import events, wait_for

ENDLESS = {"steps": 100_000, "checkpoint": 50_000, "params": {"step_seconds": 0.01}}


def trainers(agent):
    return psutil.Process(agent.pid).children()


def test_pause_and_sigterm_save_and_cancel_stops(fleet):
    agent = fleet.add("a")
    fleet.submit(**ENDLESS)
    wait_for(lambda: fleet.device("a").step)
    assert fleet.device("a").state == "training"

    fleet.client.steer_job("job", "pause")
    wait_for(lambda: events(agent, "stopped"))
    paused_at = events(agent, "saved")[-1]["step"]
    assert paused_at > 0
    fleet.client.steer_job("job", "resume")
    wait_for(lambda: events(agent, "resumed", step=paused_at))
    wait_for(lambda: fleet.device("a").step > paused_at + 10)

    assert agent.stop() == 0
    shutil.rmtree(agent.home / "spool")
    agent.start()
    wait_for(lambda: len(events(agent, "resumed")) == 2)
    assert events(agent, "resumed")[-1]["step"] > paused_at + 10
    assert fleet.device("a").faults == 0

    fleet.client.steer_job("job", "cancel")
    wait_for(lambda: not trainers(agent) and not list(agent.home.glob("spool/work/*")))
    assert fleet.device("a").state == "idle"


@pytest.mark.slow
def test_a_step_longer_than_three_heartbeats_is_not_a_death(fleet):
    fleet.add("a")
    fleet.submit(steps=1, batch_size=10, params={"step_seconds": 2.5})
    wait_for(lambda: fleet.client.job("job").reason.startswith("round 1"))
    reasons = set()
    wait_for(lambda: reasons.add(why := fleet.client.job("job").reason) or "finished" in why)
    assert not [why for why in reasons if why.startswith("round 1") and "come back" in why]


@pytest.mark.slow
def test_failures_name_the_device_and_the_cause_and_pass_when_mended(fleet):
    agent = fleet.add("a", "Faulty")
    data = agent.home / "data"
    (data / "fault").write_text("SIGKILL")
    fleet.submit(task="faulty")

    def shown(cause):
        wait_for(lambda: f"a: {cause}" in fleet.client.job("job").reason)
        assert cause in fleet.device("a").error

    shown("its trainer ran out of memory")
    (data / "fault").write_text("bug")
    shown("the task raised an error")
    assert "a bug in the task" in events(agent, "failed", error="task_error")[0]["message"]
    data.rename(agent.home / "elsewhere")
    shown("its data folder is missing")
    (agent.home / "elsewhere" / "fault").unlink()
    (agent.home / "elsewhere").rename(data)
    assert fleet.finish().rounds[0].problems == {}
    assert fleet.device("a").error is None
    stored = b"".join(path.read_bytes() for path in fleet.aggregator.state.glob("emberfl.db*"))
    assert b"a bug in the task" not in stored
    assert str(data).encode() not in stored


def test_a_first_round_gets_a_real_plan_and_a_pause_uploads_a_local_save(fleet):
    agent = fleet.add("a")
    fleet.submit(
        steps=100_000, deadline="10h", checkpoint="adaptive", params={"step_seconds": 0.01}
    )
    wait_for(lambda: (fleet.device("a").interval or 0) > 100)

    fleet.client.steer_job("job", "pause")
    wait_for(lambda: events(agent, "stopped"))
    assert events(agent, "uploaded")[-1]["step"] == events(agent, "saved")[-1]["step"] > 0
