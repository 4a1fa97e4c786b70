"""An assignment passes to a helper and back, and stays its device's."""

import hashlib

import pytest

from tests.support.scripted import PLAIN, ScriptedDevice, ok, weights

PARCEL = b"sealed outputs"
SHA256 = hashlib.sha256(PARCEL).hexdigest()
HANDOVER = {"device": "weak", "helper_key": "0" * 64, "parcels": [SHA256], "min_samples": 10}
HANDOVER["signature"] = "0" * 128


class WithRoles(ScriptedDevice):
    def __init__(self, server, name, task, **roles):
        super().__init__(server, name, task)
        self.roles = roles
        ok(self.enrol(server.token().secret))
        self.check_in()

    def check_in(self, **extra):
        return super().check_in(split=self.roles or None, **extra)


@pytest.fixture
def pair(server):
    weak = WithRoles(server, "weak", "task", helper="box")
    helper = WithRoles(server, "box", "other", helps=["weak"])
    server.devices.append(weak)
    server.start(**PLAIN)
    return weak, helper, weak.assignment()


def fetch(device, work):
    return device.call("GET", f"/assignments/{work.id}/parcels/{SHA256}")


def helper_shown(server):
    (shown,) = ok(server.call("GET", "/links")).json()
    return shown


def test_a_parcel_travels_when_it_is_asked_for_and_the_update_is_the_devices(server, pair):
    weak, helper, work = pair
    assert helper.put(work, "failure", error="crashed").status_code == 404
    ok(weak.put(work, "handover", **HANDOVER))
    ok(weak.put(work, "handover", **HANDOVER))
    assert weak.assignment() is None and helper.assignment().id == work.id
    assert fetch(helper, work).status_code == 409
    assert helper.assignment() is None and weak.assignment().handover.wanted == SHA256
    weak.upload(work, PARCEL)
    ok(weak.put(work, "handover", **HANDOVER))
    server.restart()
    (stranger,) = server.join("stranger", task="other")
    assert fetch(stranger, work).status_code == 404 and fetch(helper, work).content == PARCEL
    updates = "/helped/weak/jobs/job/updates"
    assert stranger.call("GET", updates).status_code == 404
    assert ok(helper.call("GET", updates)).json()["undecided"] == [work.id]
    orders = helper.check_in()
    assert orders.job_running and orders.splits == weak.check_in().splits == {"weak": ["job"]}
    ok(helper.deliver(weights(3), samples=7))
    server.settle()
    assert server.job()["rounds"][0]["delivered"] == ["weak"] and server.model()["w"][0] == 3
    assert helper.check_in().splits == weak.check_in().splits == {"weak": []}
    assert not [key for key in server.blobs() if key.startswith("uploads")]
    assert helper_shown(server)["detail"] == "trains for weak"


def test_a_helpers_checkpoints_are_planned_by_the_speed_of_that_work(pair):
    weak, helper, work = pair
    ok(weak.put(work, "handover", **HANDOVER))
    plan = ok(helper.checkpoint(work, 1, b"sealed by the helper", step_seconds=1)).json()
    assert "not measured" not in plan["reason"] and plan["miss_probability"] is not None


def test_work_is_silent_when_its_helper_is_and_not_when_its_device_is(server, pair):
    weak, helper, work = pair
    ok(weak.put(work, "handover", **HANDOVER))

    def silences():
        events = ok(server.call("GET", "/events")).json()
        return [event for event in events if event["kind"] == "silent"]

    server.wait(40, alive=[helper])
    assert not silences() and helper_shown(server)["reachable"]
    server.wait(40, alive=[weak])
    assert len(silences()) == 1 and not helper_shown(server)["reachable"]


@pytest.mark.parametrize(
    "cause", ["has been revoked", "is offline", "has not admitted it", "has not joined"]
)
def test_a_helper_that_cannot_take_the_work_is_named_as_the_cause(server, pair, cause):
    weak, helper, work = pair
    if "revoked" in cause:
        ok(server.call("POST", "/devices/box/revoke"))
    server.wait(90 * ("offline" in cause), alive=[weak])
    if "admitted" in cause:
        helper.roles = {}
        helper.reboot()
    weak.roles = {"helper": "absent" if "joined" in cause else "box"}
    weak.check_in()
    refused = weak.put(work, "handover", **HANDOVER)
    assert refused.status_code == 410 and cause in refused.text
    assert cause in server.fleet()["weak"]["error"]
    assert helper_shown(server)["trouble"] or not helper_shown(server)["reachable"]


def test_a_parcel_is_kept_for_a_helper_that_went_silent_during_its_upload(server, pair):
    weak, helper, work = pair
    ok(weak.put(work, "handover", **HANDOVER))
    assert fetch(helper, work).status_code == 409
    weak.upload(work, PARCEL)
    server.wait(90, alive=[weak])
    ok(weak.put(work, "handover", **HANDOVER))
    assert helper.assignment().id == work.id and fetch(helper, work).content == PARCEL


def test_a_device_stops_resting_once_its_helper_is_back(server, pair):
    weak, helper, _ = pair
    server.wait(90, alive=[weak])
    for failures in range(1, 7):
        assert weak.put(weak.assignment(), "handover", **HANDOVER).status_code == 410
        server.wait(2**failures + 2 if failures < 6 else 5, alive=[weak])
    assert weak.assignment() is None
    helper.check_in()
    ok(weak.put(weak.assignment(), "handover", **HANDOVER))


@pytest.mark.parametrize("withdrawing", [0, 1])
def test_work_goes_back_when_either_owner_withdraws(pair, withdrawing):
    weak, helper, work = pair
    ok(weak.put(work, "handover", **HANDOVER))
    ok(helper.checkpoint(work, 5, b"sealed by the helper"))
    pair[withdrawing].roles = {}
    pair[withdrawing].reboot()
    back, orders = weak.assignment(), helper.check_in()
    assert (back.id, back.handover, back.checkpoint) == (work.id, None, None)
    assert not (orders.assignment or orders.splits)
    assert helper.put(work, "result", samples=1).status_code == 404


def test_a_revoked_helper_loses_the_work_in_its_hands(server, pair):
    weak, _, work = pair
    ok(weak.put(work, "handover", **HANDOVER))
    ok(server.call("POST", "/devices/box/revoke"))
    assert "its helper box: the operator revoked it" in server.fleet()["weak"]["error"]
    assert helper_shown(server)["trouble"] == "it is revoked"
