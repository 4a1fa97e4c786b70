"""`emberfl-agent doctor`, and a torch that the processor cannot run."""

import json
import os
import shutil
from types import SimpleNamespace

import pytest

from emberfl_agent.commands.doctor import check_clock, check_disk, check_paths
from emberfl_agent.storage.home import AgentSettings
from emberfl_shared.wire.troubles import ERROR_MEANINGS
from tests.support.fleet import TASKS, events, run, wait_for

FLAWED = TASKS.with_name("flawed.py")


def doctor(home, *options, **environment):
    arguments = ("doctor", "--home", home, "--json", *options)
    done = run("emberfl-agent", *arguments, env=os.environ | environment)
    verdict = json.loads(done.stdout)
    findings = {finding["check"]: finding for finding in verdict["findings"]}
    failed = [finding for finding in findings.values() if finding["status"] == "failed"]
    assert done.returncode == bool(failed) == (not verdict["ok"])
    assert all(finding["remedy"] for finding in failed)
    return findings


def with_torch_replaced(tmp_path, code):
    (tmp_path / "torch.py").write_text(code)
    return doctor(
        tmp_path / "home", "--task", "mnist", "--data", tmp_path, PYTHONPATH=str(tmp_path)
    )


def test_a_torch_that_dies_at_import_is_named_before_joining(tmp_path):
    findings = with_torch_replaced(tmp_path, "import signal; signal.raise_signal(signal.SIGILL)")
    assert findings["torch"]["error"] == "illegal_instruction"
    assert "torch==2.9.1" in findings["torch"]["remedy"]
    assert findings["link"]["status"] == findings["task mnist"]["status"] == "skipped"
    assert not (tmp_path / "home").exists()


def test_a_missing_torch_and_bad_settings_are_both_named(tmp_path):
    (tmp_path / "home").mkdir()
    (tmp_path / "home" / "settings.toml").write_text('accelerator = "tpu"')
    findings = with_torch_replaced(tmp_path, "raise ModuleNotFoundError('No module named torch')")
    assert findings["torch"]["error"] == "missing_package"
    assert "'auto', 'cpu' or 'cuda'" in findings["settings"]["detail"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "status", "error"),
    [
        (f"{FLAWED}:IllegalStep", "failed", "illegal_instruction"),
        (f"{FLAWED}:NeedsParams", "warning", None),
        pytest.param(f"{FLAWED}:Absent", "failed", "task_error", marks=pytest.mark.long),
        pytest.param("mnist", "failed", "bad_data", marks=pytest.mark.long),
    ],
    ids=["SIGILL", "params", "no class", "no data"],
)
def test_a_task_that_cannot_take_a_step(tmp_path, task, status, error):
    findings = doctor(tmp_path / "home", "--task", task, "--data", tmp_path)
    assert findings["torch"]["status"] == "ok"
    assert (findings[f"task {task}"]["status"], findings[f"task {task}"]["error"]) == (
        status,
        error,
    )


def test_a_configured_sensor_that_gives_no_reading_fails(tmp_path):
    (tmp_path / "home").mkdir()
    (tmp_path / "home" / "settings.toml").write_text(f'[sensors]\nfile = "{tmp_path}/charge"')
    findings = with_torch_replaced(tmp_path, "raise ImportError").values()
    failed = [f for f in findings if f["check"].startswith("sensor") and f["status"] == "failed"]
    assert any("charge" in finding["detail"] for finding in failed)


def test_the_clock_and_the_disk(tmp_path, monkeypatch):
    assert [check_clock(now, 1.7e9).status for now in (0, 1.7e9)] == ["warning", "ok"]
    (tmp_path / "file").touch()
    assert check_disk(tmp_path / "file" / "spool").status == "failed"
    for free, status in ((1 << 20, "failed"), (100 << 20, "warning"), (1 << 30, "ok")):
        monkeypatch.setattr(shutil, "disk_usage", lambda _, free=free: SimpleNamespace(free=free))
        assert check_disk(tmp_path / "spool").status == status


@pytest.mark.long
def test_it_leaves_a_running_round_alone_and_sees_the_link_go(fleet, tmp_path):
    agent = fleet.add("pi")
    fleet.submit(steps=100_000, checkpoint=50, params={"step_seconds": 0.05})
    wait_for(lambda: events(agent, "started"))
    findings = doctor(agent.home)
    assert {findings[check]["status"] for check in ("link", "torch", "task tiny")} == {"ok"}
    assert findings["task tiny"]["detail"].startswith("60 samples")
    step = fleet.device("pi").step
    wait_for(lambda: fleet.device("pi").step > step)
    assert len(events(agent, "started")) == 1 and not events(agent, "resumed")
    assert fleet.device("pi").faults == 0

    (tmp_path / "torch.py").write_text("raise ImportError")  # The rest is about the link alone.
    fleet.client.steer_device("pi", "revoke")
    assert "revoked" in doctor(agent.home, PYTHONPATH=str(tmp_path))["link"]["detail"]
    fleet.aggregator.cut()
    link = doctor(agent.home, PYTHONPATH=str(tmp_path))["link"]
    assert link["status"] == "failed" and str(fleet.aggregator.port) in link["detail"]


@pytest.mark.slow
def test_an_agent_outlives_an_illegal_instruction_explains_it_and_backs_off(fleet):
    agent = fleet.add("pi", "Faulty")
    (agent.home / "data" / "fault").write_text("SIGILL")
    fleet.submit(task="faulty")
    # It hands the work back and rests, rather than start one trainer after another.
    wait_for(lambda: (pi := fleet.device("pi")).error and pi.state == "idle")
    environment = {"EMBERFL_PROFILE": str(fleet.aggregator.state), "COLUMNS": "250"}
    shown = run("emberfl", "fleet", env=os.environ | environment).stdout
    assert "built for a newer processor" in shown
    (agent.home / "data" / "fault").unlink()
    fleet.finish()
    assert agent.running and len(events(agent, "up")) == 1
    assert events(agent, "failed", error="illegal_instruction")


def test_the_docs_give_a_remedy_for_every_kind_of_error():
    page = (TASKS.parents[2] / "docs" / "troubleshooting.md").read_text()
    assert [kind for kind in ERROR_MEANINGS if f"\n| `{kind}` |" not in page] == []


def test_paths_that_the_service_does_not_see_are_named():
    tasks = {"a": {"source": "mnist", "data": "/tmp/a"}, "b": {"source": "mnist", "data": "/tmpb"}}
    settings = AgentSettings(sensors={"pisugar": "/tmp/pisugar-server.sock"}, tasks=tasks)
    named = [finding.detail.split()[-1] for finding in check_paths(settings)]
    assert named == ["/tmp/pisugar-server.sock", "/tmp/a"]
