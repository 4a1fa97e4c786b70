"""Secure aggregation with real processes: its result, cuts of every party, and what it leaves."""

import json
import sqlite3
import struct
from collections import defaultdict
from contextlib import closing, suppress
from types import SimpleNamespace

import numpy as np
import pytest

from emberfl_aggregator.decisions import selection
from emberfl_aggregator.service.upkeep import backup
from emberfl_aggregator.store.stores import DATABASE_FILE, StoreUrls
from emberfl_shared import codec
from emberfl_shared.errors import BadBlobError
from emberfl_shared.privacy.grid import grid_for
from emberfl_shared.privacy.rounding import Rounding
from emberfl_shared.tensors import from_safetensors
from tests.support.fleet import Fleet, events, wait_for
from tests.support.masked import layout_of
from tests.support.masked_fleet import SECURE, add_key_holder

pytestmark = [pytest.mark.slow, pytest.mark.local_stores]

SAMPLES = {"a": 40, "b": 60, "c": 150}
JOB = {"rounds": 2, "reproducible": True, "keep_models": 5, "params": {"hidden": 256}}
LARGEST = "0.weight"
CHANCE = 0.15  # a correlation that 4,096 random signs do not reach in a billion tries


def model_of(fleet, job, number):
    models = fleet.aggregator.state / "blobs/jobs" / job / "models"
    return from_safetensors((models / fleet.client.round(job, number).model_sha256).read_bytes())


def uploads_in(state):
    """Each upload put together again, by its device and whether it is a checkpoint."""
    query = (
        "SELECT device, is_checkpoint, key FROM segments JOIN uploads USING (assignment, sha256) "
        "JOIN assignments ON id = assignment ORDER BY segments.offset"
    )
    found = defaultdict(bytes)
    with closing(sqlite3.connect(state / DATABASE_FILE)) as database:
        for device, is_checkpoint, key in database.execute(query):
            if (
                blob := state / "blobs" / key
            ).exists():  # A backup leaves out those that are spent.
                found[device, bool(is_checkpoint)] += blob.read_bytes()
    return found


def loot(fleet, name):
    """All that a thief of the aggregator would have, but for the models, which are the result."""
    state, copy = fleet.aggregator.state, fleet.folder / name
    assert not backup.back_up(StoreUrls(state), copy).faults
    taken = [json.dumps(fleet.aggregator.log).encode(), *uploads_in(copy).values()]
    for path in (path for folder in (state, copy) for path in folder.rglob("*")):
        with suppress(FileNotFoundError, IsADirectoryError):
            taken += [] if path.parent.name == "models" else [path.read_bytes()]
    return taken


def readings(content, base):
    """The signs of its numbers: as a tensor stream, and as words of any width at any offset."""
    with suppress(BadBlobError):
        yield np.sign(codec.decode([content], base)[LARGEST] - base[LARGEST]).ravel()
    signs = np.where(np.frombuffer(content, np.int8) < 0, -1.0, 1.0)
    yield from (signs[start::width] for width in (1, 2, 4, 8) for start in range(width))


def likeness(contents, change, base):
    """The highest correlation with the signs of `change`, at any place in any reading."""
    wanted = np.sign(change).ravel() - np.sign(change).mean()
    best = 0.0
    for signs in (s for content in set(contents) for s in readings(content, base)):
        if signs.size >= wanted.size:
            size = 1 << signs.size.bit_length()
            sums = np.fft.irfft(np.fft.rfft(signs, size) * np.fft.rfft(wanted, size).conj())
            best = max(best, np.abs(sums).max() / np.abs(wanted).sum())
    return best


def holds_number(contents, number):
    forms = [repr(number)[:9].encode(), *(struct.pack(f"{order}d", number) for order in "<>")]
    return any(form in content for content in contents for form in forms)


