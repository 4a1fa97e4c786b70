"""Secure aggregation on the real service, with real masks, seals and ledgers."""

import tracemalloc

import numpy as np
import pytest

from emberfl_aggregator.service.rounds import aggregation, round_clock
from emberfl_aggregator.service.upkeep import backup
from emberfl_aggregator.store.stores import StoreUrls
from emberfl_shared.wire.masking import PART_BYTES
from tests.support.masked_fleet import SECURE, ScriptedHolder, join_holder, join_masking
from tests.support.scripted import Scripted, ok, weights


@pytest.fixture(autouse=True)
def _long_gaps_between_sweeps_are_no_outage(monkeypatch):
    monkeypatch.setattr(round_clock, "OUTAGE_SECONDS", 1000)


def wait(server, seconds, alive):
    server.now += seconds
    for device in alive:
        device.check_in()
    server.settle()


def begin(server, names="abc", holders=("holder",), **settings):
    devices = join_masking(server, *names)
    keeping = [join_holder(server, name) for name in holders]
    server.start(**SECURE | settings)
    return devices, *keeping


def send(devices, *changes):
    for device, change in zip(devices, changes or [1] * len(devices), strict=True):
        ok(device.send(change))


def unmask(server, *holders):
    sets = [frozen for holder in holders for frozen in holder.answer()]
    server.settle()
    return sets


def has_model(server, value):
    return server.model()["w"] == pytest.approx(np.full(4, value), abs=5e-3)


def told(server, kind):
    found = ok(server.call("GET", "/events")).json()
    return [event["message"] for event in found if event["kind"] == kind]


def steer(server, device, action):
    ok(server.call("POST", f"/devices/{device}/{action}"))
    server.settle()


def test_one_line_gives_the_weighted_mean_with_pooled_losses_and_scores(server):
    devices, holder = begin(server, "abcd", final_evaluation=True)
    assert holder.check_in().assignment is None
    for n, device in enumerate(devices, 1):
        ok(device.send(n, samples=100 * n, loss=n / 10))
    wait(server, 500, devices)
    assert server.job()["rounds_done"] == 0
    assert "waiting for the key holder holder" in server.job()["reason"]
    unmask(server, holder)
    for n, device in enumerate(devices[:3], 1):
        ok(device.send(evaluation={"samples": n, "metrics": {"accuracy": n / 4}}))
    ok(devices[3].send())
    unmask(server, holder)

    job = server.job()
    assert job["state"] == "finished"
    assert has_model(server, 3)
    (trained,), scores = job["rounds"], job["evaluation"]
    assert trained["loss"] == pytest.approx(0.3)
    assert (trained["delivered"], job["left_out"]) == (list("abcd"), {})
    assert "key holder" not in trained["reason"]
    assert scores["metrics"] == {"accuracy": pytest.approx(14 / 24)}
    assert (scores["devices"], scores["device_count"], scores["missing"]) == ({}, 3, ["d"])
    assert not [key for key in server.blobs() if key.startswith("sets/")]


def test_a_job_that_could_never_close_a_round_is_refused_with_the_cause(server):
    join_masking(server, "a", "b")
    join_holder(server)
    assert "only 2 devices offer" in server.submit(**SECURE, devices_per_round=10).text
    join_masking(server, "c")
    steer(server, "holder", "drain")
    assert "needs a key holder" in server.submit(**SECURE).text
    copy = ScriptedHolder(server, "holder", server.state.parent)
    copy.name = "copy"
    assert "holder holds that key" in copy.enrol(server.token().secret).text


@pytest.mark.long
def test_a_round_takes_no_more_updates_than_its_sum_has_room_for(server):
    devices, holder = begin(server, devices_per_round=10)
    devices += join_masking(server, *"def")
    *others, silent, last = devices
    assert last.assignment() is None
    overtaken = silent.assignment()
    wait(server, 40, [*others, last])
    send([*others, last])
    assert silent.hand_in(overtaken, *silent.masked(overtaken, 50)).status_code == 410
    unmask(server, holder)
    assert server.job()["rounds"][0]["delivered"] == list("abcdf")
    assert has_model(server, 1)


@pytest.mark.long
def test_no_action_of_the_operator_closes_a_round_under_the_least_count(server):
    devices, holder = begin(server, "abcd")
    send(devices[:2])
    assert server.call("POST", "/jobs/job/rounds/1/close").status_code == 409
    assert "least_count" in server.call("PATCH", "/jobs/job", json={"quorum": 2}).text
    for name in "cd":
        steer(server, name, "revoke")
    wait(server, 120, devices[:2])
    assert not holder.check_in().sets
    assert server.job()["stalled"]


@pytest.mark.slow
def test_half_of_the_cohort_vanishing_costs_only_their_updates(server):
    devices, holder = begin(server, "abcdef")
    vanishing = devices[3].assignment()
    half_sent, _ = devices[3].masked(vanishing, 100)
    devices[3].upload(vanishing, half_sent)
    send(devices[:3], 1, 2, 6)
    wait(server, 101, devices[:3])
    unmask(server, holder)
    assert server.job()["rounds"][0]["delivered"] == list("abc")
    assert has_model(server, 3)


