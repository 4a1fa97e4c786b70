"""Frozen tensors are stored once for all jobs, and only export waits for them."""

import hashlib
import tracemalloc
from collections import deque

import numpy as np
import pytest
from sqlmodel import update

from emberfl_aggregator.service.jobs import initial_weights
from emberfl_aggregator.service.models import model_files
from emberfl_aggregator.service.transfers import bases, downloads
from emberfl_aggregator.service.upkeep import backup, inventory
from emberfl_aggregator.store.stores import StoreUrls
from emberfl_aggregator.store.tables import JobRow
from emberfl_aggregator.web.operator_api import job_routes
from emberfl_shared import codec
from emberfl_shared.tensors import from_safetensors, to_safetensors
from tests.support.bases import BASE, BODY, HEAD, Holder, begin, joined, stored_bases
from tests.support.scripted import Scripted, ok


@pytest.fixture(autouse=True)
def _export_is_not_held(monkeypatch):
    monkeypatch.setattr(job_routes, "HOLD_SECONDS", 0)


def export(server, name="job"):
    return server.call("GET", f"/jobs/{name}/model")


def fetch_base(device):
    assignment = device.assignment()
    return device.call("GET", f"/assignments/{assignment.id}/models/{assignment.frozen}")


def test_training_goes_on_without_the_base_and_later_jobs_upload_none(server):
    (a,) = joined(server, "a")
    begin(server, a)
    ok(a.deliver({"head": HEAD["head"] + 1}))
    server.settle()
    assert server.job()["state"] == "finished" and not stored_bases(server)
    assert to_safetensors(server.model(trainable=True)) == to_safetensors(
        {"head": HEAD["head"] + 1}
    )
    waiting = export(server)
    assert waiting.status_code == 423 and "a is uploading" in waiting.text

    before = server.job()["spent"]["bytes_up"]
    ok(a.send_base())
    assert server.job()["spent"]["bytes_up"] - before == len(BASE)
    assert export(server).content == to_safetensors({"head": HEAD["head"] + 1} | BODY)

    begin(server, a, "second")
    assert a.check_in().send_base is None
    assert export(server, "second").content == to_safetensors(HEAD | BODY)
    assert [key for key in server.blobs() if server.aggregator.blobs.size(key) >= len(BASE)] == [
        f"bases/{hashlib.sha256(BASE).hexdigest()}"
    ]


def test_a_device_that_cannot_build_it_waits_and_then_gets_it(server):
    a, (old,) = *joined(server, "a"), server.join("old")
    begin(server, a)
    assert fetch_base(old).status_code == 503
    assert bases.NOT_YET in server.call("GET", "/jobs/job/rounds/1").text
    ok(a.send_base())
    assert ok(fetch_base(old)).content == b"".join(codec.encode(BODY, {}))
    assert bases.NOT_YET not in server.call("GET", "/jobs/job/rounds/1").text
    how = f"/bases/{old.assignment().frozen}/assignment"
    assert ok(old.call("GET", how)).json()["kind"] == "initialize"
    (stranger,) = server.join("stranger", task="another")
    assert stranger.call("GET", how).status_code == 404


def test_another_holder_is_asked_when_the_first_is_off_or_cannot(server):
    a, b = joined(server, "a", "b")
    begin(server, a, rounds=9, deadline=10**5)
    ok(b.deliver(HEAD))
    a.send_part(100)
    server.wait(100, alive=[b])
    request = b.check_in().send_base
    ok(b.call("DELETE", f"/assignments/{request.assignment}/base"))
    server.settle()
    refused = export(server)
    assert refused.status_code == 409 and "--trainable" in refused.text
    server.now += bases.ASK_AGAIN_SECONDS
    server.wait(1, alive=[b])
    assert b.check_in().send_base

    server.wait(100, alive=[a])
    assert a.send_part(0) == 100
    ok(a.send_base())
    ok(a.deliver(HEAD))
    server.settle()
    assert server.job()["rounds"][0]["delivered"] == ["a", "b"]
    assert export(server).content == to_safetensors(HEAD | BODY)


def test_a_wrong_or_damaged_base_is_asked_for_again(server):
    (a,) = joined(server, "a")
    begin(server, a)
    assert a.send_base(BASE[:-1] + b"?").status_code == 409 and not stored_bases(server)
    request = a.check_in().send_base
    ok(a.send_base())
    assert a.begin_upload(Holder.under(request), request.sha256, len(BASE)).status_code == 410
    server.aggregator.blobs.put(stored_bases(server)[0], BASE[:-1] + b"?")
    assert "damaged" in export(server).text
    server.aggregator.blobs.put(stored_bases(server)[0], BASE)
    ok(export(server))  # The store has come right by itself.
    server.aggregator.blobs.delete(stored_bases(server)[0])
    server.settle()
    ok(a.send_base())
    assert export(server).content == to_safetensors(HEAD | BODY)


