"""What a device measures of its power and its link reaches the planner."""

import pytest

from emberfl_agent.daemon.power.battery import Battery
from emberfl_agent.daemon.power.reading import Reading
from tests.support.scripted import Scripted, ok


@pytest.fixture
def device(tmp_path):
    server = Scripted(tmp_path)
    (joined,) = server.join("a")
    server.start(steps=500, deadline="5.5h")  # tight enough to spend energy on
    yield joined
    server.aggregator.database.close()


def plan(device, joules_per_step=None, step_seconds=30, **telemetry):
    assignment = device.assignment()
    progress = {
        "assignment": assignment.id,
        "step": 1,
        "saved_step": 1,
        "step_seconds": step_seconds,
    }
    progress |= {"checkpoint_bytes": 10**7, "joules_per_step": joules_per_step}
    telemetry = device.telemetry | {"bandwidth": 1e5} | telemetry
    telemetry["spool_in_memory"] = True  # so that each save is uploaded, and the link matters
    return ok(device.put(assignment, "progress", progress=progress, telemetry=telemetry)).json()


def test_battery_bandwidth_and_measured_energy_each_change_the_interval(device):
    usual = plan(device, battery_percent=90)["interval"]
    assert plan(device, battery_percent=90, bandwidth=1e7)["interval"] < usual / 2
    assert plan(device, battery_percent=18)["interval"] > usual, "energy is dear"
    assert plan(device, battery_percent=5)["interval"] < usual / 2, "a cut is near"
    assert plan(device, battery_percent=5, on_mains=True)["interval"] == usual
    cheap_radio = plan(device, 100, joules_per_byte=1e-6)["interval"]
    assert cheap_radio < usual < plan(device, 100, joules_per_byte=1e-3)["interval"]


def test_a_wild_gauge_leaves_the_interval_steady(device):
    battery, intervals = Battery(), set()
    for number, level in enumerate([8, 97, 9, None, 110]):
        battery = battery.hear(Reading(battery_percent=level), 10 * number)
        intervals.add(plan(device, battery_percent=battery.percent)["interval"])
    assert len(intervals) == 1
    assert 1 <= intervals.pop() <= 500


def test_each_brown_out_raises_the_predicted_risk(device):
    risks = []
    for cuts in (0, 2, 4):
        device.telemetry = {"power_cuts": cuts, "battery_percent": 70}
        device.reboot()
        risks.append(plan(device, step_seconds=38.4)["miss_probability"])
    assert risks[0] < risks[1] < risks[2]
