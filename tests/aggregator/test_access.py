import re

from tests.support.scripted import OPERATOR, ScriptedDevice, ok, weights

OPEN = {"/v1/health", "/v1/enrolment", "/v1/enrolment/ca"}


def test_every_other_route_wants_the_right_kind_of_credential(server):
    [a] = server.join("a")
    as_device = {"authorization": f"Bearer {a.credential}"}
    as_joiner = {"authorization": f"Bearer {server.token().secret}"}
    paths = server.http.app.openapi()["paths"]
    assert len(paths) > 15
    for path in paths.keys() - OPEN:
        wrong_kind = OPERATOR if path.startswith("/v1/device/") else as_device
        for method in paths[path]:
            for headers in ({}, as_joiner, wrong_kind):
                url = re.sub(r"{\w+}", "0" * 63, path).removeprefix("/v1")
                assert server.http.request(method, url, headers=headers).status_code == 401, path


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
