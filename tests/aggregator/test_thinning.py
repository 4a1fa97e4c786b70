"""Old rounds keep their figures, and lose what each device did in them."""

import pytest
from sqlmodel import select, update

from emberfl_aggregator.service.jobs import thinning
from emberfl_aggregator.store import round_archive
from emberfl_aggregator.store.tables import AssignmentRow, JobRow, RoundRow
from tests.aggregator.test_personal_parts import MODEL, NEW, deliver, promote, told
from tests.support import nightly
from tests.support.scripted import PLAIN, ok


@pytest.fixture(autouse=True)
def short(monkeypatch):
    monkeypatch.setattr(thinning, "WHOLE_ROUNDS", 1)
    monkeypatch.setattr(round_archive, "BLOCK_ROUNDS", 2)


@pytest.fixture
def pair(server):
    for device in server.join("a", "b"):
        device.capabilities = NEW
        device.check_in()
    return server.devices


def get(server, path, **query):
    return ok(server.call("GET", path, params=query))


def column(server, which):
    with server.aggregator.database.read() as session:
        return set(session.exec(select(which)))


def roll_back(server, number):
    ok(server.call("POST", "/jobs/job/rollback", params={"round": number}))


@pytest.mark.slow
def test_what_is_shown_of_a_thinned_job_stays_true(server, pair):
    server.start(rounds=7, keep_models=2, quorum=1, **PLAIN)
    nightly.train(server, pair)
    nightly.train(server, pair[:1])
    roll_back(server, 1)
    while server.job()["current"]:
        nightly.train(server, pair)
    job, history = server.job(), get(server, "/jobs/job/history.csv").text
    detail, audit = get(server, "/jobs/job/rounds/2").json(), get(server, "/events", audit=True)
    nightly.sleep(server, 13)
    assert server.job() == job
    nightly.sleep(server, 2)

    assert server.job() == job | {"rounds": job["rounds"][5:], "thinned_rounds": 5}
    assert column(server, RoundRow.number) == column(server, AssignmentRow.round) == {0, 6, 7, 8}
    assert get(server, "/jobs/job/history.csv").text == history
    page = get(server, "/jobs/job/history", offset=3, limit=4).json()
    assert ([row["number"] for row in page["items"]], page["total"]) == ([4, 5, 6, 7], 8)
    thinned = get(server, "/jobs/job/rounds/2").json()
    assert (thinned["undone"], thinned["updates"], thinned["missed"]) == (True, 1, 1)
    gone = {"thinned", "delivered", "failed", "problems", "notes", "assignments", "timeline"}
    assert {key for key in detail if thinned[key] != detail[key]} == gone
    events = get(server, "/events").json()
    assert [event for event in events if event["actor"]] == audit.json()
    assert [event["round"] for event in events if event["kind"] == "round_closed"] == [6, 7, 8]


def test_a_job_of_an_earlier_release_stays_whole_until_it_is_made_to_repeat(server, pair):
    server.start(rounds=4, keep_models=2, quorum=1, **PLAIN)
    for _ in range(4):
        nightly.train(server, pair)
    with server.aggregator.transaction() as tx:
        tx.session.exec(update(JobRow).values(predates_thinning=True, spent=None))
    job = server.job()
    nightly.sleep(server, 400)
    assert server.job() == job
    ok(server.call("PATCH", "/jobs/job", json={"every": "24h"}))
    server.settle()
    assert (server.job()["thinned_rounds"], server.job()["spent"]) == (1, job["spent"])


@pytest.mark.slow
def test_a_device_that_was_long_away_keeps_its_local_tensors(server, pair):
    a, b = pair
    server.start(MODEL, {"other": "local"}, rounds=9, keep_models=2, quorum=1, **PLAIN)
    updates = []
    for number in (1, 2, 3):
        updates.append(deliver(b, number))
        deliver(a, number)
        server.settle()
        if number == 1:
            promote(server)
    roll_back(server, 2)
    for _ in range(5):
        nightly.train(server, [a])
    ok(server.call("POST", "/jobs/job/pause"))
    before = told(a), told(b)
    nightly.sleep(server, 15)
    assert server.job()["thinned_rounds"] == 6 and (told(a), told(b)) == before
    assert told(b).start.accepted == updates[1] and set(told(b).kept) == set(updates[:2])


@pytest.mark.slow
def test_late_work_stays_with_the_round_that_counted_it(server, pair):
    a, b = pair
    server.start(rounds=4, keep_models=2, quorum=1, **PLAIN | {"late_rounds": 1})
    b.assignment()
    nightly.train(server, [a])
    deliver(b, 1)
    while server.job()["current"]:
        nightly.train(server, [a])
    rounds = server.job()["rounds"]
    nightly.sleep(server, 15)
    assert server.job()["rounds"] == rounds[1:] and rounds[1]["late"] == {"b": 1}
