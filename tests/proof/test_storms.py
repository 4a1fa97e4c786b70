"""A few of the schedules that `python -m benchmarks.storms` runs by the thousand."""

from collections import Counter
from contextlib import closing
from dataclasses import replace

import pytest

from emberfl_aggregator.decisions import rounds
from emberfl_aggregator.decisions.orchestration import driver
from emberfl_aggregator.store.stores import Stores, StoreUrls
from tests.proof.machine_storm import MachineStorm
from tests.proof.masked_storm import MaskedStorm
from tests.proof.repeating_storm import RepeatingMaskedStorm, RepeatingStorm
from tests.proof.service_storm import ServiceStorm
from tests.support.servers import chosen_urls

SEEDS, MASKED_SEED = (3, 4, 5, 6, 26), 0


@pytest.fixture
def stores(tmp_path):
    opened = Stores(StoreUrls(tmp_path, **chosen_urls()))
    with closing(opened.database):
        yield opened


def test_storms_on_the_state_machine():
    seen = sum((MachineStorm(seed).run().seen for seed in range(500)), Counter())
    assert min(seen[what] for what in ("stand-ins", "closed with late work", "clock jumps")) > 50
    assert MachineStorm(7).run().trace == MachineStorm(7).run().trace


def test_a_machine_that_lets_a_failure_undo_a_delivery_is_caught(monkeypatch):
    def careless(round_, devices, _origins, to):
        return replace(round_, places={**round_.places, **dict.fromkeys(devices, to)})

    monkeypatch.setattr(rounds, "_move", careless)
    with pytest.raises(AssertionError, match="lost or made up"):
        for seed in range(100):
            MachineStorm(seed).run()


@pytest.mark.long
def test_storms_on_the_service(stores):
    storms = [ServiceStorm(seed, stores).run() for seed in SEEDS]
    seen = sum((storm.seen for storm in storms), Counter())
    wanted = ("aggregator crashes", "late updates", "calls for a stand-in", "second jobs")
    assert all(seen[what] for what in (*wanted, "wrong labels caught"))
    seed, shortest = min(zip(SEEDS, storms, strict=True), key=lambda pair: len(pair[1].trace))
    assert ServiceStorm(seed, stores).run().trace == shortest.trace


@pytest.mark.slow
def test_a_service_that_forgets_a_late_update_is_caught(stores, monkeypatch):
    move = driver.move_assignment

    def forgetful(job, assignment, to, counted_in=None):
        move(job, assignment, to, counted_in if counted_in == assignment.round else None)

    monkeypatch.setattr(driver, "move_assignment", forgetful)
    with pytest.raises(AssertionError, match=r"acknowledged and lost|short of its quorum"):
        for seed in SEEDS:
            ServiceStorm(seed, stores).run()


@pytest.mark.slow
def test_a_storm_on_masked_rounds(stores):
    seen = MaskedStorm(MASKED_SEED, stores).run().seen
    assert seen["aggregator crashes"] and seen["key holders cut in mid-answer"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "storm", [RepeatingStorm, pytest.param(RepeatingMaskedStorm, marks=pytest.mark.long)]
)
def test_a_storm_on_repeating_jobs(stores, storm):
    seen = storm(0, stores).run().seen
    assert seen["aggregator crashes"] and seen["clock jumps"]