def test_revoking_a_device_withdraws_its_update_only_until_the_set_is_frozen(server):
    devices, holder = begin(server, "abcd")
    ok(devices[3].send(100))
    steer(server, "d", "revoke")
    send(devices[:3], 1, 2, 6)
    (name,) = holder.check_in().sets
    frozen = holder.frozen(name)
    steer(server, "a", "revoke")
    steer(server, "b", "quarantine")
    ok(server.call("POST", "/jobs/job/pause"))
    server.restart(after=1000)
    assert unmask(server, holder) == [frozen]
    assert has_model(server, 3)


@pytest.mark.long
def test_a_rollback_gives_a_frozen_set_up_whole(server):
    devices, holder = begin(server, rounds=2)
    send(devices)
    unmask(server, holder)
    send(devices, 7, 7, 7)
    (name,) = holder.check_in().sets
    ok(server.call("POST", "/jobs/job/rollback", params={"round": 0}))
    assert holder.call("GET", f"/sets/{name}").status_code == 404
    send(devices, 2, 2, 2)
    unmask(server, holder)
    assert has_model(server, 2)


@pytest.mark.slow
def test_a_key_holder_that_is_gone_for_good_costs_the_open_round(server):
    devices, kept, lost = begin(server, holders=("kept", "lost"), rounds=2)
    send(devices)
    unmask(server, kept, lost)
    send(devices, 50, 50, 50)
    unmask(server, kept)
    assert server.job()["reason"].endswith("waiting for the key holder lost")
    steer(server, "lost", "revoke")
    assert told(server, "round_dropped") == [
        "round 2 of job starts again: the key holder lost is gone"
    ]
    assert [holder.name for holder in devices[0].assignment().terms.holders] == ["kept"]

    steer(server, "kept", "revoke")
    assert devices[0].assignment() is None
    assert "waiting for a key holder" in server.job()["reason"]
    new = join_holder(server, "kept-again")
    server.settle()
    send(devices, 2, 2, 2)
    unmask(server, new)
    assert server.job()["state"] == "finished"
    assert has_model(server, 3)


@pytest.mark.slow
def test_an_absurd_sum_is_dropped_and_three_fail_the_job_until_it_is_resumed(server):
    devices, holder = begin(server, "abcd", rounds=2)
    send(devices)
    unmask(server, holder)
    for _ in range(3):
        assert server.job()["state"] == "running"
        send(devices, 1, 1, 1, 1e9)
        unmask(server, holder)
    assert server.job()["state"] == "failed"
    assert "round 2 was dropped 3 times: its sum is absurd" in server.job()["reason"]
    assert has_model(server, 1)
    steer(server, "d", "quarantine")
    ok(server.call("POST", "/jobs/job/resume"))
    send(devices[:3], 1, 1, 298)  # Far more than the others, but training could produce it.
    unmask(server, holder)
    assert has_model(server, 101)


@pytest.mark.slow
def test_what_is_not_masked_for_this_round_is_refused_and_not_kept(server):
    (plain, short, copier, honest), _ = begin(server, "abcd")
    assert "it is not masked" in plain.deliver(weights(1), loss=0.125).text
    content, result = short.masked(short.assignment(), 1)
    assert "bytes" in short.hand_in(short.assignment(), content[:-1], result).text
    copied = honest.masked(honest.assignment(), 1)
    assert "not signed for this" in copier.hand_in(copier.assignment(), *copied).text
    assert server.job()["current"]["delivered"] == []


@pytest.mark.long
def test_a_device_whose_seal_does_not_open_spoils_one_sum_and_then_rests(server, monkeypatch):
    devices, holder = begin(server, "abcd")
    send(devices[:3])
    with monkeypatch.context() as broken:
        suite = type("Broken", (), {"encrypt": staticmethod(lambda *_: bytes(80))})
        broken.setattr("emberfl_shared.privacy.envelopes.SUITE", suite)
        ok(devices[3].send(1))
    unmask(server, holder)
    assert devices[3].assignment() is None
    send(devices[:3], 2, 2, 2)
    unmask(server, holder)
    assert has_model(server, 2)
    assert "sealed seed" in server.fleet()["d"]["error"]


@pytest.mark.long
def test_an_answer_resumes_and_is_checked_and_only_its_holder_may_give_it(server):
    size = PART_BYTES // 4 + 1
    devices, holder = begin(server, model={"w": np.zeros(size, np.float32)})
    send(devices)
    (name,) = holder.check_in().sets
    path, content = f"/sets/{name}", b"".join(holder.ledger.answer(holder.frozen(name)))
    assert devices[0].call("GET", path).status_code == 404
    assert devices[0].call("PUT", f"{path}/answer", json={"refusal": "spent"}).status_code == 404
    assert holder.call("PUT", f"{path}/parts/2", content=b"x").status_code == 413
    ok(holder.call("PUT", f"{path}/parts/0", content=bytes(PART_BYTES)))
    with pytest.raises(AssertionError, match="send them again"):
        holder.answer()
    ok(holder.call("PUT", f"{path}/parts/0", content=content[:PART_BYTES]))
    server.restart()
    assert [frozen.parts_held for frozen in unmask(server, holder)] == [1]
    assert server.model()["w"] == pytest.approx(np.ones(size), abs=5e-3)


