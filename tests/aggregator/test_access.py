import re

from fastapi.routing import iter_route_contexts

from tests.support.scripted import OPERATOR, ScriptedDevice, ok, weights

OPEN = {"/v1/health", "/v1/ready", "/v1/enrolment", "/v1/enrolment/ca"}


def guarded_calls(server):
    """From the application itself, so that a route left out of the description is walked too."""
    calls = [
        (method, re.sub(r"{\w+}", "0" * 63, route.path_format).removeprefix("/v1"))
        for route in iter_route_contexts(server.http.app.routes)
        if (route.path_format or "").startswith("/v1/") and route.path_format not in OPEN
        for method in route.methods
    ]
    assert len(calls) > 35
    return calls


def test_every_other_route_wants_the_right_kind_of_credential(server):
    [a] = server.join("a")
    as_device = {"authorization": f"Bearer {a.credential}"}
    as_joiner = {"authorization": f"Bearer {server.token().secret}"}
    for method, url in guarded_calls(server):
        wrong_kind = OPERATOR if url.startswith("/device/") else as_device
        for headers in ({}, as_joiner, wrong_kind):
            assert server.http.request(method, url, headers=headers).status_code == 401, url


def test_a_read_only_token_reads_everything_and_steers_nothing(server):
    made = ok(server.call("POST", "/tokens", json={"kind": "reader", "name": "grafana"}))
    as_reader = {"authorization": f"Bearer {made.json()['token']}"}
    server.aggregator.stopping = True  # so that the event stream ends
    for method, url in guarded_calls(server):
        status = server.http.request(method, url, headers=as_reader).status_code
        if url.startswith("/device/"):
            assert status == 401, url
        elif method == "GET" or url in ("/plan", "/login-links"):  # A link carries no more rights.
            assert status in (200, 201, 404, 422), url
        else:
            assert status == 403, url


def test_a_device_reaches_only_its_own_assignment(server):
    a, b = server.join("a", "b")
    server.start()
    theirs = a.assignment()
    ok(a.checkpoint(theirs, 3, b"sealed"))
    sha256 = a.assignment().checkpoint.sha256
    assert ok(a.call("GET", f"/assignments/{theirs.id}/checkpoints/{sha256}")).content == b"sealed"
    replies = [
        b.call("GET", f"/assignments/{theirs.id}/checkpoints/{sha256}"),
        b.call("GET", f"/assignments/{b.assignment().id}/checkpoints/{sha256}"),
        b.call("GET", f"/assignments/{theirs.id}/models/{theirs.model}"),
        b.begin_upload(theirs, "0" * 64, 1),
        b.patch(theirs, sha256, 6, b""),
        b.put(theirs, "result", sha256=sha256, samples=1),
        b.put(theirs, "failure", error="crashed"),
    ]
    assert {reply.status_code for reply in replies} == {404}


def test_wrong_expired_and_spent_tokens_each_say_so(server):
    def refusal(secret):
        return ScriptedDevice(server, "b", "task").enrol(secret).json()["detail"]

    assert "did not issue" in refusal("x" * 43)
    brief, single = server.token(lifetime="1m"), server.token()
    server.now += 180
    assert "expired 2 min ago" in refusal(brief.secret)
    ok(ScriptedDevice(server, "a", "task").enrol(single.secret))
    assert "used up" in refusal(single.secret)


def test_joining_again_spends_nothing_and_a_taken_name_is_refused(server):
    secret = server.token(uses=2).secret
    first, namesake = ScriptedDevice(server, "a", "task"), ScriptedDevice(server, "a", "task")
    for _ in range(3):
        ok(first.enrol(secret))
    assert "is taken" in namesake.enrol(secret).text
    ok(server.call("POST", "/devices/a/revoke"))
    assert "revoked" in first.enrol(secret).text
    ok(namesake.enrol(secret))
    assert first.call("POST", "/check-in").status_code == 401
    assert namesake.check_in().assignment is None


def test_a_quarantined_device_loses_its_place_until_released(server):
    a, b = server.join("a", "b")
    server.start(rounds=3)
    ok(server.call("POST", "/devices/b/quarantine"))
    ok(a.deliver(weights()))
    server.wait(8, alive=[a, b])
    assert (server.job()["rounds_done"], b.assignment()) == (1, None)
    assert server.fleet()["b"]["quarantined"]
    ok(server.call("POST", "/devices/b/release"))
    server.settle()
    assert b.assignment().round == 2
