"""Real agents under their owner's policy, on cloned cards, and receiving promoted models."""

import hashlib
import json
import os
import shutil

import psutil
import pytest

from emberfl_aggregator.store.database import open_sqlite
from emberfl_aggregator.store.tables import ParticipantRow
from emberfl_cli.local import LocalAgent
from tests.support.fleet import Fleet, events, run, wait_for
from tests.support.proxies import Relay
from tests.support.sysfs import monitor, supply, zone

ENDLESS = {"steps": 100_000, "checkpoint": 50_000, "params": {"step_seconds": 0.01}}


def configure(agent, text):
    with (agent.home / "settings.toml").open("a") as settings:
        settings.write(f"\n{text}\n")


def operator(fleet, *arguments):
    profile = {"EMBERFL_PROFILE": str(fleet.aggregator.state)}
    done = run("emberfl", *arguments, env=os.environ | profile)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.long
def test_a_draining_battery_saves_pauses_and_resumes_beside_broken_sensors(fleet, tmp_path):
    sysfs = tmp_path / "sys"
    supply(sysfs, "battery", type="Battery", capacity=10, status="Discharging")
    zone(sysfs, 0, "cpu0-thermal", temp=-256_000)
    zone(sysfs, 1, "cpu1-thermal")
    monitor(sysfs, 0, "ina3221", in1_label="VDD_IN", in1_input=5000, curr1_input=1000)
    moved = {f"EMBERFL_AGENT_{n.upper()}": str(tmp_path / n) for n in ("spool", "state")}
    agent = fleet.add("a", start=False, environment=moved)
    configure(agent, f'[policy]\nmin_charge = 30\n[sensors]\nsysfs = "{sysfs}"')
    as_installed = {path: path.stat().st_mtime_ns for path in (agent.home, *agent.home.rglob("*"))}

    def status(*options):
        return run(
            "emberfl-agent", "status", "--home", agent.home, *options, env=os.environ | moved
        )

    assert status().returncode == 3
    agent.start()
    wait_for(lambda: fleet.device("a").state == "paused")
    fleet.submit(**ENDLESS)
    assert "its battery is low" in operator(fleet, "fleet")
    assert "paused: its battery is low" in status().stdout
    assert fleet.device("a").job is None
    assert len(events(agent, "sensor_failed", sensor="temperature")) == 1

    supply(sysfs, "battery", capacity=80)
    wait_for(lambda: fleet.device("a").job)
    monitor(sysfs, 0, "ina3221", curr1_input=1800)
    wait_for(lambda: (fleet.device("a").step or 0) > 100)
    assert json.loads(status("--json").stdout)["work"]["step"] > 100
    supply(sysfs, "battery", capacity=20)
    wait_for(lambda: events(agent, "stopped"))
    saved = events(agent, "saved")[-1]["step"]
    assert saved > 100 and events(agent, "uploaded", step=saved)
    assert "a: paused: its battery is low" in fleet.client.job("job").reason

    supply(sysfs, "battery", capacity=80)
    wait_for(lambda: events(agent, "resumed", step=saved))
    assert (fleet.device("a").state, fleet.device("a").faults) == ("training", 0)
    assert {p: p.stat().st_mtime_ns for p in (agent.home, *agent.home.rglob("*"))} == as_installed

    fleet.aggregator.cut()
    with open_sqlite(fleet.aggregator.state / "emberfl.db").read() as session:
        measured = session.get_one(ParticipantRow, ("job", "a"))
    assert 0 < measured.joules_per_step < 10 * 4 * measured.step_seconds


@pytest.mark.slow
def test_a_device_that_dies_as_training_starts_backs_off(fleet):
    agent = fleet.add("a")
    fleet.submit(**ENDLESS)
    counters = agent.home / "state/faults.json"
    for cuts in (1, 2):
        wait_for(lambda: len(events(agent, "started", round=1) + events(agent, "resumed")) == cuts)  # noqa: B023
        agent.cut()
        rebooted = json.loads(counters.read_text()) | {"working_since_boot": "the boot before"}
        counters.write_text(json.dumps(rebooted))
        agent.start()
    wait_for(lambda: fleet.device("a").state == "paused")
    assert "keeps losing power" in fleet.device("a").pause_reason
    assert fleet.device("a").power_cuts == 2
    assert not psutil.Process(agent.pid).children()


@pytest.mark.slow
def test_a_cloned_card_is_reported_and_the_originals_round_goes_on(fleet, tmp_path):
    original = fleet.add("a", start=False)
    clone = LocalAgent(shutil.copytree(original.home, tmp_path / "clone"), "a")
    fleet.agents.append(clone)
    original.start()
    fleet.submit(devices_per_round=1, **ENDLESS)
    wait_for(lambda: fleet.device("a").step)
    clone.start()
    assert "cloned card" in wait_for(lambda: events(clone, "barred"))[0]["message"]
    assert "two agents use its identity" in operator(fleet, "fleet")
    step = wait_for(lambda: fleet.device("a").step)
    wait_for(lambda: fleet.device("a").step > step + 50)
    assert not events(original, "stopped") and not events(original, "barred")
    assert not events(clone, "uploaded")
    assert fleet.device("a").faults == 0


@pytest.mark.slow
def test_a_promoted_model_reaches_a_device_that_was_off_through_a_cut_and_a_cap(tmp_path):
    with Relay() as relay, Fleet(tmp_path, "--advertise", relay.url) as fleet:
        relay.target = fleet.aggregator.port
        trainer = fleet.add("trainer")
        late, capped = fleet.add("late", start=False), fleet.add("capped", start=False)
        configure(capped, '[policy]\ndaily_data = "5 MB"')
        settings = {"steps": 2, "checkpoint": "never", "evaluation_samples": 0}
        settings["final_evaluation"] = False  # It would wait for the two that are off.
        fleet.submit(devices_per_round=1, params={"hidden": 100_000}, **settings)
        fleet.finish()
        promoted = json.loads(operator(fleet, "job", "promote", "job", "--json"))
        assert promoted["awaited_by"] == ["capped", "late", "trainer"]
        wait_for(lambda: fleet.device("trainer").models == {"job": 1})
        fleet.client.export("job", tmp_path / "exported")
        model = (trainer.home / "models/job.safetensors").read_bytes()
        assert model == (tmp_path / "exported").read_bytes()
        assert hashlib.sha256(model).hexdigest() == promoted["sha256"]

        relay.rates["down"], before = 4e6, relay.passed["down"]
        relay.after(len(model) * 2 // 3, "down", late.cut)
        late.start()
        assert relay.tripped.wait(120)
        assert not list(late.home.glob("models/job.*"))
        late.start()
        wait_for(lambda: fleet.device("late").models == {"job": 1})
        assert (late.home / "models/job.safetensors").read_bytes() == model
        assert json.loads((late.home / "models/job.json").read_text())["round"] == 1
        assert relay.passed["down"] - before < 1.5 * len(model), "it went on from the cut"

        capped.start()
        wait_for(lambda: fleet.device("capped").state == "paused")
        assert "daily data" in fleet.device("capped").pause_reason
        rows = operator(fleet, "fleet").splitlines()[1:]
        assert ["job@none>1" in row for row in rows] == [True, False, False]
        assert all(" job@1 " in row for row in rows[1:])

        fleet.client.promote("job", 0)
        wait_for(lambda: fleet.device("late").models == {"job": 0})
        assert (late.home / "models/job.safetensors").read_bytes() != model
        assert fleet.device("capped").models == {}
