"""A real `emberfl serve` is recorded through a gated run, and cut at each sync."""

from contextlib import closing

import pytest

from emberfl_cli.local import LocalAggregator
from tests.aggregator.test_gate import GATED, scores_by
from tests.aggregator.test_named_models import Shelves, history, join, promote
from tests.proof.disk import FATES, Recorder
from tests.proof.test_aggregator_crash_points import Real
from tests.support.fleet import wait_for
from tests.support.scripted import PLAIN, Scripted, ok, weights

pytestmark = [pytest.mark.long, pytest.mark.local_stores]


def work(device, value):
    if not (assignment := device.assignment()):
        return
    if assignment.kind == "initialize":
        ok(device.initialize(weights(), {}))
        return
    figures = scores_by(device, assignment, lambda value: value / 10)
    figures = {key: evaluation.model_dump() for key, evaluation in figures.items()}
    if assignment.kind == "train":
        ok(device.deliver(weights(value), **figures))
    else:
        ok(device.put(assignment, "result", **figures))


def has_finished(server, device, job, value):
    work(device, value)
    return server.job(job)["state"] == "finished"


def test_a_cut_at_any_sync_ends_in_one_verdict_and_a_whole_model(tmp_path):
    with Recorder(tmp_path / "disk") as recorder:
        process = LocalAggregator(recorder.folder / "state", "--heartbeat=600")
        process.environment |= recorder.environment
        recorder.callback(process.cut)
        process.start()
        server = Real(process)
        recorder.callback(server.http.close)
        (device,) = join(server, "a")
        ok(server.submit("earlier", **PLAIN))
        wait_for(lambda: has_finished(server, device, "earlier", 5))
        ok(promote(server, "earlier"))
        ok(server.submit(**GATED, **PLAIN))
        recorder.promise(Scripted.job)
        wait_for(lambda: has_finished(server, device, "job", 6))

    cuts = [cut for fate in FATES for cut in recorder.cuts(fate) if cut.promises]
    assert len(cuts) > 6
    for number, cut in enumerate(cuts):
        device.server = server = Scripted(cut.restore(tmp_path / str(number)) / "state")
        with closing(server.aggregator.database):
            holds = Shelves().of
            assert holds(device) in ({"pumps": 5}, {"pumps": 6}), cut.title
            for _ in range(3):
                work(device, 6)
                server.settle()
            assert history(server) == [("earlier", "previous"), ("job", "current")], cut.title
            assert holds(device) == {"pumps": 6}, cut.title
