"""Real agents whose trainers die, hang or meet trouble that passes."""

import os
import shutil
import signal
from contextlib import suppress

import psutil
import pytest

from tests.support.fleet import TASKS, events, wait_for
from tests.support.samples import write_samples
from tests.support.warm import WarmAgent

TROUBLED = TASKS.with_name("troubled.py")
ENDLESS = {"steps": 100_000, "checkpoint": 50_000}
WITH_CHILDREN = {"children": True, "step_seconds": 0.02}


def add(fleet, *, hurried=False, source=f"{TROUBLED}:Troubled", **troubles):
    agent = WarmAgent(fleet.folder / "a", "a")
    fleet.agents.append(agent)
    write_samples(agent.home / "data", 60, seed=0)
    agent.join(fleet.token(), source, agent.home / "data")
    for place, what in troubles.items():
        (agent.home / place).write_text(what)
    if hurried:
        agent.command[2] = "tests.support.hurried"
    agent.start()
    return agent


def children_of_tasks(agent):
    return [psutil.Process(int(pid)) for pid in (agent.home / "children").read_text().split()]


def have_ended(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != "zombie":
                return False
    return True


def attempts(fleet):
    return len(fleet.client.round("job", 1).assignments.items)


def test_a_killed_trainer_resumes_and_leaves_no_orphan(fleet):
    agent = add(fleet)
    fleet.submit(task="troubled", params=WITH_CHILDREN, **ENDLESS | {"checkpoint": 5})
    wait_for(lambda: events(agent, "saved", step=5))
    first = children_of_tasks(agent)
    (trainer,) = psutil.Process(agent.pid).children()
    trainer.kill()
    assert wait_for(lambda: events(agent, "resumed"))[0]["step"] >= 5
    wait_for(lambda: have_ended(first))
    (agent.home / "children").write_text((agent.home / "children").read_text().splitlines()[-1])
    second = children_of_tasks(agent)
    fleet.submit("other", task="troubled", **ENDLESS)  # It would keep the trainer warm.
    fleet.client.steer_job("job", "cancel")
    wait_for(lambda: have_ended(second))


@pytest.mark.slow
@pytest.mark.parametrize("how", ["daemon killed", "power cut"])
def test_nothing_outlives_the_daemon(fleet, how):
    agent = add(fleet, step="spin")
    fleet.submit(task="troubled", params=WITH_CHILDREN, **ENDLESS)
    wait_for((agent.home / "troubled").exists)
    everyone = psutil.Process(agent.pid).children(recursive=True) + children_of_tasks(agent)
    agent.cut() if how == "power cut" else os.kill(agent.pid, signal.SIGKILL)
    wait_for(lambda: have_ended(everyone))


@pytest.mark.slow
@pytest.mark.parametrize(("send", "number"), [(os.killpg, "SIGINT"), (os.kill, "SIGTERM")])
def test_a_stop_gets_a_last_checkpoint_from_a_task_with_workers(fleet, send, number):
    agent = add(fleet)
    fleet.submit(task="troubled", params=WITH_CHILDREN, **ENDLESS)
    wait_for(lambda: fleet.device("a").step)
    children = children_of_tasks(agent)
    send(agent.pid, signal.Signals[number])
    wait_for(lambda: events(agent, "stopped") and not agent.running and have_ended(children))
    assert events(agent, "saved")[-1]["step"] > 0 and not events(agent, "failed")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("place", "what"),
    [
        ("step", "spin"),
        ("save", "sleep"),
        pytest.param("dataset", "sleep", marks=pytest.mark.long),
        pytest.param("score", "spin", marks=pytest.mark.long),
    ],
)
def test_a_hung_trainer_is_restarted_from_its_checkpoint(fleet, place, what):
    agent = add(fleet, hurried=True, once="", **{place: what})
    fleet.submit(task="troubled", steps=60, params={"step_seconds": 0.02})
    wait_for(lambda: "hung" in (fleet.device("a").error or ""))
    fleet.finish()
    assert attempts(fleet) == 1
    if place in ("step", "save"):
        assert events(agent, "resumed", step=5)


@pytest.mark.slow
def test_a_step_that_outlasts_the_first_patience_gets_its_time(fleet):
    agent = add(fleet, hurried=True, step="3")
    fleet.submit(task="troubled", steps=10, final_evaluation=False)
    fleet.finish()
    assert attempts(fleet) == 1 and len(events(agent, "failed")) <= 2


@pytest.mark.slow
def test_a_frozen_machine_has_not_hung(fleet):
    agent = add(fleet, hurried=True)
    fleet.submit(task="troubled", params={"step_seconds": 0.02}, **ENDLESS)
    step = wait_for(lambda: fleet.device("a").step)
    os.killpg(agent.pid, signal.SIGSTOP)
    wait_for(lambda: fleet.device("a").state != "training")
    os.killpg(agent.pid, signal.SIGCONT)
    wait_for(lambda: (fleet.device("a").step or 0) > step + 100)
    assert not events(agent, "failed")


def cut_with_a_checkpoint(fleet, agent):
    fleet.submit(task="troubled", steps=60, params={"step_seconds": 0.02})
    wait_for(lambda: events(agent, "saved", step=10))
    agent.cut()


@pytest.mark.long
@pytest.mark.parametrize(
    "trouble",
    ["no folder", "empty folder", "no task file", "no package", "jetson"],
)
def test_trouble_that_passes_costs_no_checkpoint(fleet, tmp_path, trouble):
    task, package = tmp_path / "task" / "task.py", tmp_path / "task" / "package.py"
    task.parent.mkdir()
    package.touch()
    task.write_text("import package\nfrom tests.support.troubled import Troubled")
    agent = add(fleet, hurried=True, source=f"{task}:Troubled")
    cut_with_a_checkpoint(fleet, agent)
    data, away = agent.home / "data", tmp_path / "away"
    late = {"no task file": task.parent, "no package": package}.get(trouble, data)
    if trouble == "jetson":
        (agent.home / "step").write_text("jetson")
    else:
        late.rename(away)
    if trouble == "empty folder":
        data.mkdir()
    agent.start()
    wait_for(lambda: len(events(agent, "failed")) > 6)  # past the tries of a hopeless error
    assert fleet.device("a").error
    if trouble == "jetson":
        (agent.home / "step").unlink()
    else:
        away.rename(late)
    fleet.finish()
    assert attempts(fleet) == 1 and len(events(agent, "started", round=1)) == 1
    assert events(agent, "resumed")[-1]["step"] >= 10


@pytest.mark.slow
def test_an_error_that_recurs_at_one_step_ends_the_attempt_at_last(fleet):
    agent = add(fleet, hurried=True, step="bug")
    fleet.submit(task="troubled")
    wait_for(lambda: len(events(agent, "started", round=1)) == 2)
    assert len(events(agent, "resumed", step=5)) >= 5
    assert attempts(fleet) == 2


@pytest.mark.long
def test_a_device_that_backs_off_for_one_job_works_on_another(fleet, tmp_path):
    agent = add(fleet)
    cut_with_a_checkpoint(fleet, agent)
    shutil.copytree(agent.home / "data", tmp_path / "data")
    agent.join(fleet.token(), f"{TASKS}:Tiny", tmp_path / "data")
    (agent.home / "data").rename(tmp_path / "away")
    agent.start()
    wait_for(lambda: events(agent, "failed"))
    fleet.submit("other", rounds=2)
    fleet.finish("other")
    assert "data folder is missing" in fleet.client.job("job").reason
    (tmp_path / "away").rename(agent.home / "data")
    fleet.finish()
    assert attempts(fleet) == 1 and events(agent, "resumed", job="job")
