"""A real `emberfl serve` is recorded through a round of statistics, and cut at each sync."""

from contextlib import closing
from functools import partial

import pytest

from emberfl_cli.local import LocalAggregator
from tests.aggregator.test_statistics_rounds import describe, findings, join
from tests.proof.disk import FATES, Recorder
from tests.proof.test_aggregator_crash_points import Real, counts
from tests.support.fleet import events, wait_for
from tests.support.scripted import Scripted, ok

pytestmark = [pytest.mark.long, pytest.mark.local_stores]

MEANS = {"a": 1, "b": 5}


def test_a_cut_at_any_sync_ends_in_the_same_statistics(tmp_path):
    with Recorder(tmp_path / "disk") as recorder:
        process = LocalAggregator(recorder.folder / "state", "--heartbeat=600")
        process.environment |= recorder.environment
        recorder.callback(process.cut)
        process.start()
        server = Real(process)
        recorder.callback(server.http.close)
        devices = join(server, *MEANS)
        ok(server.submit(only="describe"))
        recorder.promise(Scripted.job)
        for device in devices:
            assignment, reply = device.assignment(), describe(device, MEANS[device.name])
            recorder.promise(partial(counts, device, assignment, reply.request))
        wait_for(lambda: events(process, "job_finished"))
        uncut = findings(server)

    cuts = [cut for fate in FATES for cut in recorder.cuts(fate) if cut.promises]
    assert len(cuts) > 6
    for number, cut in enumerate(cuts):
        server = Scripted(cut.restore(tmp_path / str(number)) / "state")
        with closing(server.aggregator.database):
            for device in devices:
                device.server = server
            for check in cut.promises:
                check(server)
            for device in devices:
                if device.assignment():
                    describe(device, MEANS[device.name])
            server.settle()
            assert findings(server) == uncut, cut.title
