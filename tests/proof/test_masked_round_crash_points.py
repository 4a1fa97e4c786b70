"""A real `emberfl serve` is recorded through a masked round, and cut at each sync from its freeze.

The key holder's ledger is not on that disk, and remembers all that was ever asked of it.
"""

from contextlib import closing
from functools import partial

import pytest

from emberfl_aggregator.store.blobs import FolderStore
from emberfl_cli.local import LocalAggregator
from tests.proof.disk import FATES, Recorder
from tests.proof.test_aggregator_crash_points import Real
from tests.support.fleet import events, wait_for
from tests.support.masked_fleet import SECURE, ScriptedHolder, join_masking
from tests.support.scripted import Scripted, ok, weights

pytestmark = [pytest.mark.slow, pytest.mark.local_stores]

CHANGES = {"a": 1, "b": 2, "c": 6}


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recorded")
    with Recorder(folder / "disk") as recorder:
        process = LocalAggregator(recorder.folder / "state", "--heartbeat=600")
        process.environment |= recorder.environment
        recorder.callback(process.cut)
        process.start()
        server = Real(process)
        recorder.callback(server.http.close)
        devices, holder = join_masking(server, *CHANGES), ScriptedHolder(server, "holder", folder)
        ok(holder.enrol(server.token().secret))
        ok(server.submit(reproducible=True, **SECURE))
        ok(next(device for device in devices if device.assignment()).initialize(weights(), {}))
        wait_for(devices[0].assignment)
        for device in devices:
            if device is devices[-1]:
                recorder.promise(partial(knows_the_key, holder))
            ok(device.send(CHANGES[device.name]))
        (name,) = holder.check_in().sets
        recorder.promise(partial(keeps_the_set, holder, name, holder.frozen(name).members))
        holder.answer()
        recorder.promise(partial(asks_no_more, holder))
        wait_for(lambda: events(process, "job_finished"))
        model = server.job()["rounds"][0]["model_sha256"]
        assert process.stop() == 0
        return recorder, [*devices, holder], model


def knows_the_key(holder, server):
    assert server.fleet()[holder.name]["key_holder"] == holder.key


def keeps_the_set(holder, name, members, _server):
    if sets := holder.check_in().sets:
        assert sets == [name]
        assert holder.frozen(name).members == members


def asks_no_more(holder, server):
    server.settle()
    assert not holder.check_in().sets


def recover(cut, folder, parties):
    state = cut.restore(folder) / "state"
    FolderStore(state / "blobs").drop_unfinished()
    server, (*devices, holder) = Scripted(state), parties
    with closing(server.aggregator.database):
        for party in parties:
            party.server = server
        for check in cut.promises:
            check(server)
        for device in (device for device in devices if device.assignment()):
            assert len(cut.promises) == 1, "a member of a frozen set is asked again"
            ok(device.send(CHANGES[device.name]))
        holder.answer()
        server.settle()
        assert server.job()["state"] == "finished"
        assert not server.aggregator.blobs.children("sets")
        return server.job()["rounds"][0]["model_sha256"]


@pytest.mark.parametrize("fate", FATES)
def test_a_cut_at_any_sync_ends_in_the_same_set_and_model(recording, tmp_path, fate):
    recorder, parties, model = recording
    cuts = [cut for cut in recorder.cuts(fate) if cut.promises]
    print(f"{len(cuts)} restarts")
    assert len(cuts) > 8
    for number, cut in enumerate(cuts):
        print(cut.title)
        assert recover(cut, tmp_path / str(number), parties) == model


@pytest.mark.parametrize(("kind", "where"), [("file", "*/sets/*/*/*"), ("folder", "*/sets/*/*")])
def test_it_fails_without_a_sync_of_the_answer(recording, tmp_path, kind, where):
    recorder, parties, _ = recording
    cuts = recorder.cuts("nothing", removed=lambda s: s.kind == kind and s.path.match(where))
    answered = next(cut for cut in cuts if len(cut.promises) == 3)
    with pytest.raises(AssertionError):
        recover(answered, tmp_path / "cut", parties)
