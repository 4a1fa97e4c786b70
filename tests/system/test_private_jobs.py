"""Differential privacy with real processes: under masks, through cuts, and by an owner's word."""

import shutil

import pytest

from emberfl_agent.storage.home import Home
from emberfl_agent.storage.privacy_ledger import PrivacyLedger
from tests.support.fleet import events, wait_for
from tests.support.masked_fleet import add_key_holder
from tests.support.warm import run_agent

pytestmark = pytest.mark.slow

BOTH = {"secure_aggregation": True, "epsilon": 8}


def test_masks_and_noise_through_a_cut_on_a_device_that_demands_both(fleet):
    add_key_holder(fleet)
    strict = fleet.add("strict", samples=200, start=False)
    with Home(strict.home).settings_path.open("a") as settings:
        settings.write("\n[privacy]\nsecure_aggregation = true\nepsilon = 8\n")
    strict.start()
    for name, samples in (("small", 60), ("large", 400)):
        fleet.add(name, samples=samples)

    fleet.submit("plain", final_evaluation=False)
    assert "demands secure_aggregation" in fleet.finish("plain").left_out["strict"]

    slow = {"params": {"step_seconds": 0.02}, "batch_size": 32, "learning_rate": 0.5}
    fleet.submit(rounds=2, steps=30, privacy=BOTH, **slow)
    wait_for(lambda: any(e["step"] for e in events(strict, "uploaded")))
    strict.cut()
    shutil.rmtree(strict.home / "spool")
    strict.start()
    view = fleet.finish()
    assert events(strict, "resumed") and [round_.updates for round_ in view.rounds][:2] == [3, 3]
    assert 0.9 * 8 <= view.privacy.epsilon_spent <= 8 and view.privacy.accuracy_noise < 0.1
    assert view.evaluation.metrics.keys() == {"accuracy"} and view.metrics["accuracy"] > 0.6
    assert PrivacyLedger(Home(strict.home).ledger).read().account("job").turns == 2
    assert "of 8 spent" in run_agent("status", "--home", strict.home).stdout

    fleet.submit("more", privacy=BOTH)
    wait_for(lambda: "whole life" in (fleet.device("strict").error or ""))
