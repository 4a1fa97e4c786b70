import pytest

from emberfl_aggregator.decisions.planning import History
from emberfl_aggregator.store.tables import DeviceRow, FleetRow
from tests.support.scripted import ok, weights

QUESTION = {"steps": 50, "step_time": "30m", "deadline": "30h", "fault_probability": 0.04}


def report(device, assignment, step=1, step_seconds=1800):
    progress = {"assignment": assignment.id, "step": step, "saved_step": step}
    progress |= {"step_seconds": step_seconds, "checkpoint_bytes": 10**7}
    return ok(
        device.put(assignment, "progress", progress=progress, telemetry=device.telemetry)
    ).json()


def history_of(server, name):
    with server.aggregator.database.read() as session:
        return History.from_json(session.get_one(DeviceRow, name).history)


def cut(server, device, *, worked, down=0, **counts):
    server.now += worked
    device.telemetry["working_seconds"] = device.telemetry.get("working_seconds", 0) + worked
    device.check_in()
    server.now += down
    for key, count in {"power_cuts": 1, **counts}.items():
        device.telemetry[key] = device.telemetry.get(key, 0) + count
    device.reboot()


def test_the_plan_follows_what_the_device_measures(server):
    [a] = server.join("a")
    server.start(checkpoint="paper", steps=50, deadline="30h")
    assignment = a.assignment()
    assert (assignment.plan.interval, assignment.plan.miss_probability) == (1, None)

    a.telemetry = {"bandwidth": 1e9}
    assert report(a, assignment)["interval"] == 4
    cut(server, a, worked=100)
    assert report(a, assignment)["interval"] == 1
    assert report(a, assignment, step_seconds=3600)["reason"].startswith("no interval fits")
    assert server.fleet()["a"]["interval_reason"].startswith("no interval fits")


def test_the_default_plan_tracks_the_time_that_is_left(server):
    [a] = server.join("a")
    server.start(steps=50, deadline="30h")
    assignment = a.assignment()
    ahead = report(a, assignment, step=10)
    server.now += 9 * 3600
    behind = report(a, assignment, step=10)
    assert ahead["saves"][0] > 10
    assert ahead["miss_probability"] < 0.01 < 0.2 < behind["miss_probability"]
    assert behind["guessed"] and server.fleet()["a"]["miss_probability"] is None


def test_a_fleet_with_a_record_is_shown_its_forecast(server):
    [a] = server.join("a")
    cut(server, a, worked=3600)
    server.start(steps=50, deadline=100)
    planned = report(a, a.assignment(), step_seconds=1)
    assert server.fleet()["a"]["miss_probability"] == planned["miss_probability"] < 0.1


@pytest.mark.long
@pytest.mark.parametrize("power_cuts", [0, 1])
def test_a_long_outage_counts_before_it_ends_and_only_once(server, power_cuts):
    def outages():
        with server.aggregator.database.read() as session:
            fleet = History.from_json(session.get_one(FleetRow, FleetRow.ONLY).history)
        return fleet.faults, {2**i: n for i, n in enumerate(fleet.downtimes) if n}

    a, b = server.join("a", "b")
    server.start(deadline=1000, late_rounds=0)
    report(a, a.assignment(), step_seconds=1)
    ok(b.deliver(weights(1)))
    server.wait(1100, alive=[b])
    assert outages() == (1, {2048: 1})

    server.now += 30_000
    a.telemetry = {"power_cuts": power_cuts}
    a.reboot()
    a.check_in()
    assert outages() == (1, {32_768: 1})


def test_counters_count_once_through_repeats_reordering_and_resets(server):
    [a] = server.join("a")
    cut(server, a, worked=1000, down=500, restarts=1, restart_seconds=30, spools_kept=1)
    learned = history_of(server, "a")
    assert (learned.faults, learned.restart_seconds, learned.spools_lost) == (1, 30, 0)
    assert learned.seconds == pytest.approx(1000, rel=0.01)
    assert learned.downtimes[9] == 1

    latest = a.telemetry
    for a.telemetry in (latest, {}, latest):
        a.check_in()
    a.telemetry = {}
    a.reboot()
    assert history_of(server, "a") == learned
    cut(server, a, worked=10)
    assert history_of(server, "a").faults == pytest.approx(2, rel=0.01)


def test_saves_stay_on_a_device_unless_its_spool_is_in_memory_or_keeps_being_lost(server):
    def uploads(device):
        return report(device, device.assignment(), step_seconds=10)["upload_interval"]

    a, b = server.join("a", "b")
    server.start(steps=1000, deadline="30h")
    assert (a.assignment().plan.upload_interval, uploads(a), uploads(b)) == (None, None, None)
    b.telemetry = {"spool_in_memory": True}
    assert uploads(b) == 1
    for _ in range(2):
        cut(server, a, worked=10, restarts=1, spools_lost=1)
    assert uploads(a) == 1


def test_the_operator_can_ask_for_a_plan(server):
    answer = ok(server.call("POST", "/plan", json=QUESTION)).json()
    assert answer["interval"] == 3
    assert server.http.post("/plan", json=QUESTION).status_code == 401
    refused = server.call("POST", "/plan", json=QUESTION | {"fault_probability": 4})
    assert "fault_probability" in refused.json()["detail"]
