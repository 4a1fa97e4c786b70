"""A site whose devices, operator or own jobs get in the way of the upstream's."""

import shutil

import pytest

from emberfl_agent.daemon.capabilities import CAN
from emberfl_aggregator.decisions.sites import mirror
from emberfl_aggregator.service.upstream import course
from emberfl_aggregator.store.tables import DeviceRow, ParticipantRow
from emberfl_shared import codec
from emberfl_shared.job_spec import JobSpec
from emberfl_shared.wire.capabilities import Capabilities
from tests.aggregator.test_sites import Fleet
from tests.aggregator.test_statistics_rounds import describe, findings
from tests.support.scripted import ok, weights
from tests.support.scripted_site import ScriptedSite, work

pytestmark = [pytest.mark.slow, pytest.mark.local_stores]


@pytest.fixture
def fleet(tmp_path):
    return Fleet(tmp_path, plain="")


def promoted(server):
    """The hash of the model that its devices are to hold."""
    return [promotion.sha256 for promotion in server.devices[0].check_in().promotions]


def promote(fleet, **request):
    fleet.start()
    fleet.round()
    ok(fleet.centre.call("POST", "/jobs/job/promote", **request))
    fleet.site.visit()


def test_rounds_that_ran_while_a_download_was_cut_all_count(tmp_path):
    fleet = Fleet(tmp_path)
    site = fleet.site
    fleet.start(rounds=5)
    fleet.round()

    def cut(request, send):
        if "/models/" in request.url.path:
            site.around = lambda request, send: send()
            site.local_round(cut_off=True)
            site.work = lambda device: device.name == "a" and work(device)
            site.local_round(cut_off=True)  # b is still at work as the link returns.
            site.work = work
        return send()

    site.around = cut
    fleet.round()
    assert fleet.counted() == [4, 4, 2]


@pytest.mark.parametrize(
    ("away", "then", "counted"),
    [
        ("north", "returns", [1, 1, 1]),
        pytest.param("north", "is drained", [0, 0, 3], marks=pytest.mark.long),
        pytest.param("c", None, [1.5, 1.5, 0], marks=pytest.mark.long),
    ],
)
def test_the_default_quorum_counts_a_sites_devices(tmp_path, away, then, counted):
    fleet = Fleet(tmp_path)
    fleet.start(devices_per_round=10, deadline=8)
    fleet.site.visit() if away == "c" else work(fleet.plain[0])
    fleet.centre.wait(48)
    if away == "north":
        assert "quorum 2; waiting for north to come back" in fleet.centre.job()["reason"]
    if then == "is drained":
        ok(fleet.centre.call("POST", "/devices/north/drain"))
    if then == "returns":
        fleet.site.visit()
    fleet.centre.settle()
    assert fleet.counted() == counted


