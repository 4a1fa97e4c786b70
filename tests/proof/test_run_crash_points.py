"""A real `emberfl serve` is recorded from one run into the next, and cut at each sync."""

from contextlib import closing

import pytest

from emberfl_cli.local import LocalAggregator
from tests.aggregator.test_repeating_jobs import change, run, sleep
from tests.proof.disk import FATES, Recorder
from tests.proof.test_aggregator_crash_points import Real
from tests.support.fleet import events, wait_for
from tests.support.scripted import PLAIN, Scripted, ok, weights

pytestmark = [pytest.mark.long, pytest.mark.local_stores]


def test_a_cut_at_any_sync_neither_loses_nor_doubles_a_run(tmp_path):
    with Recorder(tmp_path / "disk") as recorder:
        process = LocalAggregator(recorder.folder / "state", "--heartbeat=600")
        process.environment |= recorder.environment
        recorder.callback(process.cut)
        process.start()
        server = Real(process)
        recorder.callback(server.http.close)
        (device,) = server.join("a")
        ok(server.submit(every="@yearly", final_evaluation=True, **PLAIN))
        wait_for(device.assignment)
        ok(device.initialize(weights(), {}))
        wait_for(device.assignment)
        ok(device.deliver(weights(1)))
        recorder.promise(Scripted.job)
        wait_for(device.assignment)
        ok(device.put(device.assignment(), "result", evaluation={"samples": 1, "metrics": {}}))
        wait_for(lambda: events(process, "run_ended"))
        ok(change(server, every="1s"))
        wait_for(lambda: events(process, "run_began"))

    cuts = [cut for fate in FATES for cut in recorder.cuts(fate) if cut.promises]
    assert len(cuts) > 6
    for number, cut in enumerate(cuts):
        server = device.server = Scripted(cut.restore(tmp_path / str(number)) / "state")
        with closing(server.aggregator.database):
            ok(change(server, every="1h"))
            if run(server, [device])["runs_done"] == 1:
                sleep(server, 3600)
            job = run(server, [device])
            assert (job["runs_done"], job["rounds_done"], server.model()["w"][0]) == (2, 2, 2), (
                cut.title
            )
