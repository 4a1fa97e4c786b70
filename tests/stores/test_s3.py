"""A real S3 server, behind a slow link or a front that lacks a call."""

import os
import socket
import threading
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from emberfl_aggregator.store import s3
from emberfl_aggregator.store.blobs import read
from emberfl_aggregator.store.repositories import MAIN, Repositories
from emberfl_shared.errors import EmberError
from tests.support.proxies import HOST, Relay
from tests.support.servers import new_prefix


@pytest.fixture
def port(shared_stores):
    return int(shared_stores["store"].rpartition(":")[2])


@contextmanager
def behind(port, refuses):
    """A store whose server answers 501 to the requests that `refuses` picks."""

    class Front(BaseHTTPRequestHandler):
        def answer(self):
            body = self.rfile.read(int(self.headers.get("content-length", 0)))
            content = b"<?xml?>\n<Error><Code>NotImplemented</Code><Key>hunter</Key></Error>"
            status, headers = 501, [("content-length", len(content))]
            if not refuses(self.command, self.path):
                with closing(HTTPConnection(HOST, port)) as upstream:
                    upstream.request(self.command, self.path, body, dict(self.headers))
                    reply = upstream.getresponse()
                    status, headers, content = reply.status, reply.getheaders(), reply.read()
            self.send_response_only(status)
            for header in headers:
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(content)

        do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = answer  # noqa: N815

    with ThreadingHTTPServer((HOST, 0), Front) as front:
        threading.Thread(target=front.serve_forever, args=[0.02], daemon=True).start()
        yield s3.BucketStore(new_prefix(f"http://{HOST}:{front.server_address[1]}"))
        front.shutdown()


def test_a_server_without_bulk_delete_is_tidied(port):
    with behind(port, lambda _, path: "?delete" in path) as store:
        for key in ("up/a/1", "up/a/2", "up/b", "up/c"):
            store.put(key, b"x")
        store.delete_below("up/a")
        store.delete("up/b")
        assert [list(store.children("up/a")), store.size("up/b"), store.size("up/c")] == [
            [],
            None,
            1,
        ]


def test_a_failure_to_delete_is_logged_once_with_the_servers_code(port, caplog):
    with behind(port, lambda method, _: method == "DELETE") as store:
        repositories = Repositories(store, [])
        for _ in range(2):
            repositories.tidy(MAIN, lambda blobs: blobs.delete("key"))
    assert caplog.text.count("NotImplemented") == 1 and "hunter" not in caplog.text


def test_wrong_keys_are_named_by_the_servers_code_and_not_shown(shared_stores, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "hunter")
    with pytest.raises(OSError, match="SignatureDoesNotMatch") as refusal:
        s3.BucketStore(shared_stores["store"]).put("key", b"x")
    assert "hunter" not in str(refusal.value)
    monkeypatch.setenv("AWS_SESSION_TOKEN", "hunter\r")
    with pytest.raises(EmberError, match="AWS_SESSION_TOKEN holds a line break"):
        s3.BucketStore(shared_stores["store"])


def test_an_endpoint_from_the_environment_is_checked_too(shared_stores, monkeypatch):
    location, _, endpoint = shared_stores["store"].partition("?endpoint=")
    for bad in (f"{HOST}:1", f"http://{HOST}:99999", f"http://key:hunter@{HOST}:1"):
        monkeypatch.setenv("AWS_ENDPOINT_URL", bad)
        with pytest.raises(EmberError, match="must look like https://HOST:PORT") as refusal:
            s3.BucketStore(location)
        assert "hunter" not in str(refusal.value)
    monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
    s3.BucketStore(location).put("key", b"x")
    assert s3.BucketStore(shared_stores["store"]).size("key") == 1


@pytest.mark.slow
def test_a_large_blob_may_take_longer_than_a_small_request_may(port, monkeypatch):
    monkeypatch.setattr(s3, "SECONDS_A_MEBIBYTE", 3)
    content = os.urandom(11 << 20)
    with Relay(port) as link:
        link.rates["up"] = 2 << 20
        store = s3.BucketStore(new_prefix(link.url.replace("https", "http")))
        store.put("model", [content])
        assert read(store, "model") == content


def test_a_part_that_is_cut_off_is_sent_again(port):
    content = os.urandom(6 << 20)
    with Relay(port) as link:
        link.after(1 << 20, "up", link.cut)
        store = s3.BucketStore(new_prefix(link.url.replace("https", "http")))
        store.put("model", [content])
        assert link.tripped.is_set() and read(store, "model") == content


@pytest.mark.usefixtures("shared_stores")
def test_a_silent_server_is_not_given_the_wait_of_a_large_blob(monkeypatch):
    monkeypatch.setattr(s3, "SECONDS_A_MEBIBYTE", 0.1)
    with socket.create_server((HOST, 0)) as silent:
        store = s3.BucketStore(new_prefix(f"http://{HOST}:{silent.getsockname()[1]}"))
        with pytest.raises(OSError, match="HEAD"):
            store.put("model", iter([b"x"]))
