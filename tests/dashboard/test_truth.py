"""The dashboard, the command and the API tell what happened, and tell it alike."""

from contextlib import closing

import pytest

from emberfl_aggregator.store.tables import DeviceRow
from tests.dashboard.test_pages import names
from tests.support.scripted import ScriptedDevice, ok, weights
from tests.support.served import Served

pytestmark = pytest.mark.slow


@pytest.fixture
def server(tmp_path):
    with closing(Served(tmp_path)) as served:
        yield served


def get(server, path, **query):
    return ok(server.call("GET", path, params=query)).json()


def act(server, path, **query):
    return ok(server.call("POST", path, params=query)).json()


def report(device, step, start="first", **more):
    progress = {"assignment": device.assignment().id, "start": start, "step": step}
    device.check_in(progress=progress | {"step_seconds": 0.1} | more)


def outcomes(server, number=1):
    round_ = get(server, f"/jobs/job/rounds/{number}")
    lanes = [lane["outcome"] for lane in round_["timeline"]["lanes"]]
    assert lanes == [work["outcome"] for work in round_["assignments"]["items"]]
    return lanes


def play_round(server, devices, value, accuracy):
    scored = {"samples": 200, "metrics": {"accuracy": accuracy}}
    for device in devices:
        ok(device.deliver(weights(value), evaluation=scored))
    server.settle()


def test_a_killed_device_is_not_working_and_has_no_risk_of_being_late(server, operator):
    alive, killed = server.join("alive", "killed")
    server.now += 3600  # A fleet with no record is shown no risk.
    killed.telemetry = {"working_seconds": 3600}
    for device in (alive, killed):
        device.check_in()
    server.start()
    report(killed, 10)
    assert "Risk of being late" in operator.read("devices/killed").text
    server.wait(40, [alive])
    assert outcomes(server) == ["working", "silent"]
    assert "! silent at step 10" in operator.read("jobs/job/rounds/1").text
    page = operator.read("devices/killed").text
    assert "Risk of being late" not in page
    assert "Working on" not in page
    assert server.fleet()["killed"]["miss_probability"] is None


def test_in_a_paused_job_nobody_is_working_and_the_clocks_stand(server):
    alive, _ = server.join("alive", "killed")
    server.start()
    server.wait(8, server.devices)
    act(server, "/jobs/job/pause")
    server.wait(100, [alive])
    assert outcomes(server) == ["paused", "silent"]
    for action in ("", "cancel"):
        if action:
            act(server, "/jobs/job/cancel")
        round_ = get(server, "/jobs/job/rounds/1")
        assert round_["seconds"] == round_["assignments"]["items"][0]["seconds"] == 8


@pytest.mark.parametrize("action", ["jobs/job/cancel", "jobs/job/rollback", "devices/a/quarantine"])
def test_work_that_the_operator_calls_off_has_not_failed(server, operator, action):
    _, b, _ = server.join("a", "b", "c")
    server.start(rounds=3)
    ok(b.deliver(weights(1)))
    act(server, f"/{action}", **{"round": 0} if "rollback" in action else {})
    assert outcomes(server)[0] == "called_off"
    round_ = get(server, "/jobs/job/rounds/1")
    assert (round_["failed"], round_["problems"], round_["missed"]) == ([], {}, 0)
    for name in "ab":
        assert "Last error None" in operator.read(f"devices/{name}").text
    assert "failed" not in operator.read("jobs/job/rounds/1").text.lower()
    assert "called off" in server.emberfl("round", "show", "job", 1).stdout


def test_a_new_device_has_none_of_a_revoked_namesakes_past(server, operator):
    old, b = server.join("a", "b")
    server.start(rounds=3)
    play_round(server, [old, b], 1, 0.5)
    ok(old.put(old.assignment(), "failure", error="bad_data"))
    act(server, "/devices/a/revoke")
    act(server, "/jobs/job/pause")
    server.join("a")
    device = get(server, "/devices/a")
    assert (device["history"], device["jobs"], device["trouble"]) == ([], [], None)
    page = operator.read("devices/a").text
    assert "could not be read" not in page
    assert "was revoked" not in page
    assert list(server.job()["left_out"]) == ["a"]


