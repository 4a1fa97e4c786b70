"""A real `emberfl serve` is recorded while it thins one job and deletes another, and is cut."""

import os
import subprocess
import time
from contextlib import closing

import pytest

from emberfl_cli.local import LocalAggregator
from tests.aggregator.test_deleting_jobs import delete, faults, remains
from tests.aggregator.test_personal_parts import promote
from tests.proof.disk import FATES, Recorder
from tests.proof.test_aggregator_crash_points import Real
from tests.support import bases, nightly
from tests.support.fleet import wait_for
from tests.support.scripted import PLAIN, Scripted, ok

pytestmark = [pytest.mark.long, pytest.mark.local_stores]


def prepare(state):
    """The jobs `job` and `other` share a base, and `job` is promoted. `long` is to be thinned."""
    server = Scripted(state)
    server.now = time.time() - 15 * nightly.DAY
    with closing(server.aggregator.database):
        (holder,) = bases.joined(server, "holder")
        for name in ("job", "other"):
            bases.begin(server, holder, name, **PLAIN)
            ok(server.call("POST", f"/jobs/{name}/cancel"))
        ok(holder.send_base())
        promote(server)
        server.start(name="long", rounds=25, **PLAIN)
        for _ in range(25):
            nightly.train(server, [holder])
        return unharmed(server)


def unharmed(server):
    paths = ("/jobs/other/model", "/jobs/long/history.csv")
    return [*(ok(server.call("GET", path)).content for path in paths), server.job("long")["spent"]]


def test_after_a_cut_at_any_sync_a_job_is_whole_or_gone(tmp_path):
    with Recorder(tmp_path / "disk") as recorder:
        disk, shim = recorder.folder, os.environ | recorder.environment
        before = prepare(disk / "state")
        subprocess.run(["sync", disk, *disk.rglob("*")], env=shim, check=True)
        recorder.promise("prepared")
        process = LocalAggregator(disk / "state", "--heartbeat=600")
        process.environment |= recorder.environment
        recorder.callback(process.cut)
        process.start()
        server = Real(process)
        recorder.callback(server.http.close)
        wait_for(lambda: server.job("long")["thinned_rounds"])
        ok(delete(server))
        recorder.promise("deleted")
        server.token()

    cuts = [cut for fate in FATES for cut in recorder.cuts(fate) if cut.promises]
    seen = set()
    for number, cut in enumerate(cuts):
        server = Scripted(cut.restore(tmp_path / str(number)) / "state")
        with closing(server.aggregator.database):
            assert not faults(server) and unharmed(server) == before, cut.title
            is_whole = server.call("GET", "/jobs/job/model").is_success
            seen.add((server.job("long")["thinned_rounds"], is_whole, "jobs" in remains(server)))
            assert not (is_whole and "deleted" in cut.promises), cut.title
            if is_whole:
                ok(delete(server))
            server.settle()
            assert remains(server) == {"events", "model_versions"}, cut.title
            (old,) = server.join("old")
            (promoted,) = old.check_in().promotions
            assert ok(old.call("GET", f"/promotions/{promoted.sha256}")).content == before[0]
    assert seen == {(0, True, True), (2, True, True), (2, False, True), (2, False, False)}
