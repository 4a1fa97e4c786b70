"""Real agents build a job's first model from the seed, and download it only if theirs differs."""

import itertools

import pytest

from emberfl_aggregator.decisions import selection
from tests.support import first_models
from tests.support.fleet import events, wait_for

HIDDEN = 2000
SIZE = 4 * 21 * HIDDEN


def run(fleet, name, **settings):
    settings = {"steps": 3, "checkpoint": "adaptive", "final_evaluation": False} | settings
    fleet.submit(name, params={"hidden": HIDDEN}, **settings)
    view = fleet.finish(name)
    assert not any(closed.failed or closed.problems for closed in view.rounds)
    return view


@pytest.mark.slow
def test_the_first_model_is_downloaded_only_where_the_seed_does_not_give_it(fleet, tmp_path):
    a, b = fleet.add("a"), fleet.add("b")
    seeded = run(fleet, "seeded")
    assert seeded.spent.bytes_down == 0
    assert events(a, "seeded_built") and events(b, "seeded_built")
    assert not any(sent["step"] for sent in events(a, "uploaded"))

    given = run(fleet, "given", initial_weights=first_models.one_given_bias(tmp_path))
    assert given.spent.bytes_down > SIZE
    assert not events(a, "seeded_differs")


@pytest.mark.slow
def test_a_task_that_builds_another_model_each_time_trains_the_aggregators(fleet):
    agent = fleet.add("a", f"{first_models.__file__}:Unseeded")
    assert run(fleet, "job").spent.bytes_down > SIZE / 2
    assert len(events(agent, "seeded_differs")) == 1


@pytest.mark.slow
def test_a_newcomer_to_a_sparse_job_fetches_only_the_differences_since_the_seed(fleet):
    _, late = fleet.add("a"), fleet.add("late")
    wait_for(lambda: [device.state for device in fleet.client.devices()] == ["idle"] * 2)
    turns = [["a"]] * 6 + [["late"]]
    seed = next(
        seed
        for seed in itertools.count()
        if [selection.draw(["a", "late"], 1, seed, n) for n in range(7)] == turns
    )
    job = {"rounds": 6, "devices_per_round": 1, "reproducible": True, "seed": seed}
    view = run(fleet, "job", compression="sparse", **job)
    assert view.rounds[-1].delivered == ["late"] and events(late, "seeded_built")
    assert 0 < view.rounds[-1].bytes_down < SIZE / 3
