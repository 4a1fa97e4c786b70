"""No query grows with a job's age. Work is counted in the steps of SQLite's virtual machine."""

from collections import Counter
from contextlib import closing

import pytest
from sqlalchemy import event
from sqlmodel import select, update

from emberfl_aggregator.service import spending
from emberfl_aggregator.store.tables import AssignmentRow, DeviceRow, JobRow
from emberfl_aggregator.web.dashboard import plots
from emberfl_shared.wire.trust import hash_secret
from tests.support.populate import TASK, populate
from tests.support.scripted import Scripted, ScriptedDevice, ok, weights
from tests.support.visitor import Visitor

pytestmark = [pytest.mark.slow, pytest.mark.local_stores]

YOUNG, OLD = 40, 640
PAGES = ("/", "/jobs", "/jobs/job", "/jobs/job/rounds/30", "/fleet", "/compare", "/events")


def use(server, devices, visitor, rounds):
    """Everything that devices, chores and an operator do over and over."""
    name, paths = devices[0].name, ("/jobs", "/fleet", "/devices", "/metrics", "/events?job=job")
    own = (f"?after={rounds - 10}", "/history?limit=10&offset=20", "/rounds/5")
    for path in (*paths, f"/devices/{name}", *(f"/jobs/job{end}" for end in own)):
        ok(server.call("GET", path))
    for path in (*PAGES, f"/devices/{name}"):
        ok(visitor.get(path))
    ok(server.call("POST", "/jobs/job/rollback", params={"round": rounds}))  # for real work
    server.wait(4, alive=devices)
    for device in devices:
        ok(device.call("GET", "/jobs/job/updates"))
        if device.assignment():
            ok(device.deliver(weights(1)))
    server.call("POST", f"/jobs/job/rounds/{rounds + 2}/close")
    server.settle()
    assert server.call("GET", "/jobs/job?limit=0").json()["rounds_done"] == rounds + 2


def steps_by_statement(folder, rounds, thinned):
    server, steps, running = Scripted(folder), Counter(), [None]
    aggregator = server.aggregator
    populate(aggregator, devices=5, rounds=rounds, job="job")
    with aggregator.transaction() as tx:
        spending.keep_sums(tx.session, tx.session.get(JobRow, "job"))
        tx.session.exec(update(AssignmentRow).values(result={"sha256": "0" * 64}))
        rows = tx.session.exec(select(DeviceRow)).all()
        devices = [ScriptedDevice(server, row.name, TASK) for row in rows]
        for row, device in zip(rows, devices, strict=True):
            row.credential_sha256 = hash_secret(device.credential)
    server.join("newcomer", task=TASK)[0].check_in(pause="too_hot")
    if thinned:
        aggregator.keep_history = 1
        for _ in range(3):
            server.settle()
        assert server.job()["thinned_rounds"] == rounds - 23
    visitor = Visitor(server.http.app)
    visitor.log_in()

    @event.listens_for(aggregator.database.engine, "before_cursor_execute")
    def count(_connection, cursor, statement, *_):
        running[0] = " ".join(statement.replace("?, ", "").split())
        cursor.connection.set_progress_handler(lambda: steps.update(running), 10)

    with closing(aggregator.database):
        use(server, devices, visitor, rounds)
    return steps


@pytest.mark.parametrize("thinned", [pytest.param(False, marks=pytest.mark.long), True])
def test_no_statement_works_harder_for_a_job_that_is_16_times_as_old(
    tmp_path, monkeypatch, thinned
):
    monkeypatch.setattr(plots, "CURVE_POINTS", 10)
    young, old = (steps_by_statement(tmp_path / str(n), n, thinned) for n in (YOUNG, OLD))
    grown = [f"{young[q]} to {n}: {q[-420:]}" for q, n in old.items() if n > 2 * young[q] + 100]
    assert young.total() > 1000 and not grown, "\n\n".join(grown)
