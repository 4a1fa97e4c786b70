"""Epochs, frozen bases, local tensors and the other hooks, on a simulated fleet."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from emberfl_shared.errors import EmberError
from emberfl_shared.statistics import model_notes
from emberfl_shared.tensors import to_safetensors
from emberfl_simulator.run import with_training
from emberfl_simulator.sizes import WHOLE_MODEL_RATIO
from emberfl_simulator.study import runs_of
from emberfl_simulator.training import splits
from tests.support.samples import write_samples
from tests.support.scenarios import simulate, table

HOOKED = Path(__file__).with_name("hooked_tasks.py")
NORMED = f"{HOOKED.parents[1]}/support/normed.py:Normed"


@pytest.fixture
def train(tmp_path):
    write_samples(tmp_path / "data", 160, seed=0)

    def train(task, split="iid", on_round=lambda: None, saved="model", **job):
        source = task if ":" in task else f"{HOOKED}:{task}"
        training = {"data": "data", "source": source, "split": split, "shards": 1}
        job = {"task": "tiny", "rounds": 2, "devices_per_round": 4, "batch_size": 8} | job
        (run,) = runs_of(table(job, {"count": 4}, training=training), tmp_path)
        with ThreadPoolExecutor(1) as pool:
            result = with_training(run.scenario, pool, tmp_path / saved, on_round)
        (tmp_path / saved).unlink()
        return result

    return train


def test_each_device_takes_the_time_of_its_own_epochs():
    job = {"rounds": 1, "epochs": 2, "batch_size": 10, "accumulate": 3, "reproducible": True}
    devices = {"count": 2, "samples": {"values": [60, 301]}}
    run = simulate(job | {"devices_per_round": 2}, devices)
    assert run.cost.steps == 2 * (2 + 11)
    assert run.seconds == pytest.approx(2 * 11 * 3)
    with pytest.raises(EmberError, match="epochs needs `samples`"):
        simulate(job | {"devices_per_round": 2})


def test_a_frozen_base_is_fetched_once_by_those_that_cannot_build_it():
    def fetched(**devices):
        model = {"size": 0, "frozen_size": "100MB"}
        run = simulate({"rounds": 5, "deadline": 1e4}, devices, model=model)
        assert not run.cost.bytes_up
        return run.cost.bytes_down / (100e6 * WHOLE_MODEL_RATIO), run.cost.faults

    assert fetched() == (pytest.approx(10), 0)
    assert fetched(builds_frozen=True) == (0, 0)
    bases, faults = fetched(faults={"probability": 0.01}, spool_loss=1)
    assert faults and bases == pytest.approx(10 + faults)


@pytest.mark.slow
def test_a_base_from_initial_weights_is_measured(train, tmp_path):
    def starting_with(name, size):
        weights = tmp_path / f"{name}.safetensors"
        weights.write_bytes(to_safetensors({name: np.ones(size, np.float32)}))
        return train(NORMED, steps=1, initial_weights=str(weights))

    built, given = starting_with("2.bias", 3), starting_with("1.bias", 2)
    assert given.cost.bytes_down - built.cost.bytes_down == pytest.approx(
        4 * 16 * WHOLE_MODEL_RATIO
    )


def test_local_tensors_last_through_a_stop_and_are_scored_on_their_own_classes(train):
    def stop():
        raise KeyboardInterrupt

    job = {"split": "shards", "epochs": 1, "learning_rate": 0.3}
    personal = train("Personal", **job)
    assert personal.cost.steps == 2 * 4 * 5
    assert personal.evaluation.samples == 40 and personal.evaluation.device_count == 4
    assert personal.metrics["accuracy"] > train("Tiny", **job).metrics["accuracy"] + 0.1
    with pytest.raises(KeyboardInterrupt):
        train("Personal", on_round=stop, **job)
    assert train("Personal", **job) == personal


@pytest.mark.slow
def test_a_device_that_has_not_trained_its_local_tensors_is_not_scored(train):
    run = train("Everything", "dirichlet", steps=2, rounds=1, devices_per_round=2)
    assert sorted(run.evaluation.devices) == run.rounds[0].delivered
    assert run.evaluation.missing_count == 2


def test_data_that_depends_on_the_device_cannot_be_dealt_out(train):
    with pytest.raises(EmberError, match='split = "folders"'):
        train("ByDevice", steps=1)


@pytest.mark.parametrize("seed", range(5))
def test_every_test_sample_goes_to_one_device_that_trains_on_its_class(seed):
    chance = np.random.default_rng(seed)
    labels, test_labels = np.sort(chance.integers(5, size=200)), chance.integers(6, size=90)
    shares = np.array_split(np.arange(200), 7)
    dealt = splits.alike(shares, labels, test_labels, seed)
    assert sorted(np.concatenate(dealt)) == list(range(90))
    for share, own in zip(shares, dealt, strict=True):
        assert set(test_labels[own]) <= {*labels[share], 5}


@pytest.mark.slow
def test_statistics_are_pooled_first_or_carried_by_initial_weights(train, tmp_path):
    assert train("Normalised", "shards", steps=2, statistics=True).rounds[-1].loss < 10
    with pytest.raises(EmberError, match="statistics = true"):
        train("Normalised", steps=2)
    tiny_spread = {"x": {"count": 1, "mean": [0] * 16, "std": [1e-3] * 16}}
    weights, notes = tmp_path / "earlier.safetensors", model_notes.metadata("tiny", {}, tiny_spread)
    save_file({"2.bias": np.zeros(4, np.float32)}, weights, notes)
    assert train("Normalised", steps=1, rounds=1, initial_weights=str(weights)).rounds[0].loss > 10
