"""A real `emberfl serve` is cut at every sync while it takes a peer's models in parts and mixes."""

import os
import subprocess
import time
from contextlib import closing

import numpy as np
import pytest

from emberfl_aggregator.service.upkeep import background, inventory
from emberfl_cli.local import LocalAggregator
from emberfl_shared.wire.peers import PART_BYTES
from tests.aggregator.test_peers import train
from tests.proof.disk import FATES, Recorder
from tests.proof.test_aggregator_crash_points import Real
from tests.support.fleet import wait_for
from tests.support.peering import Line
from tests.support.scripted import Scripted

pytestmark = [pytest.mark.long, pytest.mark.local_stores]

# The peer has a third of the samples, so a pass that is lost or repeated ends in another model:
# (3 * 9 + 1) / 4 = 7 here and (9 + 1) / 2 = 5 there, and then (3 * 7 + 5) / 4.
MIXED = 6.5


def prepared(state, address):
    server = Scripted(state)
    server.now, server.aggregator.addresses = time.time(), [address]
    server.join("device")
    server.start({"w": np.zeros(PART_BYTES * 3 // 8, np.float32)}, rounds=2)
    return server


def record(recorder, peer):
    """The line from the peer. Each part that is accepted is a promise."""
    state = recorder.folder / "state"
    server = prepared(state, "https://recorded")
    with closing(server.aggregator.database):
        line = Line(peer, server)
        train(peer, 1, samples=1)
        train(server, 9, samples=3)
    shim = os.environ | recorder.environment
    subprocess.run(["sync", recorder.folder, *recorder.folder.rglob("*")], env=shim, check=True)
    recorder.promise("prepared")
    process = LocalAggregator(state, "--heartbeat=600")
    process.environment |= recorder.environment
    recorder.callback(process.cut)
    process.start()
    line.server = Real(process)
    recorder.callback(line.server.http.close)

    def has_closed():
        for part in line.swap()[0].wants:
            recorder.promise(part)
        background.do_chores(peer.aggregator)
        return line.server.job()["rounds_done"] and peer.job()["rounds_done"]

    wait_for(has_closed)
    return line


def recover(cut, folder, line):
    line.server = server = Scripted(cut.restore(folder) / "state")
    with closing(server.aggregator.database):
        assert not inventory.verify(server.urls).faults, cut.title
        server.now = time.time()
        server.restart()
        asked = []
        while not server.job()["rounds_done"]:
            asked += line.swap()[0].wants
            server.settle()
        assert not any(part in cut.promises for part in asked), "an accepted part was lost"
        assert (server.model()["w"] == MIXED).all(), cut.title


def test_a_cut_at_any_sync_loses_no_part_and_counts_no_model_twice(tmp_path):
    peer = prepared(tmp_path / "peer", "https://peer")
    with closing(peer.aggregator.database):
        with Recorder(tmp_path / "disk") as recorder:
            line = record(recorder, peer)
        cuts = [cut for fate in FATES for cut in recorder.cuts(fate) if cut.promises]
        assert len(cuts[-1].promises) == 1 + 2 * 2
        for number, cut in enumerate(cuts):
            recover(cut, tmp_path / str(number), line)

        def is_of_a_part(sync):
            return "inbox" in sync.path.parts

        unsynced = recorder.cuts("nothing", removed=is_of_a_part)
        cut = next(cut for cut in unsynced if len(cut.promises) == 2)
        with pytest.raises(AssertionError):
            recover(cut, tmp_path / "unsynced", line)
