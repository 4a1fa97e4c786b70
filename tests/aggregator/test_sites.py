"""A site of the devices a and b, below a centre that has the device c as well."""

import shutil
from contextlib import suppress

import numpy as np
import pytest

from emberfl_aggregator.decisions.sites import mirror
from emberfl_aggregator.service.jobs import thinning
from emberfl_aggregator.service.upkeep import inventory
from emberfl_aggregator.service.views import link_views
from emberfl_aggregator.store.tables import DeviceRow, JobRow
from emberfl_shared.client.link import RefusedError
from emberfl_shared.job_spec import JobSpec
from tests.support.scripted import Scripted, ok
from tests.support.scripted_site import ScriptedSite, work
from tests.support.visitor import Visitor

pytestmark = [pytest.mark.slow, pytest.mark.local_stores]


class Fleet:
    def __init__(self, folder, plain="c"):
        self.centre = Scripted(folder / "centre")
        self.site = ScriptedSite(folder / "site", self.centre)
        self.site.join("a", "b")
        self.site.visit()
        self.plain = self.centre.join(*plain)

    def start(self, **settings):
        ok(self.centre.submit(**{"devices_per_round": 1 + len(self.plain)} | settings))
        self.site.visit()
        if not self.centre.job()["kept_rounds"]:
            work(self.plain[0])
            self.centre.settle()

    def round(self):
        self.site.visit()
        for device in self.plain:
            work(device)
        self.centre.settle()

    def round_without_site(self):
        done = self.centre.job()["rounds_done"]
        work(self.plain[0])
        while self.centre.job()["rounds_done"] == done:
            self.centre.wait(8, alive=self.plain)

    def counted(self):
        """How many rounds' work of each device the model holds, at a weight of a third."""
        return pytest.approx(list(3 * self.centre.model()["w"][:3]), abs=1e-4)

    def notices(self):
        return " ".join(e["message"] for e in ok(self.site.call("GET", "/events")).json())


@pytest.fixture
def fleet(tmp_path):
    return Fleet(tmp_path)


@pytest.mark.parametrize(
    ("weighting", "shares"), [("samples", [1 / 5, 3 / 5, 1 / 5]), ("equal", [1 / 3] * 3)]
)
def test_each_device_weighs_as_it_would_without_the_site(fleet, weighting, shares):
    fleet.site.work = lambda device: work(device, samples={"a": 1, "b": 3}[device.name])
    fleet.start(weighting=weighting)
    fleet.site.visit()
    work(fleet.plain[0], devices=50)  # Only a site is believed in that.
    fleet.centre.settle()
    assert fleet.centre.model()["w"][:3] == pytest.approx(shares)


def test_several_local_rounds_make_one_update_and_devices_see_them_numbered_on(fleet):
    seen = []

    def noting(device):
        if (assignment := device.assignment()) and device.name == "a":
            seen.append((assignment.round, assignment.rounds))
        return work(device)

    fleet.start(rounds=2, local_rounds=3)
    fleet.site.work = noting
    fleet.round(), fleet.round()
    assert fleet.counted() == [6, 6, 2]
    assert seen == [(number, 6) for number in range(1, 7)]


@pytest.mark.parametrize("has_delivered", [False, True])
def test_rounds_without_the_uplink_give_the_unbroken_model(fleet, has_delivered):
    fleet.start(rounds=6, deadline=30, offline_rounds=3)

    def failing(request, send):
        if request.method == "PUT" and not has_delivered:
            raise ConnectionError
        return send()

    fleet.site.around = failing
    with suppress(ConnectionError):
        fleet.site.visit()
    fleet.site.around = lambda request, send: send()
    assert [fleet.site.local_round(cut_off=True) for _ in range(4)] == [True] * 3 + [False]
    for _ in range(4):
        fleet.round_without_site()
    fleet.round(), fleet.round()
    assert fleet.counted() == [6, 6, 6]
    assert "goes into round 5 of the upstream" in fleet.notices()


@pytest.mark.long
def test_a_site_that_alone_has_the_job_hands_in_all_its_offline_rounds_once(tmp_path):
    fleet = Fleet(tmp_path, plain="")
    fleet.start(rounds=5, offline_rounds=2)
    fleet.round()
    while fleet.site.local_round(cut_off=True):
        pass
    fleet.round(), fleet.round()
    assert list(2 * fleet.centre.model()["w"][:2]) == [5, 5]


