"""Stand-ins, late work and selection in the live aggregator."""

import pytest

from tests.support.scripted import ok, weights

pytestmark = pytest.mark.slow


def at_work(server, job="job"):
    current = server.job(job)["current"]
    return [device for device in server.devices if device.name in current["working"]]


def timed_fleet(server, count, step_seconds=4.0, **settings):
    """In round 2 of a job whose 50 steps take 200 s, and whose deadline is 600 s."""
    server.join(*"abcdefgh"[:count])
    server.start(**{"rounds": 5, "deadline": 600, "devices_per_round": 2} | settings)
    for device in at_work(server):
        ok(device.deliver(weights(1), step_seconds=step_seconds))
    server.settle()
    return at_work(server)


def everyone_but(server, *gone):
    return [device for device in server.devices if device not in gone]


def test_a_dead_device_gets_a_stand_in_well_before_the_deadline(server):
    dead, alive = timed_fleet(server, 3)
    ok(alive.deliver(weights(2)))
    server.wait(260, alive=everyone_but(server, dead))
    (stand_in,) = everyone_but(server, dead, alive)
    assert server.fleet()[stand_in.name]["state"] == "training"
    assert "silent for" in server.job()["current"]["notes"][dead.name]

    ok(stand_in.deliver(weights(3)))
    server.settle()
    assert server.job()["rounds"][1]["delivered"] == sorted([alive.name, stand_in.name])
    assert server.model()["w"].tolist() == [2.5] * 4


@pytest.mark.long
def test_a_quick_reboot_brings_no_stand_in(server):
    rebooting, other = timed_fleet(server, 3)
    server.wait(60, alive=everyone_but(server, rebooting))
    rebooting.reboot()
    server.wait(100, alive=server.devices)
    assert at_work(server) == [rebooting, other]
    assert server.job()["current"]["notes"] == {}


@pytest.mark.long
def test_a_replaced_device_that_returns_keeps_its_work(server):
    away, alive = timed_fleet(server, 3)
    first = away.assignment()
    ok(away.checkpoint(first, 30, b"sealed"))
    server.wait(260, alive=everyone_but(server, away))
    assert len(at_work(server)) == 3
    again = away.reboot().assignment
    assert (again.id, again.checkpoint.step) == (first.id, 30)
    for device in (away, alive):
        ok(device.deliver(weights(2)))
    server.settle()
    assert server.job()["rounds"][1]["delivered"] == [away.name, alive.name]


def test_a_device_too_slow_for_the_deadline_gets_a_stand_in(server):
    slow, _ = timed_fleet(server, 3)
    slow.check_in(progress={"assignment": slow.assignment().id, "step": 1, "step_seconds": 40})
    server.settle()
    assert len(at_work(server)) == 3
    assert "it needs" in server.job()["current"]["notes"][slow.name]


def test_without_replacement_nobody_stands_in(server):
    dead, _ = timed_fleet(server, 3, replacement="none")
    server.wait(400, alive=everyone_but(server, dead))
    assert len(at_work(server)) == 2


def test_fedfm_asks_the_next_in_rank_at_the_deadline_and_drops_the_silent(server):
    server.join("a", "b", "c", "d", "e")
    server.start(devices_per_round="60%", selection="fedfm", replacement="fedfm", deadline=40)
    *quick, silent = at_work(server)
    old = silent.assignment()
    assert len(quick) == 2
    for device in quick:
        ok(device.deliver(weights(1), samples=1))
    server.wait(36, alive=everyone_but(server, silent))
    assert at_work(server) == [silent]
    server.wait(4, alive=everyone_but(server, silent))
    (second,) = at_work(server)
    assert silent.put(old, "result", sha256="0" * 64, samples=1).status_code == 410
    ok(second.deliver(weights(3), samples=2))
    server.settle()
    assert server.model()["w"].tolist() == [2] * 4


