"""Rounds of statistics, and jobs that only describe or evaluate."""

import hashlib
import io

import numpy as np
import pytest

from emberfl_agent.daemon.capabilities import CAN
from emberfl_shared.statistics import counting, model_notes
from emberfl_shared.tensors import to_safetensors
from emberfl_shared.wire.capabilities import Capabilities
from tests.support.scripted import ok, weights


def join(server, *names, task="task"):
    devices = server.join(*names, task=task)
    for device in devices:
        device.capabilities = Capabilities(version="0.3.0", can=CAN)
        device.check_in()
    return devices


def report_on(mean, width=0):
    counters = [counting.ColumnCounter("x", width, place) for place in range(width or 1)]
    for counter in counters:
        counter.add_numbers(np.tile([mean - 1.0, mean + 1.0], 50))
    return counting.report(100, counters, 10).model_dump(mode="json")


def describe(device, mean=0, width=0):
    assignment = device.assignment()
    assert assignment.kind == "describe"
    return ok(device.put(assignment, "result", report=report_on(mean, width)))


def findings(server, name="job"):
    return ok(server.call("GET", f"/jobs/{name}/findings")).json()


def listed(server):
    return [job["name"] for job in ok(server.call("GET", "/jobs")).json()["items"]]


def test_a_device_that_refuses_rests_before_it_is_asked_again(server):
    (device,) = join(server, "a")
    ok(server.submit(statistics=True))
    ok(device.put(device.assignment(), "failure", error="demands_masks"))
    assert device.assignment() is None
    server.wait(4, alive=[device])
    describe(device)


@pytest.mark.slow
def test_a_description_ends_in_time_and_names_who_is_missing_and_who_differs(server):
    *giving, tiny, _off = join(server, "a", "b", "c", "tiny", "off")
    server.join("old")
    ok(server.submit(only="describe", deadline=60))
    for device, mean in zip(giving, (0, 0, 9), strict=True):
        describe(device, mean)
        server.restart()
    ok(tiny.put(tiny.assignment(), "failure", error="report_withheld"))
    server.wait(50, alive=[*giving, tiny])
    assert findings(server)["state"] == "running"
    server.wait(12, alive=[*giving, tiny])
    found = findings(server)
    assert (found["state"], found["data"]["columns"]["x"]["mean"]) == ("finished", 3)
    assert {n: own["differences"] for n, own in found["data"]["devices"].items()} == {
        "a": [],
        "b": [],
        "c": ["x: mean 9, against 0"],
    }
    assert list(found["missing"]) == ["off", "old", "tiny"]
    for name, why in {"off": "offline", "old": "upgrade", "tiny": "withheld"}.items():
        assert why in found["missing"][name]
    assert listed(server) == []


def test_a_device_at_work_is_waited_for_past_the_deadline(server):
    (slow,) = join(server, "slow")
    ok(server.submit(only="describe", deadline=10))
    server.wait(100, alive=[slow])
    describe(slow)
    server.settle()
    assert findings(server)["data"]["samples"] == 100


def test_statistics_that_differ_in_shape_fail_the_job(server):
    a, b = join(server, "a", "b")
    ok(server.submit(statistics=True))
    describe(a, width=3)
    describe(b, width=4)
    server.settle()
    assert (job := server.job())["state"] == "failed"
    assert "'x' differs in shape" in job["reason"]
    assert "a vector of 3 on a, but a vector of 4 on b" in job["reason"]


def test_sums_that_no_samples_give_are_refused(server):
    (device,) = join(server, "a")
    ok(server.submit(statistics=True))
    report = report_on(5)
    report["columns"][0]["squares"] = 0
    assert "those of no samples" in device.put(device.assignment(), "result", report=report).text


def test_statistics_stay_with_the_model_and_carry_over(server):
    (device,) = join(server, "a")
    ok(server.submit(statistics=True))
    describe(device, 7)
    server.restart()
    server.wait(8, alive=[device])  # Among replicas, the old one's claim has to lapse.
    assert device.assignment().statistics["x"].mean == 7
    ok(device.initialize(weights(), {}))
    server.settle()
    assert (device.assignment().round, device.assignment().statistics["x"].std) == (1, 1)
    ok(device.deliver(weights(1)))
    server.settle()
    export = ok(server.call("GET", "/jobs/job/model")).content
    assert model_notes.read(io.BytesIO(export)).statistics["x"].mean == 7
    sha256 = hashlib.sha256(export).hexdigest()
    ok(server.call("PUT", f"/weights/{sha256}", content=export))
    for name, start in {"next": "job:job", "file": f"sha256:{sha256}"}.items():
        ok(server.submit(name, initial_weights=start))
        assert (device.assignment().round, device.assignment().statistics["x"].mean) == (0, 7)
        ok(server.call("POST", f"/jobs/{name}/cancel"))
    ok(server.submit("afresh", initial_weights="job:job", statistics="afresh"))
    assert (device.assignment().kind, device.assignment().statistics) == ("describe", {})


def test_a_device_that_is_off_costs_a_job_with_statistics_one_deadline(server):
    on, _off = join(server, "on", "off")
    ok(server.submit(statistics=True))
    describe(on)
    server.wait(104, alive=[on])
    ok(on.initialize(weights(), {}))
    server.settle()
    ok(on.deliver(weights(1)))
    server.settle()
    assert server.job()["state"] == "finished"


def test_an_evaluation_scores_a_kept_round_and_leaves_nothing_behind(server):
    a, b = join(server, "a", "b")
    server.start()
    for device in (a, b):
        ok(device.deliver(weights(1)))
    server.settle()
    ok(server.submit("score", only="evaluate", initial_weights="job:job@0"))
    ok(next(device for device in (a, b) if device.assignment()).initialize(weights(5), {}))
    server.settle()
    assert a.base(a.assignment())["w"].tolist() == [0] * 4
    ok(a.put(a.assignment(), "result", evaluation={"samples": 20, "metrics": {"loss": 2}}))
    ok(b.put(b.assignment(), "result"))
    server.settle()
    found = findings(server, "score")
    assert (found["state"], found["evaluation"]["metrics"]) == ("finished", {"loss": 2})
    assert "no validation data" in found["missing"]["b"]
    assert listed(server) == ["job"]
    assert not [key for key in server.blobs() if key.startswith("jobs/score/models")]


@pytest.mark.parametrize("fails", [False, True])
def test_an_evaluation_that_no_device_can_begin_ends(server, fails):
    (device,) = join(server, "a")
    content = to_safetensors(weights())
    ok(server.call("PUT", f"/weights/{hashlib.sha256(content).hexdigest()}", content=content))
    start = f"sha256:{hashlib.sha256(content).hexdigest()}"
    ok(server.submit(only="evaluate", initial_weights=start, deadline=60))
    if fails:
        ok(device.put(device.assignment(), "failure", error="bad_params"))
    server.wait(1 if fails else 64)
    found = findings(server)
    assert found["state"] == "failed"
    assert ("[params]" if fails else "offline") in found["missing"]["a"]