def test_trouble_clears_when_the_owner_restarts_the_agent_but_not_when_it_crashes(server):
    a, b = server.join("a", "b")
    server.start()
    ok(a.put(a.assignment(), "failure", error="bad_data"))
    ok(b.deliver(weights(1)))
    server.settle()
    assert server.job()["state"] == "finished"
    a.telemetry = {"crashes": 1}
    a.reboot()
    assert server.fleet()["a"]["trouble"] == "its data could not be read"
    a.reboot()
    assert server.fleet()["a"]["trouble"] is None


def test_trouble_clears_when_the_device_trains_on(server):
    [a] = server.join("a")
    server.start()
    a.check_in(progress={"assignment": a.assignment().id}, error="missing_data")
    assert server.fleet()["a"]["dismissable"]
    report(a, 5)
    assert server.fleet()["a"]["trouble"] is None


def test_a_device_that_checks_in_and_hangs_is_in_trouble(server):
    [a] = server.join("a")
    server.start()
    server.wait(200, [a])
    assert server.fleet()["a"]["trouble"] == "it checks in, but makes no progress"
    assert server.job()["stalled"]


def test_a_devices_warnings_and_processor_are_shown(server, operator):
    server.join("a")
    with server.aggregator.transaction() as change:
        row = change.session.get_one(DeviceRow, "a")
        row.processor, row.warnings = "no_gpu", {"data of t": "It skips <b>."}
    assert "data of t: It skips <b>" in operator.read("").text
    assert "on the CPU" in operator.read("fleet?trouble=1").text
    assert "Trains on The CPU, as its torch finds no GPU" in operator.read("devices/a").text
    assert "as its torch finds no GPU" in server.emberfl("device", "show", "a").stdout
    assert "../devices/a/dismiss" in operator.read("devices/a").values("action")
    operator.steer("devices/a/dismiss")
    assert "No device is in trouble" in operator.read("").text


@pytest.mark.parametrize(
    ("what", "counted", "marks", "rescued"),
    [
        ("pause", {}, [], 0),
        ("restart", {}, [], 0),
        ("restart", {"power_cuts": 4}, ["cut"], 20),
        ("restart", {"crashes": 3}, ["crash"], 20),
        ("restart", {"power_cuts": 0, "crashes": 0}, [], 0),
        ("trainer", {"crashes": 3}, ["crash"], 20),
    ],
)
def test_only_real_faults_are_marked_and_rescue_work(
    server, operator, what, counted, marks, rescued
):
    [a] = server.join("a")
    a.telemetry = {"power_cuts": 3, "crashes": 2}
    a.reboot()
    server.start()
    report(a, 25, saved_step=20)
    server.now += 5
    a.telemetry = a.telemetry | counted
    for action in ("pause", "resume") * (what == "pause"):
        act(server, f"/jobs/job/{action}")
    a.boots += what == "restart"
    report(a, 20, "second", started_from=20)
    report(a, 40, "third", started_from=40)  # with no fault since

    round_ = get(server, "/jobs/job/rounds/1")
    [lane], [work] = round_["timeline"]["lanes"], round_["assignments"]["items"]
    assert [mark["kind"] for mark in lane["marks"] if mark["kind"] != "resume"] == marks
    assert (work["cuts"], work["crashes"]) == (marks.count("cut"), marks.count("crash"))
    assert server.job()["spent"]["rescued_steps"] == rescued
    for page in ("jobs/job/rounds/1", "events"):
        assert ("power cut" in operator.read(page).text.lower()) == (marks == ["cut"])