@pytest.mark.parametrize("restart", [False, True])
def test_a_late_update_counts_in_a_later_round_by_its_staleness(server, restart):
    a, b, slow = server.join("a", "b", "slow")
    server.start(rounds=9, close_at=2, keep_models=2, weighting="equal")
    for value in (1, 2, 3):
        for device in (a, b):
            ok(device.deliver(weights(value)))
        server.settle()
    if restart:
        server.restart(after=5)
    assert slow.assignment().round == 1
    ok(slow.deliver(weights(4)))  # Its base model has outlived keep_models.
    assert slow.assignment() is None, "no second voice in the same round"
    ok(at_work(server)[0].deliver(weights(4)))
    server.settle()

    assert server.model()["w"][0] == pytest.approx(3 + (1 + 4 / 2) / (1 + 1 / 2))
    first, *_, fourth = server.job()["rounds"]
    assert (first["failed"], first["carried_over"]) == ([], ["slow"])
    assert fourth["late"] == {"slow": 1}


def test_a_late_update_that_comes_during_averaging_waits_for_the_next_round(server):
    a, slow = server.join("a", "slow")
    server.start(rounds=2, close_at=1)
    late = slow.assignment()
    sha256 = slow.stage(weights(2), late)
    ok(a.deliver(weights(1)))
    ok(slow.put(late, "result", sha256=sha256, samples=1))
    server.settle()
    server.settle()
    assert [r["delivered"] for r in server.job()["rounds"]] == [["a"], ["slow"]]
    assert server.model()["w"][0] == pytest.approx(1 + 2)


def test_late_work_ends_with_the_job_and_leaves_no_blobs(server):
    a, slow = server.join("a", "slow")
    server.start(rounds=9, close_at=1, keep_models=2)
    ok(slow.checkpoint(slow.assignment(), 5, b"sealed"))
    for value in (1, 2):
        ok(a.deliver(weights(value)))
        server.settle()
    ok(server.call("POST", "/jobs/job/cancel"))
    server.settle()
    assert slow.check_in().keep == []
    assert len([blob for blob in server.blobs() if "layouts" not in blob]) == 2


def test_one_slow_and_one_dead_of_five_and_a_new_deadline_between_rounds(server):
    *quick, slow, dead = server.join("a", "b", "c", "slow", "dead")
    server.start(rounds=3, quorum=3, deadline=60)
    for device in quick:
        ok(device.deliver(weights(1)))
    ok(server.call("PATCH", "/jobs/job", json={"deadline": "10m"}))
    server.wait(60, alive=[*quick, slow])
    first = server.job()["rounds"][0]
    assert (first["failed"], first["carried_over"]) == (["dead"], ["slow"])
    assert quick[0].assignment().seconds_left == 600

    for device in (slow, *quick):
        ok(device.deliver(weights(2)))
    server.settle()
    assert server.job()["rounds"][1]["delivered"] == ["a", "b", "c", "slow"]
    assert server.fleet()[dead.name]["state"] == "offline"


def test_an_automatic_deadline_is_twice_the_typical_work(server):
    device, _ = timed_fleet(server, 2, step_seconds=20, deadline="auto")
    assert device.assignment().seconds_left == pytest.approx(2000, abs=1)


def test_over_selection_asks_more_and_closes_at_the_cohort(server):
    server.join("a", "b", "c", "d")
    server.start(devices_per_round=2, over_select=1)
    first, second, _ = at_work(server)
    for device in (first, second):
        ok(device.deliver(weights(1)))
    server.settle()
    assert server.job()["state"] == "finished"


def test_jobs_share_a_fleet_by_label_and_devices_join_in_mid_job(server):
    north, south = server.join("n", "s")
    for name, site in (("n", "north"), ("s", "south")):
        ok(server.call("PATCH", f"/devices/{name}/labels", json={"add": [f"site={site}"]}))
    server.start(name="north", target=["site=north"], rounds=2, devices_per_round="100%")
    ok(server.submit(name="south", target=["site=south"]))
    assert (north.assignment().job, south.assignment().job) == ("north", "south")

    (new,) = server.join("new")
    ok(server.call("PATCH", "/devices/new/labels", json={"add": ["site=north"]}))
    ok(north.deliver(weights(1)))
    server.settle()
    assert at_work(server, "north") == [north, new]
    promoted = ok(server.call("POST", "/jobs/north/promote")).json()
    assert promoted["awaited_by"] == ["n", "new"]
    assert (len(new.check_in().promotions), south.check_in().promotions) == (1, [])


