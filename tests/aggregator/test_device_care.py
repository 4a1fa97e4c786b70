"""Pauses, clones, promoted models and measured energy, as the aggregator sees them."""

import copy
import hashlib
import os

import pytest
from fastapi.testclient import TestClient

from emberfl_shared.tensors import from_safetensors
from tests.support.scripted import ok, weights


def promote(server, **query):
    return server.call("POST", "/jobs/job/promote", params=query)


def train(server, device, *values):
    for value in values:
        ok(device.deliver(weights(value)))
        server.settle()


def knock(device):
    body = {"run": f"run-{device.boots}", "tasks": [device.task], "telemetry": {}}
    return device.call("POST", "/check-in", json=body)


def clone_of(device):
    clone = copy.copy(device)
    clone.boots = 100
    return clone


def test_a_paused_device_is_shown_and_not_recruited_until_it_is_ready(server):
    ready, flat = server.join("ready", "flat")
    flat.check_in(pause="low_battery")
    server.start()
    assert server.job()["current"]["working"] == ["ready"]
    shown = server.fleet()["flat"]
    assert (shown["state"], shown["pause_reason"]) == ("paused", "its battery is low")
    assert flat.assignment().round == ready.assignment().round == 1
    assert server.fleet()["flat"]["pause_reason"] is None


@pytest.mark.slow
def test_a_pause_in_mid_round_keeps_the_work_and_is_no_fault(server):
    (device,) = server.join("a")
    server.start()
    assignment = device.assignment()
    ok(device.checkpoint(assignment, 5, b"sealed"))
    for _ in range(10):
        device.check_in(pause="too_hot")
        server.wait(50)
    assert "a: paused: it is too hot" in server.job()["reason"]
    assert server.fleet()["a"]["state"] == "paused"

    again = device.assignment()
    assert (again.id, again.checkpoint.step) == (assignment.id, 5)
    assert server.job()["current"]["problems"] == {}
    train(server, device, 1)
    assert server.job()["rounds"][0]["delivered"] == ["a"]
    assert (server.fleet()["a"]["faults"], server.fleet()["a"]["error"]) == (0, None)


def test_a_clone_is_shut_out_and_reported_and_the_original_keeps_its_round(server):
    (original,) = server.join("a")
    server.start()
    assignment, clone = original.assignment(), clone_of(original)
    clone.check_in()
    assert [original.assignment().id for _ in range(2)] == [assignment.id] * 2
    assert knock(clone).status_code == 409
    assert "cloned card" in server.fleet()["a"]["error"]

    server.wait(120)
    assert knock(clone).status_code == 409, "the original may be rebooting"
    assert original.reboot().assignment.id == assignment.id
    assert knock(clone).status_code == 409
    train(server, original, 1)
    assert server.job()["state"] == "finished"

    server.now += 3600
    ok(knock(clone))
    assert not server.fleet()["a"]["cloned"]


def test_a_reboot_at_a_new_address_keeps_the_name_the_history_and_the_checkpoint(server):
    (device,) = server.join("a")
    server.start()
    assignment = device.assignment()
    ok(device.checkpoint(assignment, 5, b"sealed"))
    for cuts in (1, 2):
        address = (f"127.0.0.{cuts + 1}", 40_000)
        server.http = TestClient(server.http.app, base_url="https://localhost/v1", client=address)
        device.telemetry = {"power_cuts": cuts}
        again = device.reboot().assignment
        assert (again.id, again.checkpoint.step) == (assignment.id, 5)
    assert [(name, d["faults"], d["cloned"]) for name, d in server.fleet().items()] == [
        ("a", 2, False)
    ]


def test_a_late_message_from_before_a_reboot_is_no_clone(server):
    (device,) = server.join("a")
    before = copy.copy(device)
    device.reboot()
    before.check_in()
    device.check_in()
    assert not server.fleet()["a"]["cloned"]


@pytest.mark.local_stores
def test_a_promoted_model_is_offered_until_it_is_held_and_outlives_its_round(server):
    (trainer,) = server.join("trainer")
    server.start(rounds=6, keep_models=2)
    train(server, trainer, 1, 2)
    assert ok(promote(server, round=1)).json()["awaited_by"] == ["trainer"]
    train(server, trainer, 3, 4, 5, 6)
    for blob in (server.state / "blobs/promoted").iterdir():
        os.utime(blob, (0, 0))
    server.restart()
    server.settle()

    (late,), (other,) = server.join("late"), server.join("other", task="another")
    (promotion,) = late.check_in(wait_seconds=50).promotions
    path = f"/promotions/{promotion.sha256}"
    content = ok(late.call("GET", path)).content
    assert hashlib.sha256(content).hexdigest() == promotion.sha256
    assert from_safetensors(content)["w"].tolist() == [1] * 4
    assert late.call("GET", path, {"range": "bytes=10-"}).content == content[10:]
    assert other.check_in().promotions == []
    assert other.call("GET", path).status_code == 404

    late.check_in(shelf={"held": [promotion.model_dump()]})
    assert knock(late).content == knock(other).content, "an idle check-in has not grown"
    fleet = server.fleet()
    assert (fleet["late"]["models"], fleet["late"]["models_awaited"]) == ({"job": 1}, {})
    assert (fleet["trainer"]["models"], fleet["trainer"]["models_awaited"]) == ({}, {"job": 1})

    newer = ok(promote(server)).json()
    server.settle()
    assert [p.round for p in late.check_in().promotions] == [6]
    kept = {f"promoted/{sha256}" for sha256 in (newer["sha256"], promotion.sha256)}
    assert {b for b in server.blobs() if "promoted" in b} == kept, "the one before can come back"


def test_promoting_what_does_not_exist_says_what_does(server):
    (device,) = server.join("a")
    ok(server.submit())
    assert "no model yet" in promote(server).json()["detail"]
    ok(device.initialize(weights(), {}))
    server.settle()
    assert "rounds 0 to 0 only" in promote(server, round=7).json()["detail"]