@pytest.mark.parametrize(
    "settings",
    [{"reproducible": True}, {"server_optimizer": "fedavgm"}, {"privacy": {"epsilon": 1}}],
)
def test_some_jobs_wait_for_the_uplink(settings):
    local = mirror.local_spec(JobSpec(name="j", task="t", **settings), 3, most_are_online=True)
    assert mirror.rounds_allowed(local, cut_off=True) == 1
    assert local.privacy.epsilon == settings.get("privacy", {}).get("epsilon")


@pytest.mark.parametrize("side", ["site", "centre"])
def test_after_a_restore_no_work_counts_twice(tmp_path, side):
    fleet = Fleet(tmp_path, plain="")
    restored, copy = getattr(fleet, side), tmp_path / "copy"
    fleet.start(rounds=9, offline_rounds=2)
    fleet.round()
    while fleet.site.local_round(cut_off=True):
        pass
    restored.aggregator.database.close()
    shutil.copytree(restored.state, copy)
    restored.restart()
    fleet.round(), fleet.round()
    assert list(2 * fleet.centre.model()["w"][:2]) == [5, 5]
    restored.aggregator.database.close()
    shutil.rmtree(restored.state)
    copy.rename(restored.state)
    restored.restart()
    fleet.round()
    assert list(2 * fleet.centre.model()["w"][:2]) == {"site": [6, 6], "centre": [2, 2]}[side]


@pytest.mark.long
def test_rounds_that_are_yet_to_be_sent_up_are_not_thinned(tmp_path, monkeypatch):
    monkeypatch.setattr(thinning, "WHOLE_ROUNDS", 1)
    fleet = Fleet(tmp_path, plain="")
    fleet.site.aggregator.keep_history = -1
    fleet.start(rounds=3, local_rounds=6)
    fleet.round(), fleet.round()
    assert list(2 * fleet.centre.model()["w"][:2]) == [12, 12]
    with fleet.site.aggregator.database.read() as session:
        assert session.get(JobRow, "job").thinned_to == 5


def test_a_rollback_drops_the_work_that_went_on_from_the_undone_model(fleet):
    fleet.start(rounds=5)
    fleet.round(), fleet.round()
    assert fleet.site.local_round(cut_off=True)
    ok(fleet.centre.call("POST", "/jobs/job/rollback", params={"round": 1}))
    fleet.site.work = lambda device: False
    fleet.site.visit()
    assert fleet.site.devices[0].assignment().starts_from == 1  # for its local tensors
    fleet.site.work = work
    fleet.round()
    assert fleet.counted() == [2, 2, 2]


def test_the_job_at_the_site_is_paused_ended_and_deleted_with_the_upstreams(fleet):
    fleet.start(rounds=3)
    fleet.round()
    assert "waiting for the upstream" in fleet.site.job()["reason"]
    assert "it is a site" in fleet.centre.fleet()["north"]["interval_reason"]
    refused = fleet.site.call("PATCH", "/jobs/job", json={"rounds": 9})
    assert refused.status_code == 409 and "is the upstream's" in refused.text
    for action, state in (("pause", "paused"), ("resume", "running"), ("cancel", "cancelled")):
        ok(fleet.centre.call("POST", f"/jobs/job/{action}"))
        fleet.site.visit(working=False)
        assert fleet.site.job()["state"] == state
    ok(fleet.centre.call("DELETE", "/jobs/job"))
    fleet.site.visit()
    fleet.site.settle()
    assert fleet.site.call("GET", "/jobs/job").status_code == 404 and not fleet.site.blobs()


def test_a_late_update_between_two_rounds_above_still_counts(fleet):
    fleet.start(rounds=3)
    slow = fleet.site.devices[1]
    fleet.site.work = lambda device: device is not slow and work(device)
    fleet.site.visit()
    fleet.site.wait(80, alive=fleet.site.devices)
    fleet.round()
    assert work(slow)
    fleet.site.settle()
    fleet.round()
    assert fleet.centre.model()["w"][1] > 0


