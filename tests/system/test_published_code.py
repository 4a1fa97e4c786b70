"""A task's bug is fixed on running devices with one command."""

import json
import os
import shutil

import pytest

from tests.support.fleet import Fleet, events, run, wait_for
from tests.support.samples import write_samples
from tests.support.signing import STRANGER, write_key
from tests.support.warm import run_agent

TASK = """
import os, time
from pathlib import Path

from {helper} import FAILS_FROM, OUTPUTS
from tests.support.tasks import Tiny, nn


class Mine(Tiny):
    name = "tiny"
    version = {version}

    def model(self):
        return nn.Linear(16, OUTPUTS)

    def dataset(self, data_dir):
        hold = data_dir.parent / "hold"
        while self.version == 3 and hold.exists():
            hold.with_name("held").touch()
            time.sleep(0.05)
        return super().dataset(data_dir)

    def loss(self, model, batch):
        if self.context.round >= FAILS_FROM:
            raise ValueError("a private detail")
        return super().loss(model, batch)
"""


def write_task(folder, version, fails_from=10**9, outputs=4, *, package=False):
    folder.mkdir(exist_ok=True)
    helper = ".limits" if package else "limits"
    (folder / "mine.py").write_text(TASK.format(version=version, helper=helper))
    (folder / "limits.py").write_text(f"FAILS_FROM, OUTPUTS = {fails_from}, {outputs}\n")
    if package:
        (folder / "__init__.py").touch()
    return f"{folder}:Mine" if package else f"{folder}/mine.py:Mine"


def publish(fleet, task, key):
    profile = {"EMBERFL_PROFILE": str(fleet.folder / "aggregator" / "operator.json")}
    arguments = ("task", "publish", task, "--key", key, "--json")
    published = run("emberfl", *arguments, env=os.environ | profile)
    assert published.returncode == 0, published.stderr
    return json.loads(published.stdout)


def trusting(fleet, name, task, key):
    agent = fleet.add(name, task, start=False)
    assert run_agent("trust", "add", key, "--home", agent.home).returncode == 0
    agent.start()
    return agent


def versions(fleet):
    return {d.name: d.task_codes["tiny"] for d in fleet.client.devices() if d.task_codes}


@pytest.mark.slow
def test_a_bug_is_fixed_on_three_devices_with_one_off_and_one_cut(tmp_path):
    key, own = tmp_path / "key", write_task(tmp_path / "own", 1, fails_from=2)
    with Fleet(tmp_path) as fleet:
        steady, cut, off = (trusting(fleet, name, own, write_key(key)) for name in "abc")
        wait_for(lambda: [code.version for code in versions(fleet).values()] == ["1"] * 3)
        fleet.submit(rounds=4, steps=3, deadline=5, checkpoint="never")
        wait_for(lambda: events(off, "failed", round=2))
        off.cut()

        publish(fleet, write_task(tmp_path / "new", 2, fails_from=0), key)
        wait_for(lambda: fleet.client.publications()[0].refused == 2)
        assert "the task raised an error" in fleet.client.publications()[0].lacking["a"]
        assert "version 2 was refused" in fleet.device("a").trouble
        assert "a private detail" in events(steady, "task_refused")[0]["message"]
        assert "private detail" not in str([fleet.client.events(), fleet.client.devices()])
        assert {code.version for code in versions(fleet).values()} == {"1"}

        (cut.home / "hold").touch()
        publish(fleet, write_task(tmp_path / "new", 3), key)
        wait_for((cut.home / "held").exists)
        cut.cut()
        (cut.home / "hold").unlink()
        shutil.rmtree(cut.home / "spool")
        wait_for(lambda: events(steady, "task_switched", version="3"))
        assert "waits for 2 of its devices" in fleet.client.publications()[0].jobs["job"]
        cut.start()
        job = fleet.finish()
        assert [round_.task_version for round_ in job.rounds] == ["1", "3", "3", "3"]

        off.start()
        wait_for(lambda: fleet.client.publications()[0].held == 3)
        wait_for(lambda: not any(code.kept for code in versions(fleet).values()))
        for agent in fleet.agents:
            assert len(list(agent.home.glob("published/tiny/*"))) == 1
            assert "code of tiny" not in fleet.device(agent.name).warnings


@pytest.mark.long
def test_a_package_reaches_a_device_with_only_data_and_other_tensors_stall_no_job(tmp_path):
    key, other = tmp_path / "key", tmp_path / "other"
    write_key(other, STRANGER)
    with Fleet(tmp_path) as fleet:
        first = trusting(fleet, "a", write_task(tmp_path / "own", 1), write_key(key))
        wary = fleet.add("wary", write_task(tmp_path / "own", 1))
        write_samples((home := tmp_path / "bare") / "data", 60, seed="bare")
        assert run_agent("trust", "add", key.with_suffix(".pub"), "--home", home).returncode == 0
        fleet.add("bare", "published:tiny")

        assert publish(fleet, write_task(tmp_path / "new", 9), other)["held"] == 0
        publish(fleet, write_task(tmp_path / "pkg", 2, package=True), key)
        wait_for(lambda: [versions(fleet)[name].version for name in ("a", "bare")] == ["2", "2"])
        fleet.submit(rounds=10**4, steps=3, devices_per_round=2, quorum=2, checkpoint="never")
        wait_for(lambda: fleet.client.job("job").rounds_done)

        publish(fleet, write_task(tmp_path / "pkg", 4, outputs=5, package=True), key)
        wait_for(lambda: [versions(fleet)[name].version for name in ("a", "bare")] == ["4", "4"])
        first.cut()
        first.start()
        done = fleet.client.job("job").rounds_done
        job = wait_for(lambda: (job := fleet.client.job("job")).rounds_done > done + 2 and job)
        assert {round_.task_version for round_ in job.rounds} == {"2"}
        assert "has other tensors than its model" in " ".join(job.advice)

        publish(fleet, write_task(tmp_path / "pkg", 5, package=True), key)
        wait_for(lambda: fleet.client.job("job").rounds[-1].task_version == "5")
        assert not (wary.home / "published").exists()
