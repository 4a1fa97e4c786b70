"""Streams, and what changes on a real terminal."""

import json
import os
import pty
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress

import pytest

from emberfl_cli.client import UnreachableError
from emberfl_shared.views import EventFilter
from tests.support.fleet import wait_for
from tests.support.scripted import ok, weights

pytestmark = pytest.mark.slow


class Running:
    def __init__(self, process, descriptor):
        self.process, self.descriptor, self.output = process, descriptor, b""
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self):
        with suppress(OSError):  # This is how a terminal ends.
            while chunk := os.read(self.descriptor, 65536):
                self.output += chunk

    def expect(self, text):
        wait_for(lambda: text.encode() in self.output or not self._reader.is_alive())
        assert text.encode() in self.output, self.output

    def end(self, stop=None):
        if stop:
            self.process.send_signal(stop)
        status = self.process.wait(120)
        self._reader.join()
        assert b"Traceback" not in self.output
        return status


@contextmanager
def started(served, command, *, terminal, **variables):
    ours, theirs = pty.openpty() if terminal else os.pipe()
    plain = {"NO_COLOR": "", "TERM": "xterm", "COLUMNS": "100", "LINES": "24"}
    process = subprocess.Popen(
        [sys.executable, "-m", "emberfl_cli", *command.split()],
        stdin=theirs if terminal else subprocess.DEVNULL,
        stdout=theirs,
        stderr=theirs if terminal else subprocess.DEVNULL,
        env=os.environ | served.environment | plain | variables,
        # A shell has its background jobs, which the tests may be, ignore Ctrl-C.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    os.close(theirs)
    try:
        yield Running(process, ours)
    finally:
        process.kill()
        process.wait()
        os.close(ours)


def test_the_event_stream_loses_and_repeats_nothing_over_an_outage(served, monkeypatch):
    monkeypatch.setattr("emberfl_cli.client.RECONNECT_SECONDS", 0)
    served.join("a", "b")

    def label(device, text):
        ok(served.call("PATCH", f"/devices/{device}/labels", json={"add": [f"n={text}"]}))

    with served.client() as client:
        stream = client.follow_events(EventFilter(device="a"))
        label("a", 1)  # before the stream has even connected
        assert next(stream).message.endswith("n=1")
        served.hang_up()
        assert isinstance(next(stream), UnreachableError)
        for device, text in (("a", 2), ("b", 3), ("a", 4)):
            label(device, text)
        served.listen()
        assert [next(stream).message[-3:] for _ in range(2)] == ["n=2", "n=4"]
        stream.close()


def test_streams_print_one_object_a_line_until_interrupted(served):
    served.join("a", "b")
    with (
        started(served, "events --follow --json --device b", terminal=False) as events,
        started(served, "fleet --watch --json", terminal=False) as fleet,
    ):
        events.expect("b joined")
        fleet.expect('"name":"b"')
        served.hang_up()
        ok(served.call("POST", "/devices/b/drain"))
        served.listen()
        events.expect("b was drained")
        fleet.expect('"drained":true')
        assert (events.end(signal.SIGINT), fleet.end(signal.SIGINT)) == (130, 130)
    kinds = [json.loads(line)["kind"] for line in events.output.splitlines()]
    assert (kinds[0], kinds[-1], len(kinds)) == ("joined", "device_drained", len(set(kinds)))
    assert [json.loads(line)["name"] for line in fleet.output.splitlines()] == ["a", "b", "b"]


def test_a_terminal_is_redrawn_in_colour_and_given_back(served):
    served.join("a")
    with started(served, "fleet --watch", terminal=True) as fleet:
        fleet.expect("1 device: 1 idle")
        ok(served.call("POST", "/devices/a/quarantine"))
        fleet.expect("\x1b[31mquarantined")
        assert fleet.end(signal.SIGINT) == 130
    assert b"\x1b[?1049l" in fleet.output[-30:]


def test_no_color_leaves_a_terminal_plain(served):
    served.join("a")
    ok(served.call("POST", "/devices/a/quarantine"))
    with started(served, "device show a", terminal=True, NO_COLOR="1") as shown:
        assert shown.end() == 0
    assert b"quarantined" in shown.output
    assert b"\x1b" not in shown.output


def test_a_job_is_watched_with_a_bar_and_its_time_left(served):
    [a] = served.join("a")
    served.start(rounds=2)
    served.wait(20, alive=[a])
    ok(a.deliver(weights(1)))
    served.settle()
    with started(served, "job watch job", terminal=True) as watching:
        watching.expect("about 20 s left")
        ok(a.deliver(weights(2)))
        served.settle()
        assert watching.end() == 0
    assert b"job: finished" in watching.output


def test_a_person_is_asked_before_what_cannot_be_undone(served):
    served.join("a")
    with started(served, "device revoke a", terminal=True) as revoking:
        revoking.expect("[y/N]")
        os.write(revoking.descriptor, b"n\n")
        assert revoking.end() == 1
    assert served.fleet()["a"]["state"] == "idle"
