"""An action names the revision that it saw, so a repeat or a stale caller changes nothing."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.scripted import OPERATOR, PLAIN, ok, weights

pytestmark = pytest.mark.slow

ACTIONS = {
    "pause": ("POST", "/jobs/job/pause", None),
    "cancel": ("POST", "/jobs/job/cancel", None),
    "update": ("PATCH", "/jobs/job", {"rounds": 30}),
    "rollback": ("POST", "/jobs/job/rollback?round=1", None),
    "promote": ("POST", "/jobs/job/promote?round=2", None),
    "promote the latest": ("POST", "/jobs/job/promote", None),
    "extend": ("POST", "/jobs/job/rounds/3/extend", {"by": "5m"}),
    "close": ("POST", "/jobs/job/rounds/3/close", None),
    "drain": ("POST", "/devices/a/drain", None),
    "quarantine": ("POST", "/devices/a/quarantine", None),
    "release": ("POST", "/devices/a/release", None),
    "dismiss": ("POST", "/devices/a/dismiss", None),
    "revoke": ("POST", "/devices/a/revoke", None),
    "label": ("PATCH", "/devices/a/labels", {"add": ["x=1"]}),
    "revoke a token": ("DELETE", "/tokens/other", None),
}


def train(server, rounds=1):
    for _ in range(rounds):
        for device in server.devices:
            if device.assignment():
                ok(device.deliver(weights(server.job()["rounds_done"] + 1)))
        server.settle()


@pytest.fixture
def other(server):
    """Another operator's headers, with a job halfway through round 3."""
    a, _ = server.join("a", "b")
    server.start(rounds=20, keep_models=20, **PLAIN)
    train(server, 2)
    ok(a.deliver(weights(3)))
    return make_operator(server)


def make_operator(server):
    made = ok(server.call("POST", "/tokens", json={"kind": "operator", "name": "other"})).json()
    return {"authorization": f"Bearer {made['token']}"}


def look(server, path="/jobs/job"):
    return ok(server.call("GET", path)).headers["etag"]


def do(server, action, tag, caller=OPERATOR):
    method, path, body = ACTIONS[action]
    return server.http.request(method, path, json=body, headers=caller | {"if-match": tag})


def trail(server):
    return ok(server.call("GET", "/events?audit=true")).json()


@pytest.mark.long
@pytest.mark.parametrize("action", ACTIONS)
def test_a_repeat_succeeds_and_changes_nothing(server, other, action):
    tag, before = look(server), len(trail(server))
    with ThreadPoolExecutor() as pool:
        first, second = pool.map(lambda _: ok(do(server, action, tag)), range(2))
    assert (first.content, len(trail(server))) == (second.content, before + 1)


def test_a_rollback_repeated_after_good_rounds_keeps_them(server, other):
    tag = look(server)
    ok(do(server, "rollback", tag))
    train(server, 3)
    after = server.job()
    ok(do(server, "rollback", tag))
    assert server.job() == after
    assert (after["rounds_planned"], server.model()["w"][0]) == (21, 6)


@pytest.mark.parametrize("action", ["promote", "promote the latest"])
def test_a_promotion_is_not_repeated_with_another_model(server, action):
    server.join("a")
    server.start(rounds=20, keep_models=2, **PLAIN)
    train(server, 2)
    tag = look(server)
    ok(do(server, action, tag))
    train(server, 3)
    assert ok(do(server, action, tag)).json()["round"] == 2


def test_progress_stops_only_what_depends_on_the_latest_round(server, other):
    tag = look(server)
    train(server)
    for action in ("rollback", "promote the latest", "close", "extend"):
        refusal = do(server, action, tag)
        assert refusal.status_code == 412
        assert "since you looked, round 3" in refusal.json()["detail"]
    for action in ("promote", "update", "pause", "cancel"):
        tag = look(server)
        train(server, action != "cancel")
        ok(do(server, action, tag))
    assert server.job()["state"] == "cancelled"


def test_what_another_operator_did_is_not_undone_unseen(server, other):
    tag = look(server)
    ok(do(server, "quarantine", tag, other))
    ok(do(server, "extend", tag, other))
    for action in ("release", "extend", "cancel"):
        refusal = do(server, action, tag)
        assert (refusal.status_code, "(by other)" in refusal.json()["detail"]) == (412, True)
    ok(server.http.post("/devices/b/drain", headers=OPERATOR | {"if-match": tag}))


def test_only_a_change_to_the_same_label_stands_in_the_way_of_one(server, other):
    for theirs, status in (("site=north", 200), ("x=2", 412)):
        tag = look(server)
        ok(server.http.patch("/devices/a/labels", json={"add": [theirs]}, headers=other))
        assert do(server, "label", tag).status_code == status
    assert server.fleet()["a"]["labels"] == ["site=north", "x=2"]


def test_a_repeat_of_what_has_been_undone_says_both(server, other):
    tag = look(server)
    ok(do(server, "pause", tag))
    ok(server.call("POST", "/jobs/job/resume"))
    detail = do(server, "pause", tag).json()["detail"]
    assert "done already" in detail and "since then, job job was resumed" in detail
    assert server.job()["state"] == "running"


def test_a_namesake_is_not_revoked_in_its_place(server, other):
    ok(server.call("POST", "/devices/a/revoke"))
    tag = look(server, "/devices/a")
    server.join("a")
    ok(server.call("DELETE", "/tokens/other"))
    make_operator(server)
    assert [do(server, each, tag).status_code for each in ("revoke", "revoke a token")] == [412] * 2


def test_a_token_is_made_once(server):
    headers = OPERATOR | {"if-match": look(server, "/tokens")}
    replies = [server.http.post("/tokens", json={}, headers=headers) for _ in range(2)]
    assert [reply.status_code for reply in replies] == [201, 412]
    assert replies[0].json()["name"] in replies[1].json()["detail"]


def test_the_spellings_of_a_tag_and_calls_without_one(server, other):
    for wrong in ("", "soon", '"999999"', '"-1"', '"1", "2"', "9" * 30):
        assert do(server, "extend", wrong or '""').status_code == 412
    for spell in ("W/{}".format, lambda tag: tag.strip('"'), lambda _: "*"):
        ok(do(server, "extend", spell(look(server))))
    for _ in range(2):
        left = ok(server.call("POST", "/jobs/job/rounds/3/extend", json={"by": 300})).json()
    assert left["seconds_left"] == 100 + 5 * 300
