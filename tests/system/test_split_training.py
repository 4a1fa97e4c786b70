"""Real weak devices and a real helper, which has data and work of its own."""

import shutil
from functools import partial

import pytest
import torch
from safetensors.torch import load_file

from emberfl_agent.parcels import PACKING_LIST
from tests.proof.test_upgrade import OldFleet
from tests.support.fleet import Fleet, events, wait_for
from tests.support.helpers import FRONTED, pair, say
from tests.support.samples import write_samples
from tests.support.signing import write_key
from tests.support.sites import Centre
from tests.support.warm import WarmAgent, run_agent
from tests.system.test_published_code import publish

pytestmark = pytest.mark.slow

JOB = {"task": "fronted", "reproducible": True, "compression": "sparse", "rounds": 3}
# Each round has ten more of the samples.
GROWING = """
from tests.support.fronted import Fronted


class Growing(Fronted):
    version = {version}

    def dataset(self, data_dir):
        found = super().dataset(data_dir)
        found.paths = sorted(found.paths)[: 10 + 10 * self.context.round]
        return found
"""
# A file arrives whenever the folder has been read.
RECORDING = """
import uuid

from tests.support.fronted import Fronted
from tests.support.samples import write_samples


class Recording(Fronted):
    def dataset(self, data_dir):
        found = super().dataset(data_dir)
        write_samples(data_dir, 1, seed=uuid.uuid4())
        return found
"""


def parcels_of(agent):
    return list(agent.home.glob("spool/parcels/*/*/*"))


def write_task(folder, name, text):
    folder.mkdir()
    (folder / "mine.py").write_text(text)
    return f"{folder}/mine.py:{name}"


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
        remainders = box.home.glob("job-state/.helped/*/cut/steps-*")
        assert {path.parts[-3] for path in remainders} == {"a", "b"}
        # Lost parcels cost the work under way its exact checkpoint, so the other device's go.
        busy = events(box, "saved", job="cut")[-1]["message"]
        kept, lost = (a, b) if ", for a" in busy else (b, a)
        shutil.rmtree(box.home / "spool/parcels" / lost.name)
        box.start()
        assert models(fleet.finish("cut")) == models(calm)
        assert len(events(lost, "parcel_sent", job="cut")) >= 4
        assert len(events(kept, "parcel_sent", job="cut")) <= 2 + (kept is a)  # through its cut
        wait_for(lambda: not any(map(parcels_of, fleet.agents)))
        wait_for(lambda: not list(box.home.glob("job-state/.helped/*/*")))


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


@pytest.mark.long
def test_a_site_has_a_helper_for_a_device_whose_data_keeps_coming(tmp_path):
    task = write_task(tmp_path / "code", "Recording", RECORDING)
    with Centre(tmp_path) as centre:
        site = centre.site("farm")
        weak, box = site.add("weak", task, start=False), site.add("box", start=False)
        pair(weak, box, "--task", task)
        box.start()
        wait_for(lambda: site.device("box").version)
        weak.start()
        centre.await_online("farm", 2)
        centre.submit(task="fronted", devices_per_round=1, rounds=2, local_rounds=2, steps=3)
        assert centre.finish().evaluation.samples == 40
        assert len(events(box, "started")) == 4 and not events(weak, "started")
        assert site.link("box").detail == "trains for weak"
        wait_for(lambda: not (parcels_of(weak) or parcels_of(box)))


@pytest.mark.long
def test_published_code_that_picks_samples_by_the_round_gives_the_unsplit_models(tmp_path):
    key, found = tmp_path / "key", []
    own, new = (
        write_task(tmp_path / f"v{n}", "Growing", GROWING.format(version=n)) for n in (1, 2)
    )
    for kind in ("alone", "split"):
        with Fleet(tmp_path / kind) as fleet:
            weak, box = (fleet.add(name, own, start=False) for name in ("weak", "box"))
            if kind == "split":
                pair(weak, box)
            for agent in fleet.agents:
                say(agent, "trust", "add", write_key(key))
                agent.start()
            publish(fleet, new, key)
            wait_for(lambda fleet=fleet: fleet.client.publications()[0].held == 2)
            fleet.submit(**JOB)
            view = fleet.finish()
            assert {round_.task_version for round_ in view.rounds} == {"2"}
            assert bool(events(weak, "started")) == (kind == "alone")
            fleet.client.export("job", tmp_path / kind / "model.safetensors")
            found.append(load_file(tmp_path / kind / "model.safetensors"))
    torch.testing.assert_close(*found)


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


@pytest.mark.long
def test_under_an_old_aggregator_the_device_trains_by_itself(tmp_path):
    with OldFleet(tmp_path) as fleet:
        weak = WarmAgent(tmp_path / "weak", "weak")
        write_samples(weak.home / "data", 40, seed=0)
        weak.join(fleet.call("POST", "/tokens", {}).json()["token"], FRONTED, weak.home / "data")
        say(weak, "helper", "use", "1" * 64, "box")
        fleet.run(weak)
        job = {"name": "job", "task": "fronted", "rounds": 1, "steps": 2, "devices_per_round": 1}
        fleet.call("POST", "/jobs", job)
        wait_for(lambda: fleet.call("GET", "/jobs/job").json()["state"] == "finished")
        assert "the aggregator is too old" in " ".join(say(weak, "status"))
