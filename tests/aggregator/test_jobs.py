import hashlib

import numpy as np
import pytest

from emberfl_shared import codec
from emberfl_shared.tensors import to_safetensors
from tests.support.scripted import ok, weights


def detail(reply):
    assert reply.is_client_error
    return reply.json()["detail"]


def finish_round(server, value=1):
    for device in server.devices:
        if device.assignment():
            ok(device.deliver(weights(value)))
    server.settle()


def test_a_task_that_no_device_has_is_refused(server):
    assert "join a device first" in detail(server.submit())
    server.join("a", task="mnist")
    assert "did you mean 'mnist'" in detail(server.submit(task="mnsit"))
    assert ok(server.call("GET", "/jobs")).json()["items"] == []


def test_submitting_again_changes_nothing_and_a_clash_is_refused(server):
    server.join("a")
    assert [server.submit().status_code for _ in range(2)] == [201, 200]
    assert "already named" in detail(server.submit(rounds=9))


def test_a_fleet_smaller_than_the_cohort_still_trains(server):
    server.join("a", "b")
    server.start(devices_per_round=10)
    finish_round(server)
    assert server.job()["state"] == "finished"


@pytest.mark.slow
def test_the_first_device_awake_cannot_finish_a_round_alone(server):
    a, *_ = server.join(*"abcd")
    server.start(rounds=2)
    finish_round(server)
    ok(a.deliver(weights()))
    server.wait(200, alive=[a])
    assert server.job()["rounds_done"] == 1


@pytest.mark.slow
def test_a_reproducible_cohort_does_not_depend_on_who_is_online(tmp_path, server):
    devices = server.join(*"abcde")
    assert "5 offer" in detail(server.submit(reproducible=True, devices_per_round=6))
    server.start(reproducible=True, devices_per_round=2, rounds=2)
    cohort = server.job()["current"]["working"]
    others = [device for device in devices if device.name not in cohort]
    server.wait(240, alive=[*others, *server.join("newcomer")])
    assert server.job()["current"]["working"] == cohort


def test_pause_stops_the_clock_and_keeps_the_work(server):
    a, b = server.join("a", "b")
    server.start()
    ok(a.deliver(weights(2)))
    server.wait(30, alive=[b])
    assignment = b.assignment()
    ok(server.call("POST", "/jobs/job/pause"))
    orders = b.check_in()
    assert (orders.assignment, orders.keep) == (None, [assignment.id])
    ok(b.checkpoint(assignment, 9, b"sealed"))
    server.wait(200, alive=[b])
    server.restart(after=500)
    ok(server.call("POST", "/jobs/job/resume"))
    resumed = b.assignment()
    assert (resumed.id, resumed.checkpoint.step, resumed.seconds_left) == (assignment.id, 9, 70)


def test_cancel_ends_the_work_and_keeps_the_model(server):
    [a] = server.join("a")
    server.start(rounds=3)
    finish_round(server, 5)
    ok(a.checkpoint(a.assignment(), 1, b"sealed"))
    for _ in range(2):
        ok(server.call("POST", "/jobs/job/cancel"))
    server.settle()
    assert a.check_in().keep == []
    assert not [key for key in server.blobs() if key.startswith("uploads") or ".from-" in key]
    assert server.model()["w"].tolist() == [5] * 4
    assert "it is cancelled" in detail(server.call("POST", "/jobs/job/resume"))


def test_an_update_takes_effect_from_the_next_round(server):
    [a] = server.join("a")
    server.start()
    ok(server.call("PATCH", "/jobs/job", json={"rounds": 2, "deadline": "1h"}))
    assert "quorum (5)" in detail(server.call("PATCH", "/jobs/job", json={"quorum": 5}))
    assert a.assignment().seconds_left == 100
    finish_round(server)
    assert a.assignment().seconds_left == 3600


def test_two_jobs_share_a_device_in_turn(server):
    [a] = server.join("a")
    server.start(rounds=3)
    ok(server.submit("other", rounds=1))
    finish_round(server)
    assert a.assignment().job == "other"


def test_spent_blobs_are_collected(server):
    [a] = server.join("a")
    server.start(rounds=9, keep_models=2)
    for number in range(1, 6):
        for step in (1, 2, 3):
            ok(a.checkpoint(a.assignment(), step, bytes([number, step])))
        assert len([key for key in server.blobs() if key.startswith("uploads")]) == 1
        finish_round(server, number)
    assert [key.split("/")[2] for key in server.blobs()] == ["layouts", "models", "models"]
    assert server.model(round=4)["w"].tolist() == [4] * 4
    assert "rounds 4 to 5" in detail(server.call("GET", "/jobs/job/model?round=3"))


def test_a_model_comes_as_a_difference_from_the_one_that_a_device_has(server):
    model = {"w": np.random.default_rng(0).normal(size=10_000).astype(np.float32)}
    [a] = server.join("a")
    server.start(model, rounds=2)
    old = a.assignment().model
    ok(a.deliver({"w": model["w"] * np.float32(1.0001)}))
    server.settle()
    new = a.assignment()
    assert new.bases == [old]
    reply = ok(a.call("GET", f"/assignments/{new.id}/models/{new.model}?base={old}"))
    assert len(reply.content) < 0.5 * model["w"].nbytes
    assert codec.decode([reply.content], model)["w"].tobytes() == server.model()["w"].tobytes()