def test_a_job_starts_from_one_whose_base_has_yet_to_arrive(server):
    (a,) = joined(server, "a")
    begin(server, a)
    ok(a.deliver({"head": HEAD["head"] + 1}))
    server.settle()
    seeded = {name: tensor * 0 for name, tensor in (HEAD | BODY).items()}
    frozen = dict.fromkeys(BODY, "frozen")
    server.start(seeded, frozen, name="same", initial_weights="job:job")
    assert a.assignment().frozen == hashlib.sha256(BASE).hexdigest()
    ok(a.deliver(HEAD))
    server.settle()

    server.start(seeded, {"body": "frozen"}, name="thawed", initial_weights="job:job")
    assert "yet to arrive" in server.job("thawed")["reason"]
    ok(a.send_base())
    server.settle()
    assert export(server, "same").content == to_safetensors(HEAD | BODY)
    assert export(server, "thawed").content == export(server).content
    assert len(stored_bases(server)) == 2


def test_a_trainable_export_starts_a_job_only_on_the_base_that_it_was_trained_on(server):
    (a,) = joined(server, "a")
    frozen = dict.fromkeys(BODY, "frozen")
    server.start(HEAD | BODY, frozen)
    content = ok(server.call("GET", "/jobs/job/model?trainable=true")).content
    sha256 = hashlib.sha256(content).hexdigest()
    ok(server.call("PUT", f"/weights/{sha256}", content=content))
    ok(a.deliver(HEAD))
    server.settle()
    other = HEAD | BODY | {"body": BODY["body"] + 1}
    server.start(other, frozen, name="other", initial_weights=f"sha256:{sha256}")
    assert "builds other ones" in server.job("other")["reason"]
    server.start(HEAD | BODY, frozen, name="same", initial_weights=f"sha256:{sha256}")
    assert export(server, "same").content == to_safetensors(HEAD | BODY)


def test_a_base_goes_with_the_last_job_that_uses_it(server):
    (a,) = joined(server, "a")
    for name in ("job", "second"):
        begin(server, a, name)
        if name == "job":
            ok(a.send_base())
        ok(fetch_base(a))
        ok(a.deliver(HEAD))
        server.settle()
    for name, left in (("job", 1), ("second", 0)):
        with server.aggregator.transaction() as tx:
            forget = update(JobRow).where(JobRow.name == name)
            tx.session.exec(forget.values(frozen=None, base_state=None))
        server.settle()
        assert len(stored_bases(server)) == left


@pytest.mark.local_stores
def test_a_job_of_an_earlier_release_keeps_its_own_copy(server):
    (a,) = server.join("a")
    server.start(HEAD | BODY, dict.fromkeys(BODY, "frozen"))
    (key,) = stored_bases(server)
    server.aggregator.blobs.put(key.replace("bases", "jobs/job/models"), BASE)
    with server.aggregator.transaction() as tx:
        tx.session.get_one(JobRow, "job").base_state = None
    server.settle()
    assert not stored_bases(server) and not inventory.verify(server.urls).faults
    assert ok(fetch_base(a)).content == b"".join(codec.encode(BODY, {}))
    ok(a.deliver(HEAD))
    server.settle()
    server.start(HEAD | BODY, dict.fromkeys(BODY, "frozen"), name="next", initial_weights="job:job")
    assert export(server).content == export(server, "next").content == to_safetensors(HEAD | BODY)


@pytest.mark.slow
@pytest.mark.local_stores
def test_a_backup_holds_as_much_of_a_base_as_has_come(server, tmp_path):
    (a,) = joined(server, "a")
    begin(server, a)
    a.send_part(100)
    found = backup.back_up(server.urls, tmp_path / "early")
    assert not found.faults and "on its devices only" in found.notes[0]
    backup.restore(tmp_path / "early", StoreUrls(tmp_path / "restored"))
    a.server = restored = Scripted(tmp_path / "restored")
    assert a.send_part(0) == 100
    ok(a.send_base())
    assert not backup.back_up(restored.urls, tmp_path / "late").notes
    assert export(Scripted(tmp_path / "late")).content == to_safetensors(HEAD | BODY)
    restored.aggregator.blobs.delete(stored_bases(restored)[0])
    (fault,) = inventory.verify(restored.urls).faults
    assert "the base" in fault


@pytest.mark.slow
@pytest.mark.local_stores
def test_memory_does_not_follow_the_base(server, tmp_path):
    """It is one tensor, which comes as half-precision initial weights."""
    (a,) = server.join("a")
    body = np.arange(8 << 20, dtype=np.float32) % 1000
    content = to_safetensors({"body": body.astype(np.float16)})
    sha256, aggregator = hashlib.sha256(content).hexdigest(), server.aggregator

    def source(start):
        return (content[at : at + 50_000] for at in range(start, len(content), 50_000))

    tracemalloc.start()
    try:
        initial_weights.receive(aggregator, sha256, source, len(content))
        server.start(HEAD | {"body": body}, {"body": "frozen"}, initial_weights=f"sha256:{sha256}")
        assignment = a.assignment()
        deque(downloads.model(aggregator, "a", assignment.id, assignment.frozen, None).stream(), 0)
        deque(model_files.export_file(aggregator, "job", None).stream(), 0)
        ok(server.call("POST", "/jobs/job/promote"))
        ok(server.submit("next", initial_weights="job:job"))
        server.settle()
        assert not backup.back_up(server.urls, tmp_path / "copy").faults
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < body.nbytes / 2
    assert np.array_equal(from_safetensors(export(server).content)["body"], body)
