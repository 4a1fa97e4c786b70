"""A receiver on loopback is told what needs a person, through its own faults and ours."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest

from emberfl_aggregator.service.upkeep import alerts, webhook
from emberfl_shared.errors import EmberError
from tests.aggregator.test_named_models import join
from tests.support import nightly
from tests.support.fleet import wait_for
from tests.support.scripted import Scripted, ok, weights
from tests.support.warm import WarmAggregator

SECRET = "only-the-receiver-knows"


class Receiver(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.status, self.tries, self.taken = 204, 0, []
        self.url = f"http://127.0.0.1:{self.server_port}/{SECRET}"

    def kinds(self):
        return [body["kind"] for body in self.taken]


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.tries += 1
        if self.server.status == 204:
            self.server.taken.append(body)
        if self.server.status:  # or else it hangs up
            self.send_response(self.server.status)
            self.send_header("location", "/elsewhere")
            self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def receiver():
    with Receiver() as running:
        threading.Thread(target=running.serve_forever, args=[0.01], daemon=True).start()
        yield running
        running.shutdown()


@pytest.fixture
def connect(receiver):
    with httpx.Client(trust_env=False, verify=False) as client:
        yield lambda server: webhook.Webhook(server.aggregator, receiver.url, client)


def tell(server, message, kind="job_failed"):
    with server.aggregator.transaction() as tx:
        tx.tell(kind, message)


def logged(server):
    return [event["message"] for event in ok(server.call("GET", "/events")).json()]


@pytest.mark.slow
def test_a_stall_and_devices_in_trouble_are_told_once_they_have_lasted(
    server, receiver, connect, monkeypatch
):
    monkeypatch.setattr(alerts, "PATIENCE", 1)
    a, *_ = server.join(*"abcdefghijkl")
    server.start(devices_per_round=2, quorum=2)
    hook = connect(server)

    def look(after):
        server.wait(after, alive=[a])
        alerts.look(server.aggregator)
        hook.post_due()

    for after in (100, 9):
        look(after)
    assert receiver.kinds() == ["webhook_set"]
    for after in (1, 12):
        look(after)
    assert sorted(receiver.kinds()[1:]) == ["devices_in_trouble", "job_stalled"]
    told = {body["kind"]: body["message"] for body in receiver.taken}
    assert told["job_stalled"].startswith("job job is stalled in round 1")
    assert told["devices_in_trouble"].startswith("11 devices are in trouble; b: ")
    assert told["devices_in_trouble"].endswith("and 1 more")


def test_a_finish_and_a_promotion_are_told_and_nothing_older(server, receiver, connect):
    (a,) = server.join("a")
    tell(server, "long ago")
    hook = connect(server)
    server.start()
    ok(a.deliver(weights(1)))
    server.settle()
    ok(server.call("POST", "/jobs/job/promote"))
    tell(server, "<!channel> & co")
    hook.post_due()
    assert receiver.kinds() == ["webhook_set", "job_finished", "model_promoted", "job_failed"]
    assert [body["job"] for body in receiver.taken[1:3]] == ["job", "job"]
    assert receiver.taken[-1]["text"] == "&lt;!channel&gt; &amp; co"


def test_a_hidden_job_is_not_told_of_even_once_it_is_deleted(server, receiver, connect):
    join(server, "a")
    hook = connect(server)
    ok(server.submit(only="describe"))
    with server.aggregator.transaction() as tx:
        tx.tell("job_finished", "job job finished", job="job")
    ok(server.call("POST", "/jobs/job/cancel"))
    for _ in range(2):
        hook.post_due()
        nightly.sleep(server, 15)
    assert server.call("GET", "/jobs/job").status_code == 404
    assert receiver.kinds() == ["webhook_set"]


@pytest.mark.parametrize("status", [503, 302, None])
def test_events_wait_for_the_receiver_in_order_and_through_a_restart(
    server, receiver, connect, status
):
    hook, receiver.status = connect(server), status
    tell(server, "first")
    for _ in range(7):
        hook.post_due()
        server.now += 1
    assert receiver.tries == 3  # after 0, 1 and 3 seconds
    server.restart(after=7 * 86_400)
    hook = connect(server)
    tell(server, "second")
    hook.post_due()
    receiver.status = 204
    server.now += webhook.LONGEST_PAUSE
    hook.post_due()
    assert [body["message"] for body in receiver.taken[1:]] == ["first", "second"]
    assert [m.startswith("the webhook") for m in logged(server)].count(True) == 2
    assert SECRET not in json.dumps([logged(server), receiver.taken])


def test_a_cut_during_a_post_repeats_it_and_a_replica_does_not(
    server, receiver, connect, monkeypatch, tmp_path
):
    hook, other = connect(server), connect(Scripted(tmp_path / "other", replica_of=server))
    monkeypatch.setattr(hook, "_record", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        hook.post_due()
    other.post_due()
    assert receiver.tries == 1
    server.now += webhook.CLAIM_SECONDS
    other.post_due()
    assert receiver.taken == receiver.taken[:1] * 2


def test_an_event_that_is_refused_for_a_day_is_skipped(server, receiver, connect):
    hook, receiver.status = connect(server), 400
    hook.post_due()
    server.now += webhook.REFUSED_SECONDS + 1
    tell(server, "later")
    hook.post_due()
    receiver.status = 204
    server.now += 1
    hook.post_due()
    assert [body["message"] for body in receiver.taken] == ["later"]


@pytest.mark.parametrize(
    "url", [SECRET, f"ftp://host/{SECRET}", f"http://host:{SECRET}", "https://"]
)
def test_a_bad_url_is_refused_and_not_repeated(url):
    with pytest.raises(EmberError, match="takes a URL") as raised:
        webhook.checked(url)
    assert SECRET not in str(raised.value)


@pytest.mark.long
@pytest.mark.local_stores
def test_a_real_aggregator_posts_after_a_cut_and_keeps_the_url_to_itself(receiver, tmp_path):
    process, receiver.status = WarmAggregator(tmp_path / "state"), 500
    process.environment |= {"EMBERFL_WEBHOOK": receiver.url, "no_proxy": "*", "NO_PROXY": "*"}
    try:
        process.start()
        wait_for(lambda: receiver.tries >= 2)
        process.cut()
        receiver.status = 204
        process.start()
        wait_for(lambda: receiver.kinds() == ["webhook_set"])
    finally:
        process.cut()
    kept = [path.read_bytes() for path in process.state.rglob("*") if path.is_file()]
    assert SECRET.encode() not in b"".join([*kept, json.dumps(process.log).encode()])