def uploaded(server, tensors):
    content = to_safetensors(tensors)
    sha256 = hashlib.sha256(content).hexdigest()
    ok(server.call("PUT", f"/weights/{sha256}", content=content))
    return f"sha256:{sha256}"


def test_initial_weights_may_leave_tensors_out_and_an_earlier_job_may_stand_in(server):
    [a] = server.join("a")
    seeded = {"body": np.zeros(3, np.float32), "head": np.ones(2, np.float32)}
    pretrained = uploaded(server, {"body": np.full(3, 5, np.float16)})
    server.start(seeded, {"body": "frozen"}, initial_weights=pretrained)
    ok(a.deliver({"head": np.full(2, 8, np.float32)}))
    server.settle()
    assert {k: v.tolist() for k, v in server.model().items()} == {"body": [5] * 3, "head": [8] * 2}

    wider = seeded | {"head": np.ones(4, np.float32)}
    server.start(wider, name="next", initial_weights="job:job", reinitialize=["he*"])
    assert [v.tolist() for v in server.model("next").values()] == [[5] * 3, [1] * 4]


@pytest.mark.parametrize(
    ("given", "cause"),
    [({"module.w": np.zeros(4)}, "task's model lacks"), ({"w": np.zeros(9)}, "float32 [4]")],
)
def test_initial_weights_of_another_model_fail_the_job(server, given, cause):
    server.join("a")
    server.start(initial_weights=uploaded(server, given))
    assert (server.job()["state"], cause in server.job()["reason"]) == ("failed", True)


def test_a_pickle_is_not_taken_for_weights(server):
    content = b"PK\x03\x04" + bytes(100)
    reply = server.call("PUT", f"/weights/{hashlib.sha256(content).hexdigest()}", content=content)
    assert "must be a safetensors file" in detail(reply)


def test_a_stuck_round_is_freed_by_a_lower_quorum_or_a_smaller_fleet(server):
    a, *_ = server.join(*"abcd")
    server.start(rounds=2, quorum=3, deadline=8)
    ok(a.deliver(weights()))
    server.wait(12, alive=[a])
    ok(server.call("PATCH", "/jobs/job", json={"quorum": 1}))
    server.settle()
    assert server.job()["rounds_done"] == 1
    assert server.submit(rounds=2, quorum=3, deadline=8).status_code == 200


def test_a_reproducible_job_outlives_a_revoked_device(server):
    server.join(*"abc")
    server.start(reproducible=True, devices_per_round=2)
    gone = server.job()["current"]["working"][0]
    ok(server.call("POST", f"/devices/{gone}/revoke"))
    server.devices = [device for device in server.devices if device.name != gone]
    finish_round(server)
    assert server.job()["rounds"][0]["delivered"] == [device.name for device in server.devices]


def test_a_revoked_devices_update_is_withdrawn(server):
    a, b = server.join("a", "b")
    server.start()
    ok(a.deliver(weights(1000)))
    ok(b.deliver(weights(2)))
    ok(server.call("POST", "/devices/a/revoke"))
    server.settle()
    assert server.model()["w"].tolist() == [2] * 4


@pytest.mark.slow
def test_a_hung_trainer_gets_a_stand_in(server):
    devices = server.join("a", "b")
    ok(server.submit())
    server.wait(190, alive=devices)
    assert all(device.assignment() for device in devices)
    assert "makes no progress" in server.job()["reason"]


def test_a_job_that_always_diverges_fails(server):
    [a] = server.join("a")
    server.start()
    for _ in range(2):
        ok(a.put(a.assignment(), "failure", error="diverged"))
        server.wait(8, alive=[a])
    assert (server.job()["state"], "learning_rate" in server.job()["reason"]) == ("failed", True)
    nan = uploaded(server, weights(np.nan))
    assert "holds NaN" in detail(server.submit("next", initial_weights=nan))


def test_a_finished_job_does_not_show_an_older_models_score(server):
    [a] = server.join("a")
    server.start(rounds=2)
    for _ in range(2):
        ok(a.deliver(weights(), evaluation={"samples": 1, "metrics": {"accuracy": 0.5}}))
        server.settle()
    assert (server.job()["state"], server.job()["metrics"]) == ("finished", {})


def test_resuming_one_job_does_not_take_a_device_off_another(server):
    [a] = server.join("a")
    server.start()
    ok(server.call("POST", "/jobs/job/pause"))
    a.check_in()
    server.wait(56)
    assert server.fleet()["a"]["state"] == "idle"
    ok(server.submit("other"))
    a.check_in(progress={"assignment": a.assignment().id})
    ok(server.call("POST", "/jobs/job/resume"))
    assert a.assignment().job == "other"