def damage(server, prefix):
    blobs, key = server.aggregator.blobs, prefix
    while not key.count("/") > 1 + (prefix == "sets"):
        key += f"/{min(blobs.children(key))}"
    content = bytearray(b"".join(blobs.stream(key)))
    content[-1] ^= 1
    blobs.put(key, bytes(content))


@pytest.mark.slow
def test_no_flipped_bit_or_wrong_answer_reaches_the_model(server):
    devices, holder = begin(server)
    send(devices, 9, 9, 9)
    asked = holder.answer()
    damage(server, "sets")
    server.settle()
    assert holder.answer() == asked
    damage(server, "uploads")
    server.settle()
    send(devices, 9, 9, 9)
    holder.answer(alter=lambda content: bytes(len(content)))
    server.settle()
    send(devices)
    unmask(server, holder)
    assert has_model(server, 1)
    damaged, wrong = sorted(told(server, "round_dropped"), reverse=True)
    assert "damaged in the aggregator's store" in damaged
    assert "do not cancel" in wrong


@pytest.mark.long
@pytest.mark.local_stores
@pytest.mark.parametrize("frozen_by_then", [True, False])
def test_a_restored_backup_asks_for_the_same_set_or_starts_again(server, tmp_path, frozen_by_then):
    devices, holder = begin(server, "abcd")
    send(devices[: 3 + frozen_by_then])
    if frozen_by_then:
        holder.answer()
    assert not backup.back_up(server.urls, tmp_path / "backup").faults
    send(devices[3 + frozen_by_then :])
    unmask(server, holder)
    backup.restore(tmp_path / "backup", StoreUrls(tmp_path / "restored"))
    restored = Scripted(tmp_path / "restored")
    for party in (*devices, holder):
        party.server = restored
    wait(restored, 250, devices[:3])
    unmask(restored, holder)
    if not frozen_by_then:  # Those three were unmasked with the fourth.
        assert "part of another set" in told(restored, "round_dropped")[0]
        send(devices[:3])
        wait(restored, 101, devices[:3])
        unmask(restored, holder)
    assert restored.job()["state"] == "finished"
    assert has_model(restored, 1)
    restored.aggregator.database.close()


@pytest.mark.long
@pytest.mark.parametrize(
    ("answers", "why"), [(False, "final evaluation had 2"), (True, "fewer than 3 devices have")]
)
def test_scores_of_too_few_devices_stay_masked(server, answers, why):
    devices, holder = begin(server, final_evaluation=True, server_optimizer="fedavgm", rounds=2)
    for _ in range(2):
        send(devices)
        unmask(server, holder)
    assert has_model(server, 1 + 1.9), "with its momentum"
    for device in devices[:2]:
        ok(device.send(evaluation={"samples": 9, "metrics": {"accuracy": 0.5}}))
    if answers:
        ok(devices[2].send())
    wait(server, 250, devices[:2])
    assert len(unmask(server, holder)) == answers
    assert (server.job()["state"], server.job()["evaluation"]) == ("finished", None)
    assert any(why in notice for notice in told(server, "notice"))


@pytest.mark.slow
@pytest.mark.parametrize(("deadline", "counted"), [("auto", 4), (30, 2)])
def test_a_slow_device_counts_in_at_least_half_of_the_rounds(server, deadline, counted):
    (*quick, slow), holder = begin(server, "abcs", rounds=4, deadline=deadline)
    for number in range(1, 5):
        send(quick)
        given = slow.assignment()
        assert given.round == number
        for step in range(1, 6):  # It takes longer than either deadline.
            server.now += 150
            slow.check_in(progress={"assignment": given.id, "start": "first", "step": step})
            server.settle()
        if slow.assignment():
            ok(slow.send(1))
        for device in quick:
            device.check_in()
        unmask(server, holder)
    job = server.job()
    assert sum("s" in round_["delivered"] for round_ in job["rounds"]) == counted
    assert (job["state"], job["left_out"]) == ("finished", {})


@pytest.mark.long
def test_memory_for_the_sum_does_not_grow_with_the_cohort(server):
    model, peaks = {"w": np.zeros(1 << 17, np.float32)}, []
    devices, holder = join_masking(server, *map(str, range(9))), join_holder(server)
    for cohort in (3, 9):
        server.start(model, name=f"of-{cohort}", devices_per_round=cohort, **SECURE)
        send([device for device in devices if device.assignment()])
        holder.answer()
        tracemalloc.start()
        aggregation.close_ready_rounds(server.aggregator)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert len(server.job(f"of-{cohort}")["rounds"][0]["delivered"]) == cohort
    assert peaks[1] < peaks[0] + model["w"].nbytes