@pytest.fixture(scope="module")
def calm(tmp_path_factory):
    """The same job under masks and then plain, each stolen while round 1's updates are in."""
    with Fleet(tmp_path_factory.mktemp("calm")) as fleet:
        agents = {name: fleet.add(name, samples=count) for name, count in SAMPLES.items()}
        holder = add_key_holder(fleet)
        holder.cut()
        fleet.submit("secure", **JOB, **SECURE)
        wait_for(lambda: "waiting for the key holder" in fleet.client.job("secure").reason)
        seen = SimpleNamespace(masked=loot(fleet, "frozen"))
        assert {(name, False) for name in SAMPLES} <= uploads_in(fleet.folder / "frozen").keys()
        holder.start()
        seen.secure = fleet.finish("secure")
        seen.masked += loot(fleet, "finished")

        # So that the others' updates stay in the store. The first one drawn makes the model.
        last = agents[selection.draw(SAMPLES, len(SAMPLES), 0, 0)[-1]]
        last.cut()
        fleet.submit("plain", **JOB)
        wait_for(lambda: holds_up(fleet, last))
        seen.plain_loot, seen.base = loot(fleet, "plain"), model_of(fleet, "plain", 0)
        sent = uploads_in(fleet.folder / "plain")
        seen.updates = [
            codec.decode([sent[n, False]], seen.base) for n in SAMPLES if n != last.name
        ]
        with closing(sqlite3.connect(fleet.folder / "plain" / DATABASE_FILE)) as database:
            results = "SELECT result FROM assignments WHERE job = 'plain' AND counted_in = 1"
            seen.losses = [json.loads(result)["loss"] for (result,) in database.execute(results)]
        last.start()
        seen.plain = fleet.finish("plain")
        seen.models = [model_of(fleet, job, 2) for job in ("secure", "plain")]
    return seen


def holds_up(fleet, off):
    current = fleet.client.job("plain").current
    return current.number == 1 and set(current.delivered) == SAMPLES.keys() - {off.name}


def test_the_secure_job_gives_the_plain_jobs_model_losses_and_scores(calm):
    secure, plain = calm.models
    for name, tensor in plain.items():
        np.testing.assert_allclose(secure[name], tensor, rtol=0, atol=2e-4)
    for masked, clear in zip(calm.secure.rounds, calm.plain.rounds, strict=True):
        assert masked.loss == pytest.approx(clear.loss, rel=1e-3)
    assert calm.secure.metrics == pytest.approx(calm.plain.metrics, abs=1e-3)
    assert (calm.secure.evaluation.devices, calm.secure.evaluation.device_count) == ({}, 3)


def test_a_thief_finds_no_devices_update_or_loss_where_a_plain_job_gives_both(calm):
    base = calm.base
    for update, loss in zip(calm.updates, calm.losses, strict=True):
        change = update[LARGEST] - base[LARGEST]
        assert likeness(calm.masked, change, base) < CHANCE
        assert not holds_number(calm.masked, loss)
        assert holds_number(calm.plain_loot, loss)
    assert likeness(calm.plain_loot, change, base) > 0.9
    layout = layout_of(base)
    without_masks = Rounding(layout, grid_for(layout, 3, None), 3).vector(base, update, 60)
    assert likeness([b"".join(without_masks.values())], change, base) > 0.5


def test_another_fleet_makes_the_same_bytes_through_cuts_of_every_party(calm, fleet):
    first, *_ = [fleet.add(name, samples=count) for name, count in SAMPLES.items()]
    holders = [add_key_holder(fleet, name) for name in ("one", "two")]
    holders[1].cut()
    fleet.submit("secure", **JOB, **SECURE)

    def cut(*services):
        for service in services:
            service.cut()
        for service in services:
            service.start()

    wait_for(lambda: events(first, "saved"))
    cut(first)
    wait_for(lambda: events(holders[0], "unmasked"))
    cut(fleet.aggregator, holders[0])
    holders[1].start()
    wait_for(lambda: events(holders[1], "unmasked"))
    cut(holders[1], fleet.aggregator)
    wait_for(lambda: events(first, "saved", round=2))
    cut(fleet.aggregator, *fleet.agents)
    stormy = fleet.finish("secure")
    assert [r.model_sha256 for r in stormy.rounds] == [r.model_sha256 for r in calm.secure.rounds]
    assert stormy.metrics == calm.secure.metrics
    assert not events(fleet.aggregator, "round_dropped")


@pytest.mark.long
def test_an_awkward_model_and_a_slow_device_are_learned_with_default_settings(fleet):
    for name, count in SAMPLES.items():
        fleet.add(name, "Awkward", samples=count)
    fleet.add("slow", "Awkward", environment={"TASK_SLOWDOWN": "100"})
    add_key_holder(fleet)
    settings = {"rounds": 3, "devices_per_round": 10, "params": {"step_seconds": 0.002}}
    fleet.submit(task="awkward", **settings, **SECURE)
    job = fleet.finish()
    assert [round_.delivered for round_ in job.rounds] == [[*SAMPLES, "slow"]] * 3
    assert job.rounds[-1].loss < job.rounds[0].loss
    assert job.metrics["accuracy"] > 0.8
