"""What a round does once, or ahead of being asked."""

import errno

import pytest

from emberfl_aggregator.service.upkeep import background
from emberfl_aggregator.store.held_updates import MOST_UPDATES
from emberfl_shared import codec
from tests.support.scripted import ok, weights


def calls_of(monkeypatch, owner, name):
    original, calls = getattr(owner, name), []

    def counted(*arguments, **options):
        calls.append(arguments)
        return original(*arguments, **options)

    monkeypatch.setattr(owner, name, counted)
    return calls


def test_only_the_updates_that_were_not_held_are_decoded_again(server, monkeypatch):
    devices = server.join("a", "b", "c")
    server.start(rounds=2)
    for value in (3, 9):
        for change, device in enumerate(devices, -1):
            ok(device.deliver(weights(value + change)))
        decoded = calls_of(monkeypatch, codec, "Decoder")
        server.settle()
        assert len(decoded) == len(devices) - MOST_UPDATES
        assert server.model()["w"].tolist() == [value] * 4


@pytest.mark.parametrize("fails", [False, True])
def test_a_new_model_is_packed_ahead_and_never_read_back(server, monkeypatch, fails):
    [a] = server.join("a")
    server.start(rounds=2)
    old = a.assignment()
    base = a.base(old)
    ok(a.deliver(weights(5)))
    reads = calls_of(monkeypatch, server.aggregator.models, "read")

    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        if fails:
            patch.setattr(codec, "encode", full)
        background.do_chores(server.aggregator, pack_ahead=True)
    new = a.assignment()
    assert (f"jobs/job/models/{new.model}.from-{old.model}" in server.blobs()) != fails
    reply = ok(a.call("GET", f"/assignments/{new.id}/models/{new.model}?base={old.model}"))
    assert codec.decode([reply.content], base)["w"].tolist() == [5] * 4
    assert not reads
