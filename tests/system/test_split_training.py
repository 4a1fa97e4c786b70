"""Real weak devices and a real helper, which has data and work of its own."""

from functools import partial

import pytest

from emberfl_agent.parcels import PACKING_LIST
from tests.support.fleet import Fleet, events, wait_for
from tests.support.helpers import FRONTED, pair, say
from tests.support.samples import write_samples
from tests.support.warm import run_agent

pytestmark = pytest.mark.slow

JOB = {"task": "fronted", "reproducible": True, "compression": "sparse", "rounds": 3}


def parcels_of(agent):
    return list(agent.home.glob("spool/parcels/*/*/*"))


def models(view):
    return [round_.model_sha256 for round_ in view.rounds], view.evaluation


def test_a_helper_trains_for_two_devices_through_kills_of_either_side(tmp_path):
    with Fleet(tmp_path) as fleet:
        a, b, box = (fleet.add(name, FRONTED, start=False) for name in ("a", "b", "box"))
        for weak in (a, b):
            pair(weak, box)
        for agent in fleet.agents:
            agent.start()
        wait_for(lambda: all(device.version for device in fleet.client.devices()))
        fleet.submit("calm", **JOB)
        calm = fleet.finish("calm")
        assert [round_.delivered for round_ in calm.rounds] == [["a", "b", "box"]] * 3
        assert set(calm.evaluation.devices) == {"a", "b", "box"}
        for weak in (a, b):  # One of outputs, and the index.
            assert len(events(weak, "parcel_sent")) == 2 and not events(weak, "started")

        fleet.submit("cut", **JOB, params={"step_seconds": 0.02})
        wait_for(lambda: events(a, "parcel_sent", job="cut"))
        a.cut()
        a.start()
        saves = partial(events, box, "saved", job="cut", round=2, step=5)
        wait_for(lambda: any(", for " in entry["message"] for entry in saves()))
        box.cut()
        box.start()
        assert models(fleet.finish("cut")) == models(calm)
        assert len(events(b, "parcel_sent", job="cut")) == 2
        wait_for(lambda: not any(map(parcels_of, fleet.agents)))
        assert not list(box.home.glob("job-state/.helped/*/*"))


def test_owners_have_the_last_word_and_new_data_follows(tmp_path):
    with Fleet(tmp_path) as fleet:
        weak, box = fleet.add("weak", FRONTED, start=False), fleet.add("box", start=False)

        def restart():
            for agent in (box, weak):
                agent.cut()
                agent.start()

        def error_says(text):
            wait_for(lambda: text in (fleet.device("weak").error or ""))

        pair(weak, box)
        restart()
        fleet.submit(task="fronted", rounds=10_000, devices_per_round=1, steps=2)
        error_says("on its helper box: the helper's owner has not allowed this task")
        say(box, "helper", "admit", "1" * 64, "weak", "--task", FRONTED)
        restart()
        error_says("did not sign this work")
        assert not events(weak, "parcel_sent")

        pair(weak, box, "--task", FRONTED)
        restart()
        wait_for(lambda: events(box, "delivered"))
        write_samples(weak.home / "data", 1, seed="more")
        wait_for(lambda: len(list(box.home.glob("spool/parcels/weak/job/*"))) == 3)

        fleet.client.steer_device("box", "revoke")
        error_says("its helper box has been revoked")
        wait_for(lambda: not parcels_of(box))
        say(weak, "helper", "drop")
        assert run_agent("helper", "drop", "--home", weak.home).returncode
        weak.cut()
        weak.start()
        wait_for(lambda: events(weak, "started") and not parcels_of(weak))


def test_work_that_cannot_be_split_stays_on_the_device_and_the_operator_is_told(tmp_path):
    with Fleet(tmp_path) as fleet:
        weak = fleet.add("weak", FRONTED.replace(":Fronted", ":Unfixed"), start=False)
        box = fleet.add("box", start=False)
        pair(weak, box)
        weak.start()

        def is_warned(text):
            return any(text in warning for warning in fleet.device("weak").warnings.values())

        fleet.submit("unfixed", task="fronted", devices_per_round=1)
        fleet.finish("unfixed")
        wait_for(lambda: is_warned("no frozen front"))
        private = {"privacy": {"epsilon": 3}, "params": {"norm": False}}
        fleet.submit("private", task="fronted", devices_per_round=1, **private)
        wait_for(lambda: is_warned("epsilon do not cover"))
        assert {path.name for path in parcels_of(weak)} <= {PACKING_LIST}
        assert not events(weak, "handed_over")
