"""`emberfl job delete`."""

import os

import pytest
from sqlmodel import func, select

from emberfl_aggregator.service.jobs import deletion
from emberfl_aggregator.service.upkeep import inventory
from emberfl_aggregator.store.tables import METADATA
from tests.aggregator.test_personal_parts import MODEL, NEW, promote, told, train
from tests.support import bases, nightly
from tests.support.scripted import PLAIN, Scripted, ok, weights
from tests.support.visitor import Visitor


@pytest.fixture
def pair(server):
    for device in server.join("a", "b"):
        device.capabilities = NEW
        device.check_in()
    return server.devices


def delete(server, name="job"):
    return server.call("DELETE", f"/jobs/{name}")


def remains(server, name="job"):
    """Its blobs, and the tables that have rows of it."""
    owners = ((t, t.c.name if t.name == "jobs" else t.c.get("job")) for t in METADATA.sorted_tables)
    with server.aggregator.database.read() as session:
        tables = {
            table.name
            for table, job in owners
            if job is not None and session.exec(select(func.count()).where(job == name)).one()
        }
    return tables | {key for key in server.blobs() if key.startswith(f"jobs/{name}/")}


def faults(server):
    return inventory.verify(server.urls).faults


def test_only_the_audit_trail_is_left_and_the_name_is_free(server, pair):
    a, _ = pair
    server.start(MODEL, {"other": "local"}, **PLAIN)
    assert "is running; `emberfl job cancel` it first" in delete(server).text
    train(server, 1)
    seen = server.call("GET", "/events").json()[-1]["id"]
    headers = {"authorization": "Bearer the-operator", "if-match": f'"{seen}"'}
    for _ in range(2):  # The first answer may have been lost.
        ok(server.http.delete("/jobs/job", headers=headers))
    assert remains(server) == {"events"} and delete(server).status_code == 404
    events = server.call("GET", "/events?job=job").json()
    assert [event["kind"] for event in events] == ["job_submitted", "job_deleted"]
    assert a.check_in().jobs_deleted == 1 and not told(a).kept
    server.start(MODEL, {"other": "local"}, **PLAIN)
    assert told(a).start.accepted is None and not told(a).kept
    ok(server.call("POST", "/jobs/job/cancel"))
    visitor = Visitor(server.http.app)
    visitor.log_in()
    assert "jobs/job/delete" in visitor.get("/jobs/job").text
    visitor.steer("/jobs/job/delete")
    assert remains(server) == {"events"}


@pytest.mark.slow
def test_a_base_goes_with_its_last_job_or_promotion(server):
    (holder,) = bases.joined(server, "holder")
    for name in ("job", "other"):
        bases.begin(server, holder, name, **PLAIN)
        ok(server.call("POST", f"/jobs/{name}/cancel"))
    promote(server, "other")
    assert "yet to be uploaded" in delete(server, "other").text
    ok(holder.send_base())
    export = ok(server.call("GET", "/jobs/other/model")).content
    ok(server.submit("later", initial_weights="job:job"))
    assert "'later' starts from 'job'" in delete(server).text
    ok(server.call("POST", "/jobs/later/cancel"))
    for name in ("job", "later"):
        ok(delete(server, name))
    server.settle()
    assert ok(server.call("GET", "/jobs/other/model")).content == export
    ok(delete(server, "other"))
    server.settle()
    (old,) = server.join("old")
    (whole,) = old.check_in().promotions
    assert ok(old.call("GET", f"/promotions/{whole.sha256}")).content == export
    assert not faults(server)
    ok(server.call("POST", "/models/other/withdraw"))
    server.settle()
    assert not bases.stored_bases(server)


@pytest.mark.slow
def test_local_tensors_still_carry_over_from_a_deleted_job(server, pair):
    a, _ = pair
    server.start(MODEL, {"other": "local"}, **PLAIN)
    first = train(server, 1)
    later = {"name": "later", "initial_weights": "job:job", "keep_models": 2}
    server.start(MODEL, {"other": "local"}, rounds=2, **later, **PLAIN)
    before = told(a, "later")
    ok(delete(server))
    assert told(a, "later") == before and told(a).kept == [first] == [before.start.accepted]
    for value in (2, 3):
        train(server, value)
    assert not told(a).kept


@pytest.mark.slow
def test_a_large_job_goes_in_batches_which_any_replica_finishes(
    server, pair, monkeypatch, tmp_path
):
    server.start(rounds=2, **PLAIN)
    for _ in range(2):
        nightly.train(server, pair)
    for name in ("BATCH_ROWS", "BATCH_BLOBS", "BATCHES"):
        monkeypatch.setattr(deletion, name, 2)
    ok(delete(server))
    assert "assignments" in remains(server) and not faults(server)
    assert server.call("GET", "/jobs").json()["items"] == []
    assert "still being deleted" in server.submit(rounds=2, **PLAIN).text
    replica = Scripted(tmp_path / "replica", replica_of=server)
    for _ in range(5):
        replica.settle()
    replica.aggregator.database.close()
    assert remains(server) == {"events"}


def test_the_jobs_of_data_and_evaluate_go_by_themselves(server, pair):
    ok(server.submit(only="describe"))
    ok(server.call("POST", "/jobs/job/cancel"))
    nightly.sleep(server, 13)
    assert "jobs" in remains(server)
    server.join("newest")
    nightly.sleep(server, 2)
    assert remains(server) == {"events"}


@pytest.mark.local_stores
def test_a_model_that_was_saved_after_its_job_had_gone_is_collected(server):
    server.aggregator.models.save("job", weights())
    server.settle()
    (key,) = server.blobs()
    os.utime(f"{server.aggregator.blobs.title}/{key}", (0, 0))
    server.settle()
    assert not server.blobs()