def test_a_slow_device_has_as_many_turns_as_the_others(server):
    server.join(*"abcdef")
    server.start(rounds=6, devices_per_round=2, deadline=1000)
    for _ in range(6):
        for device in at_work(server):
            ok(device.deliver(weights(1), step_seconds=5 if device.name == "f" else 1))
        server.settle()
    slow = ok(server.call("GET", "/devices/f")).json()
    participation = server.job()["participation"]
    assert participation["never_asked"] == 0
    assert slow["jobs"][0]["asked"] == participation["fewest"] == participation["most"] == 2
    assert any("its turn" in assignment["chosen_because"] for assignment in slow["history"])


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"averaging": "multi_krum", "devices_per_round": 4}, "needs 5 updates"),
        ({"averaging": "multi_krum", "devices_per_round": 10}, "only 2 devices"),
        ({"quorum": 3}, "quorum (3) is above devices_per_round (2)"),
        ({"quorum": 2, "devices_per_round": "50%"}, "with 2 devices, quorum (2) is above"),
        ({"reproducible": True, "close_at": 1}, "leave out close_at"),
        ({"trim": 0.3}, "trim is that of trimmed_mean"),
        ({"selection": "fedfn"}, "did you mean 'fedfm'"),
        ({"averaging": "medain"}, "did you mean 'median'"),
        ({"target": ["site=moon"]}, "has the labels site=moon"),
    ],
)
def test_contradictions_are_refused_at_submission(server, settings, reason):
    server.join("a", "b")
    reply = server.submit(**settings)
    assert reply.status_code == 422
    assert reason in reply.json()["detail"]


def test_a_round_too_short_for_a_check_in_still_shows_its_training(server):
    (device,) = server.join("a")
    server.start()
    server.now += 3
    ok(device.deliver(weights(1), step_seconds=0.04))
    (lane,) = ok(server.call("GET", "/jobs/job/rounds/1")).json()["timeline"]["lanes"]
    assert [(span["kind"], span["end"]) for span in lane["spans"]] == [
        ("download", 1),
        ("train", 3),
    ]


def test_a_round_that_late_work_will_fill_is_not_stalled(server):
    a, *_ = server.join("a", "b", "c")
    server.start(rounds=2)
    ok(a.deliver(weights(1)))
    ok(server.call("POST", "/jobs/job/rounds/1/close"))
    server.settle()
    job = server.job()
    assert not job["stalled"]
    assert job["reason"].endswith("2 still at work on earlier rounds")


@pytest.mark.parametrize("forced", [False, True])
def test_only_an_update_that_was_wanted_is_missed_in_the_advice(server, forced):
    a, b, _ = server.join("a", "b", "c")
    server.start(rounds=2, devices_per_round=2, over_select=1, late_rounds=0)
    ok(a.deliver(weights(1)))
    ok(server.call("POST", "/jobs/job/rounds/1/close") if forced else b.deliver(weights(1)))
    server.settle()
    tips = [tip.partition(".")[0] for tip in server.job()["advice"]]
    assert tips == ["1 of the last 2 updates were not in on time"] * forced


@pytest.mark.parametrize("dark", [False, True])
def test_the_final_evaluation_waits_for_another_job_but_not_for_a_dark_fleet(server, dark):
    (device,) = server.join("a")
    server.start(final_evaluation=True, deadline=8)
    ok(server.submit(name="other"))
    ok(device.deliver(weights(1)))
    server.settle()
    assert device.assignment().job == "other"
    if dark:
        server.wait(44)
        assert server.job()["reason"].endswith("no device was in time to score the last model")
        return
    server.wait(12, alive=[device])
    ok(device.initialize(weights(), {}))
    server.settle()
    scores = {"samples": 5, "metrics": {"accuracy": 0.5}}
    ok(device.put(device.assignment(), "result", evaluation=scores))
    server.settle()
    assert server.job()["metrics"] == {"accuracy": 0.5}