def test_scores_say_which_devices_they_rest_on(fleet):
    def scoring(device):
        right = {"a": 8, "c": 2}.get(device.name)
        confusion = [(0, 0, right), (0, 1, 10 - right)] if right else None
        scores = {"samples": 10, "metrics": {}, "confusion": confusion} if right else None
        if device.name == "c":  # Only a site is believed in that.
            scores["site"] = {"devices": 9, "missing": [], "missing_count": 0}
        return work(device, evaluation=scores)

    fleet.site.work = scoring
    fleet.start(final_evaluation=True)
    fleet.round()
    fleet.site.visit(), scoring(fleet.plain[0]), fleet.centre.settle()
    scores = fleet.centre.job()["evaluation"]
    assert (scores["metrics"]["accuracy"], scores["device_count"]) == (0.5, 2)
    assert scores["missing"] == ["north/b"] and scores["devices"].keys() == {"north", "c"}


def test_the_upstream_hears_why_no_device_can_work(fleet):
    def refusing(device):
        assignment = device.assignment()
        return assignment and ok(device.put(assignment, "failure", error="demands_masks"))

    fleet.start()
    fleet.site.work = refusing
    fleet.site.visit()
    assert "demands secure_aggregation" in fleet.centre.fleet()["north"]["error"]
    fleet.site.wait(200)
    fleet.site.visit(working=False)
    assert fleet.centre.fleet()["north"]["pause_reason"] == "none of the site's devices is online"


def test_secure_aggregation_through_a_site_is_refused_with_the_cause(tmp_path):
    fleet = Fleet(tmp_path, plain="")
    refused = fleet.centre.submit(devices_per_round=3, privacy={"secure_aggregation": True})
    assert "north (it is a site, which would see its devices' updates" in refused.text


@pytest.mark.long
def test_a_site_can_do_only_what_its_devices_can(tmp_path):
    fleet = Fleet(tmp_path, plain="")
    assert "lacks recipe.epochs" in fleet.centre.submit(epochs=1).text
    ok(fleet.centre.submit(compression="sparse"))  # That is the site's own doing.


@pytest.mark.long
def test_what_sparse_updates_leave_out_is_sent_later(tmp_path):
    change = np.random.default_rng(0).uniform(0.5, 1, 2000).astype(np.float32)

    def once(device):
        if (assignment := device.assignment()) is None:
            return False
        if assignment.kind == "initialize":
            return ok(device.initialize({"w": 0 * change}, {}))
        return ok(
            device.deliver({"w": device.base(assignment)["w"] + change * (assignment.round == 1)})
        )

    fleet = Fleet(tmp_path, plain="")
    fleet.site.work = once
    fleet.start(rounds=3, compression="sparse")
    moved = []
    for _ in range(3):
        fleet.round()
        moved.append(np.count_nonzero(fleet.centre.model()["w"]))
    assert 0 < moved[0] < moved[1] < moved[2] < 1000


def test_a_promoted_model_counts_as_held_once_the_sites_devices_hold_it(fleet):
    fleet.start()
    fleet.round()
    ok(fleet.centre.call("POST", "/jobs/job/promote"))
    fleet.site.visit()
    assert fleet.centre.fleet()["north"]["models"] == {}
    for device in fleet.site.devices:
        (offered,) = device.check_in().promotions
        content = ok(device.call("GET", f"/promotions/{offered.sha256}")).content
        assert content == ok(fleet.plain[0].call("GET", f"/promotions/{offered.sha256}")).content
        device.check_in(shelf={"held": [offered.model_dump()]})
    fleet.site.visit()
    assert fleet.centre.fleet()["north"]["models"] == {"job": 1}
    assert not inventory.verify(fleet.site.urls).faults
    ok(fleet.centre.call("POST", "/models/job/withdraw"))
    fleet.site.visit()
    assert ok(fleet.site.call("GET", "/models/job")).json()["current"] is None


@pytest.mark.long
def test_a_revoked_site_joins_again_and_its_work_counts_once(tmp_path):
    fleet = Fleet(tmp_path, plain="")
    fleet.start(rounds=4, offline_rounds=1)
    fleet.round()
    fleet.site.local_round(cut_off=True)
    ok(fleet.centre.call("POST", "/devices/north/revoke"))
    with pytest.raises(RefusedError, match="revoked"):
        fleet.site.visit()
    ok(fleet.site.enrol_at(fleet.centre))
    fleet.site.visit(working=False), fleet.round()
    assert list(2 * fleet.centre.model()["w"][:2]) == [3, 3]