@pytest.mark.long
def test_the_upstream_waits_for_as_long_as_the_site_does_for_a_slow_device(tmp_path):
    fleet = Fleet(tmp_path)
    site, centre, slow = fleet.site, fleet.centre, fleet.site.devices[1]
    fleet.start(deadline="auto", steps=50)
    site.work = lambda device: device is not slow and work(device)
    site.visit(), work(fleet.plain[0])
    with centre.aggregator.database.read() as session:
        beat = {"run": session.get(DeviceRow, "north").run, "tasks": ["task"], "telemetry": {}}
    for seconds in range(0, 660, 20):  # One step of one device does not show in the site's.
        slow.check_in(progress={"assignment": slow.assignment().id, "step": seconds // 400})
        site.wait(20)
        beat["progress"] = course.look(site.aggregator, "job").progress.model_dump()
        headers = {"authorization": f"Bearer {site.credential}"}
        ok(centre.http.post("/device/check-in", json=beat, headers=headers))
        centre.wait(20)
    site.devices[0].check_in(), fleet.plain[0].check_in()
    site.work = work
    fleet.round()
    assert fleet.counted() == [1, 1, 1]


@pytest.mark.parametrize("why", ["drained", "joined again"])
def test_a_promoted_model_stays_while_the_site_offers_no_task(fleet, why):
    promote(fleet)
    held = promoted(fleet.site)
    if why == "drained":
        for name in "ab":
            ok(fleet.site.call("POST", f"/devices/{name}/drain"))
        fleet.site.visit()
    else:
        ok(fleet.centre.call("POST", "/devices/north/revoke"))
        ok(fleet.site.enrol_at(fleet.centre))
    fleet.site.visit()
    assert held and promoted(fleet.site) == held


@pytest.mark.long
def test_the_upstream_replaces_no_model_of_the_sites_own(fleet):
    site = fleet.site
    site.start(weights(7), name="own")
    site.local_round()
    ok(site.call("POST", "/jobs/own/promote", params={"as": "job"}))
    own = promoted(site)
    promote(fleet)
    assert promoted(site) == own
    assert "a promoted model of its own" in fleet.centre.fleet()["north"]["error"]
    ok(site.call("POST", "/models/job/withdraw"))
    site.visit()
    assert promoted(site) not in ([], own) and not fleet.centre.fleet()["north"]["error"]


@pytest.mark.long
def test_a_job_that_cannot_be_deleted_yet_does_not_stop_the_site(fleet):
    def with_a_base(device):
        if (assignment := device.assignment()) and assignment.kind == "initialize":
            sha256 = device.upload(assignment, b"".join(codec.encode(weights(), {})))
            tensor = {"dtype": "float32", "shape": [4]}
            layout = {"w": tensor | {"role": "parameter"}, "f": tensor | {"role": "frozen"}}
            made = {"sha256": sha256, "layout": layout, "frozen": "f" * 64, "task_version": "1"}
            return ok(device.put(assignment, "result", **made))
        return work(device)

    fleet.site.work = with_a_base
    fleet.start()
    fleet.round()
    ok(fleet.site.call("POST", "/jobs/job/promote"))
    ok(fleet.centre.call("DELETE", "/jobs/job"))
    ok(fleet.centre.submit("next"))
    assert fleet.site.visit().assignment.job == "next"


@pytest.mark.parametrize("obstacle", ["paused", "dark"])
@pytest.mark.long
def test_a_job_that_cannot_go_on_at_the_site_leaves_it_free_for_others(fleet, obstacle):
    site = fleet.site
    (other,) = site.join("d", task="other")
    fleet.start(rounds=2)
    site.work = lambda device: False
    site.visit()
    if obstacle == "paused":
        ok(site.call("POST", "/jobs/job/pause"))
    else:
        site.wait(200, alive=[other])
    site.work = lambda device: device is other and work(device)
    ok(fleet.centre.submit("second", task="other"))
    assert [site.visit().assignment.job for _ in range(2)] == ["job", "second"]


@pytest.mark.long
def test_a_pause_at_the_site_outlasts_one_above(fleet):
    fleet.start(rounds=3)
    fleet.round()
    ok(fleet.site.call("POST", "/jobs/job/pause"))
    for action in ("pause", "resume"):
        ok(fleet.centre.call("POST", f"/jobs/job/{action}"))
        fleet.site.visit(working=False)
    assert fleet.site.job()["state"] == "paused"


@pytest.mark.long
def test_a_quarantined_site_still_sends_label_checks(tmp_path):
    fleet, asked = Fleet(tmp_path), []

    def noting(device):
        if assignment := device.assignment():
            asked.append((assignment.kind, assignment.label_check_samples))
        return work(device)

    fleet.start(rounds=3)
    fleet.site.visit()
    with fleet.centre.aggregator.transaction() as tx:
        part = tx.session.get(ParticipantRow, ("job", "north"))
        part.barred, part.standing = (
            True,
            {"state": "quarantined", "reason": "its labels are wrong"},
        )
    work(fleet.plain[0]), fleet.centre.settle()
    fleet.site.work = noting
    fleet.site.visit()
    assert asked == [("evaluate", 200)] * 2


@pytest.mark.long
def test_a_site_below_a_site_keeps_its_offline_work_after_a_rollback(tmp_path):
    fleet = Fleet(tmp_path, plain="")
    middle, below = fleet.site, ScriptedSite(tmp_path / "below", fleet.site, "barn")
    below.join("d")
    below.visit()
    middle.devices.append(below)
    middle.work = lambda it: it.visit().assignment if it is below else work(it)
    fleet.start(rounds=9, weighting="equal")
    fleet.round()
    for _ in range(3):  # Its round numbers run ahead of those that its devices are told.
        middle.local_round(cut_off=True)
    ok(fleet.centre.call("POST", "/jobs/job/rollback", params={"round": 1}))
    fleet.round()
    below.local_round(cut_off=True)
    fleet.round()
    assert 3 * fleet.centre.model()["w"] == pytest.approx([3, 3, 0, 4])


@pytest.mark.long
def test_a_cancelled_job_goes_on_once_the_upstream_is_restored(fleet, tmp_path):
    centre = fleet.centre
    fleet.start(rounds=3)
    fleet.round()
    centre.aggregator.database.close()
    copy = shutil.copytree(centre.state, tmp_path / "copy")
    centre.restart()
    ok(centre.call("POST", "/jobs/job/cancel"))
    fleet.site.visit()
    centre.aggregator.database.close()
    shutil.rmtree(centre.state)
    copy.rename(centre.state)
    centre.restart()
    fleet.round()
    assert list(2 * centre.model()["w"][:2]) == [2, 2]


@pytest.mark.long
def test_statistics_name_the_sites_devices_that_they_lack(fleet):
    def answering(device):
        if (assignment := device.assignment()) and device.name == "b":
            return ok(device.put(assignment, "failure", error="report_withheld"))
        return assignment and describe(device)

    for device in fleet.site.devices:
        device.capabilities = Capabilities(version="0.3.0", can=CAN)
        device.check_in()
    fleet.site.visit()
    fleet.site.work = answering
    ok(fleet.centre.submit(only="describe", devices_per_round=1))
    fleet.round()
    found = findings(fleet.centre)
    assert (found["data"]["device_count"], list(found["missing"])) == (1, ["north/b"])


def test_a_task_may_have_a_parameter_named_as_a_setting_that_stays_above():
    above = JobSpec(name="j", task="t", target=["north"], params={"target": "yield"})
    local = mirror.local_spec(above, 3, most_are_online=True)
    assert (local.target, local.params) == ([], {"target": "yield"})