def test_a_rollback_and_a_promotion_are_visible(server, operator):
    devices = server.join("a", "b")
    server.start(rounds=9, keep_models=9)
    for value, accuracy in ((1, 0.1), (2, 0.9), (3, 0.2)):
        play_round(server, devices, value, accuracy)
    act(server, "/jobs/job/rollback", round=1)
    promotion = act(server, "/jobs/job/promote", round=1)
    devices[0].check_in(shelf={"held": [promotion]})

    job = server.job()
    assert (job["metrics"], job["evaluation"]) == ({"accuracy": 0.9}, None)
    assert job["undone_rounds"] == [r["number"] for r in job["rounds"] if r["undone"]] == [2, 3]
    assert [r["rolled_back_to"] for r in job["rounds"]] == [None, None, None, 1]
    page = operator.read("jobs/job").text
    assert "Round 1 is promoted. Held by 1 of 2 devices: a . Yet to fetch it: b" in page
    assert "Round 4 Rolled back to round 1" in page
    assert "Round 3 Undone by a rollback" in page
    options = [found for tag, found in operator.read("jobs/job").elements if tag == "option"]
    assert [found["value"] for found in options if "selected" in found] == ["4", "1"]
    shown = server.emberfl("job", "show", "job").stdout
    for words in ("round 1, held by 1 of 2 devices", "3 (undone)", "back to 1"):
        assert words in shown

    act(server, "/jobs/job/rollback", round=3)
    job = server.job()
    assert (job["undone_rounds"], job["metrics"]) == ([4], {"accuracy": 0.2})


def test_each_score_says_what_it_rests_on(server, operator):
    [a] = server.join("a")
    server.start(rounds=2, final_evaluation=True)
    play_round(server, [a], 1, 0.1)
    play_round(server, [a], 2, 0.5)
    assert "50.0% after round 1, on 200 samples of 1 device" in operator.read("").text
    scored = {"samples": 5000, "metrics": {"accuracy": 0.75}}
    ok(a.put(a.assignment(), "result", evaluation=scored))
    server.settle()
    assert "accuracy, on 5,000 samples of 1 device" in operator.read("jobs").text
    assert "earlier ones on at most 200 a device" in operator.read("jobs/job").text
    assert "0.75 (5,000 samples, 1 device)" in server.emberfl("job", "show", "job").stdout


def test_the_fleet_is_searched_counted_and_sorted_as_people_expect(server, operator):
    sites = {"node-10": "north", "node-2": "north", "Node-3": "süd", "node-1": "süd"}
    for name, site in sites.items():
        device = ScriptedDevice(server, name, "task")
        ok(device.enrol(server.token(labels=[f"site={site}"]).secret))
        device.check_in()
        server.devices.append(device)
    act(server, "/devices/node-2/drain")
    act(server, "/devices/node-1/quarantine")
    in_order = ["node-1", "node-2", "Node-3", "node-10"]
    for query, expected in {
        "": in_order,
        "sort=faults&descending=1": in_order,
        "descending=1": in_order[::-1],
        "search=North": ["node-2", "node-10"],
        "search=site+%3D+north+": ["node-2", "node-10"],
        "search=north+10": ["node-10"],
        "search=süd": ["node-1", "Node-3"],
        "search=drained": ["node-2"],
        "state=drained": ["node-2"],
        "state=quarantined": ["node-1"],
        "label=site+%3D+north": ["node-2", "node-10"],
        "label=site": in_order,
    }.items():
        assert names(operator.read(f"fleet?{query}")) == expected, query
        listed = server.call("GET", f"/devices?{query}").json()["items"]
        assert [device["name"] for device in listed] == expected, query
    tabs = "All 2 In trouble 0 Idle 2 Drained 1"
    assert tabs in operator.read("fleet?label=site%3Dnorth").text
    assert "No device matches" in operator.read("fleet?search=west").text
    found = server.json("fleet", "--search", "north", "--state", "drained")
    assert [device["name"] for device in found] == ["node-2"]

    for name in ("node-1", "node-2"):
        act(server, f"/devices/{name}/release")
    server.start()
    lanes = get(server, "/jobs/job/rounds/1")["timeline"]["lanes"]
    assert [lane["device"] for lane in lanes] == in_order