def test_a_loop_of_upstreams_is_refused_or_found_later(tmp_path):
    top, middle, bottom = (ScriptedSite(tmp_path / name, name=name) for name in "xyz")
    ok(middle.enrol_at(top)), ok(bottom.enrol_at(middle))
    ok(top.enrol_at(bottom))  # The others have yet to learn what is above them.
    top.join("a")
    for site in (middle, bottom, top):
        site.visit()
    assert "lead back to it" in link_views.links(top.aggregator)[0].trouble
    assert bottom.fleet()["x"]["tasks"] == []
    ok(bottom.call("POST", "/devices/x/revoke"))
    refused = top.enrol_at(bottom)
    assert refused.status_code == 409 and "close a loop of upstreams" in refused.text


def test_the_dashboard_shows_each_end_of_an_uplink(fleet):
    def shown(server):
        return Visitor(server.http.app).log_in().read("fleet").text

    assert "2 of 2 devices online" in shown(fleet.centre)
    assert "this site is north there" in shown(fleet.site)
    (before,) = link_views.links(fleet.centre.aggregator)
    fleet.centre.wait(400)
    (after,) = link_views.links(fleet.centre.aggregator)
    assert before.reachable and not after.reachable and after.last_reached == before.last_reached


@pytest.mark.long
def test_a_site_that_joined_an_older_upstream_works_once_that_is_upgraded(tmp_path):
    centre = Scripted(tmp_path / "centre")
    site = ScriptedSite(tmp_path / "site", centre)
    with centre.aggregator.transaction() as tx:
        tx.session.get(DeviceRow, "north").site = None
    site.join("a")
    site.visit()
    assert link_views.links(centre.aggregator)[0].detail == "1 of 1 device online"
    (plain,) = centre.join("c")
    assert plain.call("POST", "/site", json={"members": {"devices": 9}}).status_code == 409


@pytest.mark.long
def test_a_site_below_a_site_counts_each_of_its_devices(tmp_path):
    fleet = Fleet(tmp_path)
    below = ScriptedSite(tmp_path / "below", fleet.site, "barn")
    below.join("d")
    below.visit()
    fleet.site.devices.append(below)
    fleet.site.work = lambda it: it.visit().assignment if it is below else work(it)
    fleet.start(rounds=2, weighting="equal")
    fleet.round(), fleet.round()
    assert fleet.centre.model()["w"] == pytest.approx([0.5] * 4)
    assert link_views.links(fleet.centre.aggregator)[0].detail == "3 of 3 devices online"


@pytest.mark.long
def test_a_repeating_job_rests_and_runs_again_with_the_upstreams_optimizer(fleet):
    fleet.start(rounds=1, every="1h", server_optimizer="fedavgm", server_momentum=0.5)
    fleet.round(), fleet.site.visit()
    assert not fleet.site.local_round(cut_off=True)
    fleet.centre.now += 3600
    fleet.centre.restart(), fleet.site.visit(working=False), fleet.plain[0].check_in()
    fleet.centre.settle(), fleet.round()
    assert fleet.counted() == [2.5] * 3


@pytest.mark.parametrize("settings", [{}, {"averaging": "median"}])
@pytest.mark.long
def test_a_site_keeps_one_devices_absurd_update_out(tmp_path, settings):
    def absurd(device):
        if device.name == "d" and (assignment := device.assignment()) and assignment.model:
            return ok(device.deliver({"w": np.full(4, 1e9, np.float32)}))
        return work(device)

    fleet = Fleet(tmp_path, plain="")
    fleet.site.join("d")
    fleet.site.work = absurd
    fleet.start(guard=not settings, **settings)
    fleet.round()
    assert 0 < fleet.centre.model()["w"].max() <= 1


@pytest.mark.long
def test_a_site_stays_small(tmp_path):
    fleet = Fleet(tmp_path, plain="")
    fleet.start(rounds=20, compression="sparse")
    sizes = []
    for _ in range(2):
        for _ in range(6):
            fleet.round()
        fleet.site.settle()
        sizes.append(len(fleet.site.blobs()))
    assert sizes[0] == sizes[1] and not list(fleet.site.state.glob("downloads/*/*"))
